"""`lowroll.mismatch`: verl's off-policy diagnostics, under verl's names."""

import math

import torch

from lowroll.offpolicy.batch import CLIP, Batch, Figures, Logprobs
from lowroll.utils.isolation import isolated


@isolated()
def mismatch(
    trainer_logprobs: Logprobs, rollout_logprobs: Logprobs, mask: Logprobs | None = None
) -> dict[str, float]:
    """Measure how far the sampled tokens' logprobs differ. docs/mismatch.md defines each metric.

    Args:
        trainer_logprobs: padded [B, T], or one 1-D tensor a rollout, as `score` returns.
        rollout_logprobs: likewise, from the engine.
        mask: 1 for the tokens that count. By default all do, but for the padding added to lists.
            What the others hold is never read, even NaN.
    """
    batch = Batch(trainer_logprobs, rollout_logprobs, mask)
    probabilities = torch.stack([batch.trainer, batch.rollout])[:, batch.valid].exp()
    distance = (probabilities[0] - probabilities[1]).abs()
    several = len(distance) > 1
    return named(diagnostics(batch)) | {
        "training/rollout_probs_diff_max": float(distance.max()),
        "training/rollout_probs_diff_mean": float(distance.mean()),
        "training/rollout_probs_diff_std": float(distance.std()) if several else torch.nan,
        "training/rollout_actor_probs_pearson_corr": (
            float(torch.corrcoef(probabilities)[0, 1]) if several else torch.nan
        ),
    }


def as_json(metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def named(figures: Figures) -> dict[str, float]:
    return {f"rollout_corr/{name}": float(value) + 0.0 for name, value in figures.items()}


def diagnostics(batch: Batch) -> Figures:
    gap, per_token = batch.gap, batch.per_token
    trainer_rows, rollout_rows, row_gaps = (
        -batch.per_row(values) for values in (batch.trainer, batch.rollout, gap)
    )
    return {
        "kl": per_token(-gap),
        "k3_kl": per_token(gap.expm1() - gap),
        "training_log_ppl": trainer_rows.mean(),
        "training_ppl": trainer_rows.exp().mean(),
        "rollout_log_ppl": rollout_rows.mean(),
        "rollout_ppl": rollout_rows.exp().mean(),
        "log_ppl_diff": row_gaps.mean(),
        "log_ppl_abs_diff": row_gaps.abs().mean(),
        "log_ppl_diff_max": row_gaps.max(),
        "log_ppl_diff_min": row_gaps.min(),
        "ppl_ratio": row_gaps.exp().mean(),
        "chi2_token": per_token((2 * gap.clamp(-CLIP, CLIP)).expm1()),
        "chi2_seq": (2 * gap.sum(-1).clamp(-CLIP, CLIP)).expm1().mean(),
    }
