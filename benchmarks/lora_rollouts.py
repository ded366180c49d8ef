"""What unmerged adapters of rank 16 cost in rollouts, on Granite.

python benchmarks/lora_rollouts.py GSM8K/test.jsonl [--rounds 5]

One engine for each format takes turns without adapters, with adapters on attention, and with them
on the experts too. A cell is the median over the rounds of the speed to that round's without. The
adapters are as they start, so every turn samples the same tokens and chooses the same experts; the
kernels skip no zeros. benchmarks/workloads.py describes the work.
"""

import argparse
import time
from statistics import median

import torch

import lowroll

from harness import GRANITE, THREADS, TOY, show
from workloads import Work, add_questions, workloads

FORMATS = {
    "nvfp4": {"format": "nvfp4"},
    "nvfp4, INT8 inputs": {"format": "nvfp4", "activations": "int8"},
    "fp8_block": {"format": "fp8_block"},
}
TARGETS = {"On attention": ["self_attn"], "With the experts": ["self_attn", "experts"]}
WORKS = ("Rollouts", "Decode")


def speed(engine: lowroll.Engine, policy: torch.nn.Module, work: Work) -> float:
    """Sync, which also empties the prefix cache, and return the tokens a second of one call."""
    prompts, n, tokens = work
    engine.sync(policy)
    start = time.perf_counter()
    engine.generate(prompts, n=n, max_tokens=tokens, ignore_eos=True)
    return len(prompts) * n * tokens / (time.perf_counter() - start)


def measure(settings: dict[str, str], works: dict[str, Work], rounds: int) -> list[list[str]]:
    """Give each workload's speed without adapters, and its share of that with each set of them."""
    engine = lowroll.Engine(GRANITE, **settings)
    policies = [lowroll.lora_policy(engine, 16, targets=each) for each in TARGETS.values()]
    speed(engine, policies[-1], (works["Rollouts"][0], 2, 2))  # which compiles
    rows = []
    for name in WORKS:
        turns = []
        for _ in range(rounds):
            with policies[0].disable_adapter():
                base = speed(engine, policies[0], works[name])
            turns.append([base, *(speed(engine, each, works[name]) / base for each in policies)])
        base, *shares = map(median, zip(*turns, strict=True))
        rows.append([name, f"{base:.0f}", *(f"{share:.0%}" for share in shares)])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_questions(parser)
    parser.add_argument("--rounds", type=int, default=1 if TOY else 5)
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=[*FORMATS][: 1 if TOY else 3])
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    works = workloads(GRANITE, options.gsm8k)
    show(
        ["Work", "Tokens/s without", *TARGETS],
        *(
            [f"{label}: {name}", *cells]
            for label in options.only
            for name, *cells in measure(FORMATS[label], works, options.rounds)
        ),
    )
