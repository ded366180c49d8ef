"""Both sides' logprobs, checked and aligned, and the means that verl takes over them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowroll.errors import LowrollError

Logprobs = Tensor | Sequence[Tensor]
Figures = dict[str, Tensor | float]

CLIP = 20.0
"""Logarithms of ratios are limited to ± this before they are exponentiated."""
EPSILON = 1e-8


class Batch:
    """All is [B, T] on the CPU.

    Attributes:
        trainer: logprobs in float64, zero outside the mask.
        rollout: likewise.
        gap: the first less the second.
        valid: the mask.
    """

    def __init__(
        self, trainer_logprobs: Logprobs, rollout_logprobs: Logprobs, mask: Logprobs | None
    ) -> None:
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
                raise LowrollError(f"Found {values[*position]:g} in {name} at {position}.")
        self.trainer, self.rollout = trainer.where(valid, 0), rollout.where(valid, 0)
        self.gap, self.valid = self.trainer - self.rollout, valid

    def per_token(self, values: Tensor) -> Tensor:
        return values[self.valid].sum() / (self.valid.sum().double() + EPSILON)

    def per_row(self, values: Tensor) -> Tensor:
        return (values * self.valid).sum(-1) / (self.valid.sum(-1).double() + EPSILON)

    def deviation(self, values: Tensor) -> Tensor | float:
        """The standard deviation over tokens, dividing by n."""
        variance = self.per_token(values.square()) - self.per_token(values).square()
        return variance.clamp(min=0).sqrt() if self.valid.sum() > 1 else 0.0


def share(flags: Tensor) -> Tensor:
    return flags.double().mean()


def row_summary(rows: Tensor, ideal: float) -> Figures:
    """Of one value for each sequence."""
    return {
        "seq_mean": rows.mean(),
        "seq_std": rows.std() if len(rows) > 1 else 0.0,
        "seq_max": rows.max(),
        "seq_min": rows.min(),
        "seq_max_deviation": (rows - ideal).abs().max(),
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
