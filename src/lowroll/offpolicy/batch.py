"""The trainer's and the engine's logprobs as one padded batch, and verl's masked means over it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowroll.errors import LowrollError
from lowroll.rollout import Rollout

Logprobs = Tensor | Sequence[Tensor]
RolloutLogprobs = Logprobs | Sequence[Rollout]
"""The engine's logprobs, or the rollouts that hold them and their masks."""
RawMetrics = dict[str, Tensor | float]
"""Metrics before they are made floats and given the prefix `rollout_corr/`."""

EPSILON = 1e-8


def clamp_log_ratio(log_ratio: Tensor) -> Tensor:
    """Clamp log ratios to verl's ±20, so that they can safely be exponentiated."""
    return log_ratio.clamp(-20.0, 20.0)


class LogprobBatch:
    """Both sides' logprobs of the same tokens, validated and padded to [B, T] on the CPU.

    Attributes:
        mask: true for the tokens that count.
        trainer: the trainer's logprobs in float64, zero outside the mask.
        rollout: the engine's, likewise.
        log_ratio: `trainer` minus `rollout`.
    """

    def __init__(
        self, trainer_logprobs: Logprobs, rollout_logprobs: RolloutLogprobs, mask: Logprobs | None
    ) -> None:
        trainer, present = _pad(trainer_logprobs, "trainer_logprobs")
        rows, sampled = _unpack(rollout_logprobs)
        rollout, in_rollout = _pad(rows, "rollout_logprobs")
        flags, in_mask = (present.double(), present) if mask is None else _pad(mask, "mask")
        for name, other in (("rollout_logprobs", in_rollout), ("mask", in_mask)):
            if not torch.equal(other, present):
                raise LowrollError(
                    f"trainer_logprobs and {name} must have rows of the same lengths, but their "
                    f"shapes are {list(present.shape)} and {list(other.shape)}, holding "
                    f"{int(present.sum())} and {int(other.sum())} values."
                )
        if not ((flags == 0) | (flags == 1)).all():
            raise LowrollError("The mask must hold only 0 and 1.")
        self.mask = flags.bool() & sampled
        if not self.mask.any():
            raise LowrollError("The mask selects no token, so there is nothing to measure.")
        for name, values in (("trainer_logprobs", trainer), ("rollout_logprobs", rollout)):
            if (not_finite := self.mask & ~values.isfinite()).any():
                position = not_finite.nonzero()[0].tolist()
                raise LowrollError(f"Found {values[*position]:g} in {name} at {position}.")
        self.trainer = trainer.where(self.mask, 0)
        self.rollout = rollout.where(self.mask, 0)
        self.log_ratio = self.trainer - self.rollout

    def token_mean(self, values: Tensor) -> Tensor:
        """Average [B, T] values over all tokens under the mask."""
        return values[self.mask].sum() / (self.mask.sum().double() + EPSILON)

    def seq_means(self, values: Tensor) -> Tensor:
        """Average [B, T] values over each sequence's tokens under the mask, giving [B]."""
        return (values * self.mask).sum(-1) / (self.mask.sum(-1).double() + EPSILON)

    def token_std(self, values: Tensor) -> Tensor | float:
        """Compute the standard deviation over all tokens under the mask, dividing by n."""
        variance = self.token_mean(values.square()) - self.token_mean(values).square()
        return variance.clamp(min=0).sqrt() if self.mask.sum() > 1 else 0.0


def _unpack(given: Any) -> tuple[Logprobs, Tensor | bool]:
    """Return the engine's logprobs, and which were sampled: all, unless rollouts say otherwise."""
    if isinstance(given, Sequence) and given and all(isinstance(each, Rollout) for each in given):
        masks = pad_sequence([rollout.mask for rollout in given], batch_first=True)
        return [rollout.logprobs for rollout in given], masks
    return given, True


def _pad(values: Logprobs, name: str) -> tuple[Tensor, Tensor]:
    """Pad rows to [B, T] in float64 on the CPU, and mark the positions that are not padding."""
    try:
        rows = [torch.as_tensor(row).detach().cpu().double() for row in values]
    except (TypeError, ValueError, RuntimeError) as error:
        raise LowrollError(f"{name} must be a [B, T] tensor or a list of 1-D tensors.") from error
    if not rows or any(row.ndim != 1 for row in rows):
        raise LowrollError(f"{name} must be [B, T] with at least one row, or a list of such rows.")
    present = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    return pad_sequence(rows, batch_first=True), pad_sequence(present, batch_first=True)
