"""Quantizers for what flows through the model: the inputs of layers, and keys and values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.formats import Scheme


@dataclass(eq=False)
class StaticScale:
    """One scale for every token, stored with the model or found by calibration.

    Attributes:
        scheme: the scheme whose overall scale this is.
        value: the scale, once there is one.
        amax: while calibration runs, the largest magnitude so far; else None.
    """

    scheme: Scheme
    value: float | None = None
    amax: Tensor | None = None

    def observes(self, x: Tensor) -> bool:
        """Record the largest magnitude of `x` if calibration is running, and say whether it is."""
        if self.amax is not None and x.numel():
            self.amax = torch.maximum(self.amax, x.abs().max())
        return self.amax is not None

    def finish_calibration(self) -> None:
        """Set the scale from what calibration has seen."""
        assert self.amax is not None
        # Some dialects store the reciprocal. A reciprocal's own reciprocal survives that.
        self.value = float(1 / (1 / self.scheme.overall_scale(self.amax)))


@dataclass(frozen=True, eq=False)
class ActivationQuantizer:
    """The quantizer of the input [T, K] that a group of fused matrices share.

    A kernel may call it, or quantize to `scheme` by itself: with the `static` scale if there is
    one, and otherwise with scales for each token. While it `is_observing`, it must be called.
    """

    round_inputs: Callable[[Tensor, Scheme, float | None], Tensor]
    scheme: Scheme
    static: StaticScale | None = None

    @property
    def is_observing(self) -> bool:
        """Whether calibration is running, in which inputs pass through unquantized."""
        return self.static is not None and self.static.amax is not None

    @property
    def static_scale(self) -> float | None:
        """The overall scale of every token, or None if each has its own."""
        return self.static.value if self.static else None

    def __call__(self, x: Tensor) -> Tensor:
        """Quantize `x`, and return the values that its codes stand for."""
        if self.static and self.static.observes(x):
            return x
        assert self.static is None or self.static.value
        return self.round_inputs(x, self.scheme, self.static_scale)
