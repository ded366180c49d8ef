"""How much of an adapter's update is lost when the merged weights are rounded to BF16.

The base weights lie on BF16's grid. A change of less than half a step, which is 0.2% to 0.4% of a
weight, therefore rounds back to nothing.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from lowroll.planning import Plan
from lowroll.planning.wrappers import text_name

NOTABLE = 0.1
"""A larger share is warned of."""
IN_AN_ENGINE = (
    "The engine samples from what is left. A quantized format, with those tensors not kept, has "
    "no such pull towards the base weights; a larger learning rate also helps."
)
_SAMPLE = 4096  # values of each tensor


class RoundingLoss:
    """Estimates the loss from a sample of each tensor, and judges only the first real update."""

    def __init__(self) -> None:
        self._squares: dict[str, tuple[float, float]] = {}
        self._is_judged = False

    def add(self, name: str, base: Tensor, merged: Tensor) -> None:
        if self._is_judged or not base.numel():
            return
        step = base.numel() // _SAMPLE | 1  # odd, so as not to stay in one column
        before, after = (each.detach().flatten()[::step] for each in (base, merged))
        update = after.double() - before.double()
        kept = after.bfloat16().double() - before.bfloat16().double()
        lost, size = torch.stack([kept - update, update]).square().sum(1).mul(step).tolist()
        self._squares[text_name(name)] = lost, size

    def warn(
        self, plan: Plan, remedy: str, is_rounded: Callable[[str], bool] | None = None
    ) -> None:
        """Warn if the plan keeps enough in BF16. `is_rounded` can exempt an entry, by its name."""
        squares, self._squares = self._squares, {}
        if not (size := sum(each for _, each in squares.values())) > 0:
            return
        self._is_judged = True
        lost = sum(
            squares.get(text_name(e.name), (0, 0))[0]
            for e in plan.entries
            if e.is_matrix and not e.scheme and e.kept_as is torch.bfloat16
            if is_rounded is None or is_rounded(e.name)
        )
        if (share := min(1.0, math.sqrt(lost / size))) > NOTABLE:
            warnings.warn(
                f"Rounding the merged weights to BF16 loses {share:.1%} of the adapter's update, "
                f"by its norm. {remedy}",
                stacklevel=1,
            )
