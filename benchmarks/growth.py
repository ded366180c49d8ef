"""Time and memory at ten times the usual size, beside the work that is done.

The workloads are benchmarks/rollout.py's, with Granite in block FP8, each in a process of its own.
Work is the arithmetic of the matmuls and of attention. Memory is the peak above that of the loaded
engine, beside the size of the keys and values that must be held.

python benchmarks/growth.py GSM8K/test.jsonl
"""

import argparse
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoConfig

import lowroll

from harness import GRANITE, TOY, measure_apart, report, show
from workloads import Work, add_questions, workloads

LENGTHS = (4, 40) if TOY else (400, 4000)


def sizes(gsm8k: Path) -> dict[str, tuple[Work, Work]]:
    works = workloads(GRANITE, gsm8k)
    usual = works["Rollouts"]
    (text,) = works["Prefill"][0]
    prompts, n, tokens = usual
    short, long = (([list(islice(cycle(text), length))], 1, 1) for length in LENGTHS)
    return {
        "320 sequences": (usual, (prompts, 10 * n, tokens)),
        "640 new tokens": (usual, (prompts, n, 10 * tokens)),
        "A 4,000-token prompt": (short, long),
    }


def cost(work: Work) -> tuple[int, int]:
    """Count a workload's multiply-adds, and the bytes of its KV cache."""
    prompts, n, tokens = work
    config = AutoConfig.from_pretrained(GRANITE)
    hidden = config.hidden_size
    layers = config.num_hidden_layers
    keys = hidden // config.num_attention_heads * config.num_key_value_heads
    inner = 3 * config.num_experts_per_tok * config.intermediate_size + config.num_local_experts
    contexts = [
        length
        for prompt in map(len, prompts)
        for length in (*range(1, prompt + 1), *[*range(prompt + 1, prompt + tokens)] * n)
    ]
    a_layer = hidden * ((2 * hidden + 2 * keys + inner) * len(contexts) + 2 * sum(contexts))
    head = hidden * config.vocab_size * len(prompts) * (1 + n * (tokens - 1))
    return layers * a_layer + head, layers * 2 * keys * 2 * len(contexts)


def run(work: Work) -> None:
    engine = lowroll.Engine(GRANITE, "fp8_block")
    prompts, n, tokens = work
    engine.generate([[99]], max_tokens=2)
    loaded = psutil.Process().memory_info().rss / 2**30
    start = time.perf_counter()
    engine.generate(prompts, n=n, max_tokens=tokens, ignore_eos=True)
    report(seconds=time.perf_counter() - start, loaded=loaded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_questions(parser)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    pairs = sizes(options.gsm8k)
    rows = []
    if options.run:
        run(pairs[options.run[0]][int(options.run[1])])
        return
    measured: dict[str, Any] = {}
    for name, pair in pairs.items():
        for i, work in enumerate(pair):
            if repr(work) not in measured:
                measured[repr(work)] = measure_apart(options.gsm8k, "--run", name, i)
        runs = [measured[repr(work)] for work in pair]
        small, large = runs
        work, held = zip(*map(cost, pair), strict=True)
        rows.append(
            [
                name,
                f"{work[1] / work[0]:.1f}×",
                f"{large['seconds'] / small['seconds']:.1f}×",
                " → ".join(f"{each / 2**30:.2f}" for each in held),
                " → ".join(f"{each['peak'] - each['loaded']:.2f}" for each in runs),
            ]
        )
    show(["", "Work", "Time", "KV GiB", "Memory GiB"], *rows)


if __name__ == "__main__":
    main()
