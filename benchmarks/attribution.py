"""Compare estimated KLs with real ablations, and searched scales with the usual ones, on Granite.

python benchmarks/attribution.py [ablations|scales]

Ablations quantize one group alone to NVFP4, with routes free to change, on 8 samples of 64 tokens.
The 24 groups are every kind in 8 evenly spaced layers, so they are chosen before anything is known.
Scales are timed on all quantized tensors, the two quantizers taking turns. Their errors are those
of every linear layer, and of the first expert in each slice of a stack.
"""

import sys
import time

import numpy as np
import torch

import lowroll
from lowroll.analysis.mixed_precision import BASELINE, MixedPrecisionModel
from lowroll.analysis.sensitivity import estimate_sensitivity
from lowroll.checkpoint import Checkpoint
from lowroll.tasks import BUILT_IN_PROMPTS, encode_prompts

from harness import GRANITE, TOY, show

LAYERS = range(0, 24, 3)
PROMPTS, TOKENS = (2, 4) if TOY else (8, 64)


def rank_correlation(pairs: np.ndarray) -> float:
    return float(np.corrcoef(pairs.argsort(0).argsort(0).T)[0, 1])


def ablations() -> None:
    """Compare each group's estimated KL with that of quantizing it alone."""
    prompts = encode_prompts(GRANITE, BUILT_IN_PROMPTS[:PROMPTS], TOKENS, raw=False)
    rollouts = lowroll.Engine(GRANITE).generate(prompts, max_tokens=TOKENS)
    plans = {BASELINE: lowroll.plan(GRANITE, "bf16"), "nvfp4": lowroll.plan(GRANITE, "nvfp4")}
    mixed = MixedPrecisionModel(GRANITE, plans, "fp32")
    batches = mixed.reference_batches(rollouts)
    costs = estimate_sensitivity(mixed, batches, ["nvfp4"])
    groups = [group for group in costs if any(f".{layer}." in group for layer in LAYERS)]
    pairs = np.array(
        [[costs[g]["nvfp4"].alone, mixed.kl(batches, {g: "nvfp4"}).mean()] for g in groups]
    )
    rows = ([group, *(f"{x:.2e}" for x in pair)] for group, pair in zip(groups, pairs, strict=True))
    show(["Group", "Estimated KL", "Measured"], *rows)
    picks = np.random.default_rng(0).integers(len(pairs), size=(2000, len(pairs)))
    low, high = np.quantile([rank_correlation(pairs[pick]) for pick in picks], [0.025, 0.975])
    print(f"Rank correlation: {rank_correlation(pairs):.2f} ({low:.2f} – {high:.2f})")


def error_and_seconds(stack: torch.Tensor, format: str) -> tuple[float, float]:
    """Quantize a stack of matrices, and return its squared error and the time that it took."""
    start = time.perf_counter()
    quantized = lowroll.quantize(stack, format)
    seconds = time.perf_counter() - start
    # One matrix stands for each stack, as decoding all would take minutes.
    return float((quantized[0].dequantize() - stack[0]).square().sum() * len(stack)), seconds


def scales() -> None:
    """Compare searched scales with the usual ones, in error and in time."""
    rows = [["Format", "Squared error, to the usual", "By matrix", "Time, to the usual"]]
    for format in ("nvfp4", "mxfp4"):
        plan = lowroll.plan(GRANITE, format)
        names = (format, f"{format}_mse")
        for name in names:
            lowroll.quantize(torch.ones(1, 32).bfloat16(), name)  # compiles it
        figures = []  # [shards, usual or searched, error or seconds]
        for shard in Checkpoint(GRANITE).shards(plan):
            if shard.entry.scheme:
                stack = shard.values.clone()
                figures.append([error_and_seconds(stack, name) for name in names])
        usual, searched = np.sum(figures, 0)
        error, seconds = searched / usual
        errors = np.array(figures)[..., 0]
        ratios = errors[:, 1] / errors[:, 0]
        spread = f"{ratios.min():.2f} – {ratios.max():.2f}"
        rows.append([format, f"{error:.3f}", spread, f"{seconds:.2f}×"])
    show(*rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["ablations", "scales"]:
        {"ablations": ablations, "scales": scales}[part]()
