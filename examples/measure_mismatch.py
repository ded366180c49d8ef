"""Sample in FP8, score in the trainer, measure the gap, take a step, and sync the engine.

python examples/measure_mismatch.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

import lowroll

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
engine = lowroll.Engine(policy, "fp8_block")
optimizer = torch.optim.SGD(policy.parameters(), lr=1e-4)
prompts = [[{"role": "user", "content": "Name a prime number, and say why it is one."}]]

for step in range(2):
    rollouts = engine.generate(prompts, n=4, max_tokens=24, seed=step)
    logprobs = lowroll.score(policy, rollouts)
    metrics = lowroll.mismatch(logprobs, [rollout.logprobs for rollout in rollouts])
    print(f"weights {engine.version}: k3_kl {metrics['rollout_corr/k3_kl']:.4f}")

    rewards = torch.tensor([float(sum(map(str.isdigit, r.text))) for r in rollouts])
    loss = -((rewards - rewards.mean()) * torch.stack([each.mean() for each in logprobs])).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    engine.sync(policy)
