"""The share of an adapter's update that is lost when the merged weights are rounded.

The base weights lie on the grid of the format that they are stored in. A change of less than half a
step, which in BF16 is 0.2% to 0.4% of a weight, therefore rounds back to nothing.
"""

import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.planning import Plan
from lowroll.planning.multimodal import text_name

_WARNING_THRESHOLD = 0.1
_SAMPLE_SIZE = 4096  # values of each tensor
ENGINE_REMEDY = (
    "The engine samples from what is left. A quantized format, with those tensors not kept, has "
    "no such pull towards the base weights; a larger learning rate also helps."
)
"""The advice that ends the warning, where the weights go to an engine."""


class RoundingLoss:
    """An estimate of that loss, from a sample of each tensor. Only the first update is judged."""

    def __init__(self) -> None:
        # Each tensor has two sums of squares: of what is lost, and of the whole update.
        self._squares: dict[str, tuple[float, float]] = {}
        self._is_judged = False

    def add(self, name: str, base: Tensor, merged: Tensor) -> None:
        """Sample a tensor before and after merging."""
        if self._is_judged or not base.numel():
            return
        stride = base.numel() // _SAMPLE_SIZE | 1  # It is odd, so as not to stay in one column.
        before, after = (tensor.detach().flatten()[::stride] for tensor in (base, merged))
        update = after.double() - before.double()
        rounded = after.bfloat16().double() - before.bfloat16().double()
        lost, total = torch.stack([rounded - update, update]).square().sum(1).mul(stride).tolist()
        self._squares[text_name(name)] = lost, total

    def warn(
        self, plan: Plan, remedy: str, is_rounded: Callable[[str], bool] = lambda name: True
    ) -> None:
        """Warn if the plan's BF16 matrices lose much. `is_rounded` can exempt an entry by name."""
        squares = self._squares
        self._squares = {}
        total = sum(update for _, update in squares.values())
        if not total > 0:  # There is no update yet, or it is NaN.
            return
        self._is_judged = True
        in_bf16 = (e for e in plan.entries if e.is_matrix and e.kept_as is torch.bfloat16)
        names = (text_name(e.name) for e in in_bf16 if not e.scheme and is_rounded(e.name))
        lost = sum(squares[name][0] for name in names if name in squares)
        warn_of_loss(math.sqrt(lost / total), "BF16", remedy)


def warn_of_loss(share: float, format: str, remedy: str) -> None:
    """Warn if this share of an update's norm, which has rounded back to the base, is large."""
    if share > _WARNING_THRESHOLD:
        warnings.warn(
            f"Rounding the merged weights to {format} loses {min(1.0, share):.1%} of the adapter's "
            f"update, by its norm. {remedy}",
            stacklevel=1,
        )


@dataclass
class UpdateSums:
    """Sums over all values of some matrices. The field names are stored keys.

    The update is merged − base. What is left of it is rounded(merged) − rounded(base).

    Attributes:
        update: the update's squares.
        along: the products of the update and what is left.
        error: the squares of their difference.
        error_on_grid: the part of that in matrices whose base rounds to itself.
    """

    update: float = 0.0
    along: float = 0.0
    error: float = 0.0
    error_on_grid: float = 0.0

    def add(
        self, base: Tensor, merged: Tensor, rounded_base: Tensor, rounded_merged: Tensor
    ) -> None:
        """Count some more matrices."""
        base, rounded_base = base.float(), rounded_base.float()
        update, left = merged.float() - base, rounded_merged.float() - rounded_base
        self.along += (left * update).sum().item()
        error = left.sub_(update).square_().sum().item()
        self.update += update.square_().sum().item()
        self.error += error
        self.error_on_grid += error * torch.equal(base, rounded_base)


@dataclass(frozen=True)
class MergeReport:
    """What a conversion merged an adapter into, and what rounding the sum cost.

    Attributes:
        matrices: how many tensors the adapter changed. A stack of experts counts as one.
        into: the format that the source's weights are stored in, or `unquantized`.
        trained_on: the format that the base was held in while the adapter trained unmerged, if
            that is recorded.
        kept: how far the written weights moved along the update, as a share of it.
        error: the norm of the difference between their move and the update, over the update's.
    """

    matrices: int
    into: str
    trained_on: str | None
    kept: float
    error: float


def shares_of_update(sums: Collection[UpdateSums]) -> tuple[float, float, float]:
    """Return a report's `kept` and `error`, and the share that `warn_of_loss` takes."""
    if not (total := sum(each.update for each in sums)) > 0:
        return 1.0, 0.0, 0.0
    return (
        sum(each.along for each in sums) / total,
        math.sqrt(sum(each.error for each in sums) / total),
        math.sqrt(sum(each.error_on_grid for each in sums) / total),
    )
