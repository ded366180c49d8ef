"""Rollouts in lowroll, its first release, ik_llama.cpp, llama.cpp and others, on 2 threads.

workloads.py describes the work, contenders.py the names, and fidelity.py the KL. Each run is a new
process, and the contenders take turns. Prefill is always timed; loading and compiling are not. A
short workload is repeated, and never finds its prompts in a cache. The peak of memory is that of
loading and the first workload. Every KV cache fits the largest workload, so race Long on its own.

python benchmarks/rollout.py GSM8K/test.jsonl [--all | --only "lowroll int8" ...] [--avx2]
python benchmarks/rollout.py GSM8K/test.jsonl --works Long --rounds 1
python benchmarks/rollout.py GSM8K/test.jsonl [--model NAME | --qwen-shape]
"""

import argparse
import statistics
import sys
from typing import Any

import torch

import contenders
from fidelity import Reference
from harness import GRANITE, THREADS, TOY, show
from limits import limits
from qwen_shape import qwen_folder, within_vocabulary
from workloads import NAMES, Text, add_questions, solutions, workloads

Runs = dict[str, list[dict[str, Any]]]
"""What each contender reported in each round."""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_questions(parser)
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", default=GRANITE)
    models.add_argument("--qwen-shape", action="store_true", help="random weights, and no KL")
    field = parser.add_mutually_exclusive_group()
    field.add_argument("--only", nargs="+", metavar="CONTENDER")
    field.add_argument("--all", action="store_true", help="add the slower contenders")
    parser.add_argument("--avx2", action="store_true", help="compile lowroll for AVX2")
    parser.add_argument("--works", nargs="+", choices=NAMES, default=NAMES[:-1])
    parser.add_argument("--rounds", type=int, default=1 if TOY else 3)
    parser.add_argument(
        "--kl-texts", type=int, default=2 if TOY else 16, help="solutions to score; 0 for no KL"
    )
    return parser.parse_args()


def field(options: argparse.Namespace) -> list[str]:
    """List the contenders. The first is the baseline."""
    if options.only:
        return options.only
    if TOY:
        return ["lowroll fp8_block", "transformers float32"]
    names = [contenders.AVX2_BASELINE if options.avx2 else contenders.BASELINE, *contenders.OURS]
    names += contenders.MORE_OF_OURS if options.all else ()
    if not (options.avx2 or options.qwen_shape):
        names += contenders.PEERS + (contenders.MORE_PEERS if options.all else ())
    return names


def speeds(own: list[dict[str, Any]], work: str) -> list[float]:
    return [each["works"][work]["speed"] for each in own]


def median_speed(own: list[dict[str, Any]], work: str) -> float:
    return statistics.median(speeds(own, work))


def show_ratios(runs: Runs, works: list[str], title: str, rivals: list[str]) -> None:
    """Print each median speed over that of the fastest of the rivals."""
    best = {work: max(median_speed(runs[name], work) for name in rivals) for work in works}
    rows = (
        [name, *(f"{median_speed(own, work) / best[work]:.2f}×" for work in works)]
        for name, own in runs.items()
    )
    print()
    show([f"Ratio to {title}", *works], *rows)


def show_reading(runs: Runs, bandwidths: list[float]) -> None:
    """Print how much of the machine's best read bandwidth Decode spends on lowroll's weights."""
    rows = []
    for name, own in runs.items():
        if size := own[0]["bytes_per_token"]:
            rate = size * median_speed(own, "Decode")
            share = rate / max(bandwidths)
            rows.append([name, f"{size / 1e6:.0f}", f"{rate / 1e9:.1f}", f"{share:.0%}"])
    print(f"\nThe machine reads {min(bandwidths) / 1e9:.1f}–{max(bandwidths) / 1e9:.1f} GB/s.")
    show(["Decode", "MB a token", "GB/s", "Of the best"], *rows)


def show_speeds(runs: Runs, works: list[str]) -> None:
    def cell(values: list[float]) -> str:
        spread = f" ({min(values):.0f}–{max(values):.0f})" if len(values) > 1 else ""
        return f"{statistics.median(values):.0f}{spread}"

    rows = []
    for name, own in runs.items():
        peak = statistics.median(each["works"][works[0]]["peak"] for each in own)
        rows.append([name, *(cell(speeds(own, work)) for work in works), f"{peak:.2f}"])
    show(["Tokens/s: median (range)", *works, "Peak GiB"], *rows)


def show_fidelity(runs: Runs, work: str, model: str, texts: list[Text]) -> None:
    reference = Reference(model, texts)
    rows = []
    for name, (first, *_) in runs.items():
        kl, error = reference.kl(first["tops"])
        rows.append([name, f"{kl:.2g}", f"{error:.1g}"])
        if (sampled := reference.sampled_kl(*first["works"][work]["last"])) > 0.1 + 20 * kl:
            print(f"{name} may be broken: a sample that was timed has a KL of {sampled:.2g}.")
    print()
    show([f"On {sum(len(answer) for _, answer in texts):,} tokens", "KL to fp32", "±"], *rows)


def main() -> None:
    options = parse_options()
    torch.set_num_threads(THREADS)
    runs: Runs = {name: [] for name in field(options)}
    for name in runs:
        contenders.parse(name)  # which refuses a wrong one now
    model = options.model
    every = workloads(model, options.gsm8k)
    works = {name: every[name] for name in options.works}
    texts = []
    if options.qwen_shape:
        model = str(qwen_folder())
        works = {name: within_vocabulary(work) for name, work in works.items()}
    elif options.kl_texts:
        texts = solutions(model, options.gsm8k, options.kl_texts)

    bandwidths = []
    for turn in range(options.rounds):
        for name, own in runs.items():
            own.append(contenders.measure(name, model, works, [] if turn else texts, options.avx2))
            print({work: round(speeds(own, work)[-1], 1) for work in works}, file=sys.stderr)
        if "Decode" in works and any(own[0]["bytes_per_token"] for own in runs.values()):
            bandwidths.append(limits()[1])

    columns = list(works)
    show_speeds(runs, columns)
    baseline = next(iter(runs))
    show_ratios(runs, columns, baseline, [baseline])
    if rivals := [name for name in runs if name.startswith(contenders.STRONGEST_PEER)]:
        show_ratios(runs, columns, contenders.STRONGEST_PEER, rivals)
    if bandwidths:
        show_reading(runs, bandwidths)
    if texts:
        show_fidelity(runs, columns[0], model, texts)


if __name__ == "__main__":
    main()
