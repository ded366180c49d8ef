"""On Granite: the attribution beside real ablations, and searched scales beside the usual ones.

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
from lowroll.analysis import sensitivity
from lowroll.analysis.mixed_precision import BASELINE, MixedPrecisionModel
from lowroll.checkpoint import Checkpoint
from lowroll.tasks import BUILT_IN_PROMPTS, encode_prompts

from harness import GRANITE, TOY, show

LAYERS = range(0, 24, 3)
PROMPTS, TOKENS = (2, 4) if TOY else (8, 64)


def rank_correlation(pairs: np.ndarray) -> float:
    return float(np.corrcoef(pairs.argsort(0).argsort(0).T)[0, 1])


def ablations() -> None:
    prompts = encode_prompts(GRANITE, BUILT_IN_PROMPTS[:PROMPTS], TOKENS, raw=False)
    rollouts = lowroll.Engine(GRANITE).generate(prompts, max_tokens=TOKENS)
    plans = {BASELINE: lowroll.plan(GRANITE, "bf16"), "nvfp4": lowroll.plan(GRANITE, "nvfp4")}
    lab = MixedPrecisionModel(GRANITE, plans, "fp32")
    trials = lab.trials(rollouts)
    costs = sensitivity.estimate(lab, trials, ["nvfp4"], lambda: None)
    groups = [group for group in costs if any(f".{layer}." in group for layer in LAYERS)]
    pairs = np.array(
        [[costs[g]["nvfp4"].alone, lab.kl(trials, {g: "nvfp4"}).mean()] for g in groups]
    )
    rows = ([group, *(f"{x:.2e}" for x in pair)] for group, pair in zip(groups, pairs, strict=True))
    show(["Group", "Estimated KL", "Measured"], *rows)
    picks = np.random.default_rng(0).integers(len(pairs), size=(2000, len(pairs)))
    low, high = np.quantile([rank_correlation(pairs[pick]) for pick in picks], [0.025, 0.975])
    print(f"Rank correlation: {rank_correlation(pairs):.2f} ({low:.2f} – {high:.2f})")


def scales() -> None:
    rows = [["Format", "Squared error, to the usual", "By matrix", "Time, to the usual"]]
    for format in ("nvfp4", "mxfp4"):
        plan, figures = lowroll.plan(GRANITE, format), []
        for name in (format, f"{format}_mse"):
            lowroll.quantize(torch.ones(1, 32).bfloat16(), name)  # compiles it
        for part in (part for part in Checkpoint(GRANITE).parts(plan) if part.entry.scheme):
            x, own = part.values.clone(), []
            for name in (format, f"{format}_mse"):
                start = time.perf_counter()
                quantized = lowroll.quantize(x, name)
                seconds = time.perf_counter() - start
                # One matrix stands for each stack, as decoding all would take minutes.
                error = (quantized[0].dequantize() - x[0]).square().sum() * len(x)
                own.append([float(error), seconds])
            figures.append(own)
        (usual, searched), each = np.sum(figures, 0), np.array(figures)[..., 0]
        (error, seconds), ratios = searched / usual, each[:, 1] / each[:, 0]
        spread = f"{ratios.min():.2f} – {ratios.max():.2f}"
        rows.append([format, f"{error:.3f}", spread, f"{seconds:.2f}×"])
    show(*rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["ablations", "scales"]:
        {"ablations": ablations, "scales": scales}[part]()
