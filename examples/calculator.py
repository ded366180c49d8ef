"""A model learns to use a calculator: GRPO on episodes, with LoRA on its packed weights.

python examples/calculator.py [MODEL] [STEPS] [HELD_OUT]
"""

import random
import re
import sys

import torch

import lowroll

QUESTION = "A depot has {} crates of {} nails each. How many nails is that?"


def calculator(a: int, operation: str, b: int) -> int:
    """Add, subtract or multiply two integers.

    Args:
        a: the first number.
        operation: the operation. (choices: ["+", "-", "*"])
        b: the second number.
    """
    return {"+": a + b, "-": a - b, "*": a * b}[operation]


def play(engine, pairs, n, seed):
    """Sample episodes, and give 1 to each whose last turn has the right number."""
    chats = [[{"role": "user", "content": QUESTION.format(a, b)}] for a, b in pairs]
    settings = {"n": n, "max_turns": 3, "max_tokens": 80, "seed": seed}
    episodes = lowroll.run_episodes(engine, chats, tools=[calculator], **settings)
    said = [re.findall(r"\d+", episode.text.replace(",", "")) for episode in episodes]
    right = [str(a * b) in said[i * n + j] for i, (a, b) in enumerate(pairs) for j in range(n)]
    return episodes, torch.tensor(right).float().view(-1, n)


def main(model="ibm-granite/granite-3.1-1b-a400m-instruct", steps="10", held_out="100"):
    engine = lowroll.Engine(model, "int8")
    policy = lowroll.lora_policy(engine, rank=16)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=5e-5)
    pairs = [divmod(x, 10**4) for x in random.Random(0).sample(range(10**7, 10**8), 10**4)]
    tests = [pairs.pop() for _ in range(int(held_out))]
    print(f"Held-out reward before: {play(engine, tests, 1, 0)[1].mean():.2f}")
    for step in range(1, int(steps) + 1):
        episodes, rewards = play(engine, [pairs.pop() for _ in range(4)], 8, step)
        advantages = (rewards - rewards.mean(1, True)).flatten()
        logprobs = lowroll.score(policy, episodes)  # the engine's bits, and 0 outside the mask
        loss = -sum(a * row.sum() for a, row in zip(advantages, logprobs, strict=True))
        (loss / sum(episode.mask.sum() for episode in episodes)).backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.sync(policy)
        print(f"{step:3}  reward {rewards.mean():.2f}", flush=True)
    print(f"Held-out reward after: {play(engine, tests, 1, 0)[1].mean():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
