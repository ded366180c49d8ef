"""The base of the weight sources through which the engine's layers are differentiated."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from lowroll.kernels import ActivationQuantizer
from lowroll.model import ModelWeights
from lowroll.model.adapters import Rearrangement
from lowroll.policy.exact.backend import DifferentiableBackend
from lowroll.policy.exact.linear import TrainedMatrix


class DifferentiableWeights:
    """A `WeightSource` over packed weights, whose kernels have gradients.

    A subclass fills `matrices` and `vectors` before each forward pass.
    """

    def __init__(self, quantized: ModelWeights) -> None:
        base: Any = DifferentiableBackend(quantized.kernels)
        moe: Any = DifferentiableBackend(quantized.kernels, routed=True)
        self.quantized = quantized
        self.plan = quantized.plan
        self.kernels = replace(quantized.kernels, base=base, moe=moe, router=base, fused=None)
        self.cache_scales = quantized.cache_scales
        self.matrices: dict[str, list[TrainedMatrix]] = {}
        self.vectors: Mapping[str, Tensor] = {}

    def in_use(self) -> AbstractContextManager[None]:
        """Return a context within which no other thread changes the packed weights."""
        return nullcontext()

    def rearrange(self, name: str, into_stacks: Rearrangement) -> None:
        """Ask that a matrix be held as these stacks."""
        self.quantized.rearrange(name, into_stacks)

    def round_input(self, name: str, x: Tensor) -> Tensor:
        """Quantize and dequantize the input of a matrix, with a straight-through gradient."""
        if quantizer := self.quantized.input_quantizers.get(name):
            return replace(quantizer, round_inputs=self.kernels.base.round_inputs)(x)
        return x

    def _input_quantizer(self, name: str) -> ActivationQuantizer | None:
        """Return what an entry's stacks do to their input. If rearranged, they leave it."""
        quantized = self.quantized
        return None if name in quantized.rearranged else quantized.input_quantizers.get(name)
