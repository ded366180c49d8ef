"""The off-policy diagnostics of verl, under its names."""

import math

import torch

from lowroll.offpolicy.batch import (
    LogprobBatch,
    Logprobs,
    RawMetrics,
    RolloutLogprobs,
    clamp_log_ratio,
)
from lowroll.utils.isolation import isolated


@isolated()
def mismatch(
    trainer_logprobs: Logprobs, rollout_logprobs: RolloutLogprobs, mask: Logprobs | None = None
) -> dict[str, float]:
    """Measure how far the sampled tokens' logprobs differ. docs/mismatch.md defines each metric.

    Args:
        trainer_logprobs: padded [B, T], or one 1-D tensor a rollout, as `score` returns.
        rollout_logprobs: likewise, from the engine. Or the rollouts, whose masks then hold too.
        mask: 1 for the tokens that count. By default all do, but for the padding added to lists.
            What the others hold is never read, even NaN.
    """
    batch = LogprobBatch(trainer_logprobs, rollout_logprobs, mask)
    probs = torch.stack([batch.trainer, batch.rollout])[:, batch.mask].exp()
    diff = (probs[0] - probs[1]).abs()
    correlation = float(torch.corrcoef(probs)[0, 1]) if len(diff) > 1 else math.nan
    return with_prefix(diagnostics(batch)) | {
        "training/rollout_probs_diff_max": float(diff.max()),
        "training/rollout_probs_diff_mean": float(diff.mean()),
        "training/rollout_probs_diff_std": float(diff.std()) if len(diff) > 1 else math.nan,
        "training/rollout_actor_probs_pearson_corr": correlation,
    }


def diagnostics(batch: LogprobBatch) -> RawMetrics:
    """Compute the metrics that `mismatch` and `correct` both report."""
    log_ratio = batch.log_ratio
    trainer_log_ppl = -batch.seq_means(batch.trainer)
    rollout_log_ppl = -batch.seq_means(batch.rollout)
    log_ppl_diff = -batch.seq_means(log_ratio)
    return {
        "kl": batch.token_mean(-log_ratio),
        "k3_kl": batch.token_mean(log_ratio.expm1() - log_ratio),
        "training_log_ppl": trainer_log_ppl.mean(),
        "training_ppl": trainer_log_ppl.exp().mean(),
        "rollout_log_ppl": rollout_log_ppl.mean(),
        "rollout_ppl": rollout_log_ppl.exp().mean(),
        "log_ppl_diff": log_ppl_diff.mean(),
        "log_ppl_abs_diff": log_ppl_diff.abs().mean(),
        "log_ppl_diff_max": log_ppl_diff.max(),
        "log_ppl_diff_min": log_ppl_diff.min(),
        "ppl_ratio": log_ppl_diff.exp().mean(),
        "chi2_token": batch.token_mean((2 * clamp_log_ratio(log_ratio)).expm1()),
        "chi2_seq": (2 * clamp_log_ratio(log_ratio.sum(-1))).expm1().mean(),
    }


def with_prefix(metrics: RawMetrics) -> dict[str, float]:
    """Give metrics verl's prefix, and make them floats. Adding 0.0 turns -0.0 into 0.0."""
    return {f"rollout_corr/{name}": float(value) + 0.0 for name, value in metrics.items()}


def as_json(metrics: dict[str, float]) -> dict[str, float | None]:
    """Replace NaN and the infinities, which JSON lacks, with None."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
