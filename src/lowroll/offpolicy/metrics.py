"""`lowroll.mismatch`: verl's off-policy diagnostics, under verl's names."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowroll.errors import LowrollError

Logprobs = Tensor | Sequence[Tensor]

_CLIP = 20.0
_EPSILON = 1e-8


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
    trainer, rollout, valid = _aligned(trainer_logprobs, rollout_logprobs, mask)
    gap = trainer - rollout

    def per_token(values: Tensor) -> Tensor:
        return values[valid].sum() / (valid.sum().double() + _EPSILON)

    def per_row(values: Tensor) -> Tensor:
        return values.sum(-1) / (valid.sum(-1).double() + _EPSILON)

    trainer_rows, rollout_rows, row_gaps = -per_row(trainer), -per_row(rollout), -per_row(gap)
    diagnostics = {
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
        "chi2_token": per_token((2 * gap.clamp(-_CLIP, _CLIP)).expm1()),
        "chi2_seq": (2 * gap.sum(-1).clamp(-_CLIP, _CLIP)).expm1().mean(),
    }
    probabilities = torch.stack([trainer[valid].exp(), rollout[valid].exp()])
    distance = (probabilities[0] - probabilities[1]).abs()
    several = len(distance) > 1
    return {f"rollout_corr/{name}": float(value) + 0.0 for name, value in diagnostics.items()} | {
        "training/rollout_probs_diff_max": float(distance.max()),
        "training/rollout_probs_diff_mean": float(distance.mean()),
        "training/rollout_probs_diff_std": float(distance.std()) if several else torch.nan,
        "training/rollout_actor_probs_pearson_corr": (
            float(torch.corrcoef(probabilities)[0, 1]) if several else torch.nan
        ),
    }


def _padded(values: Logprobs, name: str) -> tuple[Tensor, Tensor]:
    """[B, T] in float64 on the CPU, and which of its places are not padding of ours."""
    try:
        rows = [torch.as_tensor(row).detach().cpu().double() for row in values]
    except (TypeError, ValueError, RuntimeError) as error:
        raise LowrollError(f"{name} must be a [B, T] tensor or a list of 1-D tensors.") from error
    if not rows or any(row.ndim != 1 for row in rows):
        raise LowrollError(f"{name} must be [B, T] with at least one row, or a list of such rows.")
    present = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    return pad_sequence(rows, batch_first=True), pad_sequence(present, batch_first=True)


def _aligned(
    trainer_logprobs: Logprobs, rollout_logprobs: Logprobs, mask: Logprobs | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Both sides with zeros outside the mask, and the mask."""
    trainer, valid = _padded(trainer_logprobs, "trainer_logprobs")
    rollout, present = _padded(rollout_logprobs, "rollout_logprobs")
    flags, flagged = (valid.double(), valid) if mask is None else _padded(mask, "mask")
    for name, places in (("rollout_logprobs", present), ("mask", flagged)):
        if not torch.equal(places, valid):
            raise LowrollError(
                f"trainer_logprobs and {name} must have rows of the same lengths, but their "
                f"shapes are {list(valid.shape)} and {list(places.shape)}, holding "
                f"{int(valid.sum())} and {int(places.sum())} values."
            )
    if not ((flags == 0) | (flags == 1)).all():
        raise LowrollError("The mask must hold only 0 and 1.")
    valid = flags.bool()
    if not valid.any():
        raise LowrollError("The mask selects no token, so there is nothing to measure.")
    for name, values in (("trainer_logprobs", trainer), ("rollout_logprobs", rollout)):
        if len(bad := (valid & ~values.isfinite()).nonzero()):
            position = bad[0].tolist()
            raise LowrollError(f"Found {float(values[tuple(position)])} in {name} at {position}.")
    return trainer.where(valid, 0), rollout.where(valid, 0), valid
