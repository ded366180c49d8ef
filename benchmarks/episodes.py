"""Episodes against single turns: Granite in block FP8, on 2 threads.

Each of 8 prompts has 8 episodes of 4 turns of 64 tokens. After each turn but the last, a tool
sleeps for 0 to 200 ms and returns a number. The single turns sample as many tokens, 256 each.
The runs take turns, and each has prompts that no cache holds.

python benchmarks/episodes.py
"""

import itertools
import random
import statistics
import time
from functools import partial

import torch

import lowroll
from lowroll.tasks import BUILT_IN_PROMPTS

from harness import GRANITE, THREADS, TOY, show

PROMPTS, N, TOKENS, ROUNDS = (2, 2, 4, 1) if TOY else (8, 8, 64, 3)
TURNS = 4


class Sleeper:
    """An environment whose tool takes up to `seconds`."""

    def __init__(self, seconds: float, prompt: list[dict]) -> None:
        self.seconds = seconds
        self.turns = 0

    def step(self, message: dict) -> list[dict] | None:
        self.turns += 1
        if self.turns == TURNS:
            return None
        draws = random.Random(f"{self.turns} {message['content']}")
        time.sleep(draws.uniform(0, self.seconds))
        return [{"role": "tool", "content": str(draws.randrange(1000))}]


def main() -> None:
    torch.set_num_threads(THREADS)
    engine = lowroll.Engine(GRANITE, "fp8_block", kv_cache_tokens=2**15)
    episodes = partial(lowroll.run_episodes, engine, max_turns=TURNS, max_tokens=TOKENS)
    runs = {
        "single turns": partial(engine.generate, max_tokens=TURNS * TOKENS),
        "episodes, instant tools": partial(episodes, environment=partial(Sleeper, 0)),
        "episodes, tools of 0 to 200 ms": partial(episodes, environment=partial(Sleeper, 0.2)),
    }
    engine.generate(["Warm up."], n=PROMPTS * N, max_tokens=2)
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    computed = {}
    for number, (seed, name) in enumerate(itertools.product(range(ROUNDS), runs)):
        texts = (f"Exercise {number}. {text}" for text in BUILT_IN_PROMPTS[:PROMPTS])
        chats = [[{"role": "user", "content": text}] for text in texts]
        before, start = engine.stats.computed_tokens, time.perf_counter()
        rollouts = runs[name](chats, n=N, seed=seed, ignore_eos=True)
        seconds = time.perf_counter() - start
        assert all(rollout.mask.sum() == TURNS * TOKENS for rollout in rollouts)
        speeds[name].append(len(rollouts) * TURNS * TOKENS / seconds)
        distinct = sum(len(rollout.prompt_ids) for rollout in rollouts[::N])
        distinct += sum(len(rollout.token_ids) - 1 for rollout in rollouts)
        computed[name] = engine.stats.computed_tokens - before, distinct
    base = statistics.median(speeds["single turns"])
    rows = (
        [
            name,
            ", ".join(f"{speed:.0f}" for speed in each),
            f"{statistics.median(each) / base:.0%}",
            *(f"{tokens:,}" for tokens in computed[name]),
        ]
        for name, each in speeds.items()
    )
    show(["", "sampled tokens/s", "median, of single turns'", "computed", "distinct"], *rows)


if __name__ == "__main__":
    main()
