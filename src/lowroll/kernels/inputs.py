"""Rounding what flows through the model: the inputs of quantized layers, and keys and values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.formats import Scheme


@dataclass(eq=False)
class StaticScale:
    """One scale for every token, stored with the model or found by calibration.

    Attributes:
        scheme: what it is the overall scale of.
        value: the scale, once there is one.
        largest: while calibration runs, the largest magnitude so far; else None.
    """

    scheme: Scheme
    value: float | None = None
    largest: Tensor | None = None

    def observes(self, x: Tensor) -> bool:
        """Whether calibration is running. If so, it has now seen `x`."""
        if self.largest is not None and x.numel():
            self.largest = torch.maximum(self.largest, x.abs().max())
        return self.largest is not None

    def settle(self) -> None:
        assert self.largest is not None
        # Some dialects store the reciprocal. A reciprocal's own reciprocal survives that.
        self.value = float(1 / (1 / self.scheme.overall_scale(self.largest)))


@dataclass(frozen=True, eq=False)
class ActivationQuantizer:
    """What is done to the input [T, K] of a fused group before it is multiplied.

    A kernel may call it, or round to `scheme` by itself: with the `static` scale if there is one,
    and otherwise with scales for each token. While it `is_observing`, it must be called.
    """

    round_inputs: Callable[[Tensor, Scheme, float | None], Tensor]
    scheme: Scheme
    static: StaticScale | None = None

    @property
    def is_observing(self) -> bool:
        return self.static is not None and self.static.largest is not None

    def __call__(self, x: Tensor) -> Tensor:
        if self.static is None:
            return self.round_inputs(x, self.scheme, None)
        if self.static.observes(x):
            return x
        assert self.static.value
        return self.round_inputs(x, self.scheme, self.static.value)
