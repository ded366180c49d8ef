"""GRPO on FP8 rollouts, in a loop of your own.

python examples/tiny_adder.py models/adder   # a tiny MoE to try it on
python examples/plain_loop.py models/adder [STEPS] [--exact]
"""

import random
import re
import sys

import torch
from transformers import AutoModelForCausalLM

import lowroll

PROMPTS = 32
SAMPLES = 8


def main(model: str, steps: str = "60") -> None:
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    engine = lowroll.Engine(policy, "fp8_block")
    if "--exact" in sys.argv:
        lowroll.make_exact(policy, engine)  # every importance weight is then exactly 1
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-4)
    terms = random.Random(0)

    for step in range(int(steps)):
        # Sample
        pairs = [(terms.randrange(20), terms.randrange(20)) for _ in range(PROMPTS)]
        prompts = [f"{a}+{b}=" for a, b in pairs]
        rollouts = engine.generate(prompts, n=SAMPLES, max_tokens=3, seed=step)
        answers = [sum(pair) for pair in pairs for _ in range(SAMPLES)]
        right = [re.match(rf"\s*{a}\b", r.text) for a, r in zip(answers, rollouts, strict=True)]
        rewards = torch.tensor(list(map(bool, right))).float().view(PROMPTS, SAMPLES)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)

        # Score
        logprobs = lowroll.score(policy, rollouts)
        weights, _, metrics = lowroll.correct(
            logprobs, [rollout.logprobs for rollout in rollouts], rollout_is="token"
        )

        # Update
        rows = zip(advantages.flatten(), weights, logprobs, strict=True)
        torch.cat([-advantage * weight * row for advantage, weight, row in rows]).mean().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        # Sync
        engine.sync(policy)
        print(f"{step:3}  reward {rewards.mean():.2f}  KL {metrics['rollout_corr/k3_kl']:.2g}")


if __name__ == "__main__":
    main(*(argument for argument in sys.argv[1:] if argument != "--exact"))
