"""What a model's layers ask of the weights that they compute with."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from lowroll.kernels import Kernels, StaticScale
from lowroll.model.adapters import Rearrangement
from lowroll.planning import Plan


class WeightSource(Protocol):
    """The table in which layers look up their weights, by name, at every call.

    The engine uses `ModelWeights`. Exact mode's `TrainedWeights` adds gradients, and the analysis
    has a source that picks each matrix from one of several formats.
    """

    plan: Plan
    kernels: Kernels

    @property
    def matrices(self) -> Mapping[str, Sequence[Any]]:
        """The parts of each matrix, as `kernels` take them: one, or gate and up."""

    @property
    def vectors(self) -> Mapping[str, Tensor]:
        """Norms and biases, in fp32."""

    def round_input(self, name: str, x: Tensor) -> Tensor:
        """Quantize and dequantize the input of a matrix, if the plan asks for that."""

    def cache_scales(self, attention: str, owner: str) -> tuple[StaticScale, ...]:
        """Return an attention module's key and value scales; none unless the cache is FP8.

        `owner` is the module whose part of the cache it uses: itself, or an earlier one.
        """

    def rearrange(self, name: str, into_stacks: Rearrangement) -> None:
        """Ask, before any weights are loaded, that a matrix be held as these stacks."""
