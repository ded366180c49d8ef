"""The share of an adapter's update that is lost when the merged weights are rounded to BF16.

The base weights lie on BF16's grid. A change of less than half a step, which is 0.2% to 0.4% of a
weight, therefore rounds back to nothing.
"""

import math
import warnings
from collections.abc import Callable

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
        if (share := min(1.0, math.sqrt(lost / total))) > _WARNING_THRESHOLD:
            warnings.warn(
                f"Rounding the merged weights to BF16 loses {share:.1%} of the adapter's update, "
                f"by its norm. {remedy}",
                stacklevel=1,
            )
