"""Where a model's layers get their weights and kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from lowroll.kernels import Kernels, StaticScale
from lowroll.planning import Plan


class WeightSource(Protocol):
    """What layers look their weights up in, by name, at every call.

    The engine's is `ModelWeights`. Exact mode's adds gradients, and the analysis's picks each
    matrix from one of several formats.
    """

    @property
    def plan(self) -> Plan: ...

    @property
    def kernels(self) -> Kernels: ...

    @property
    def matrices(self) -> Mapping[str, Sequence[Any]]:
        """The parts of each matrix, as `kernels` take them: one, or gate and up."""

    @property
    def vectors(self) -> Mapping[str, Tensor]:
        """Norms and biases, in fp32."""

    def round_input(self, name: str, x: Tensor) -> Tensor:
        """Quantize and dequantize the input of a matrix, if the plan asks for that."""

    def cache_scales(self, attention: str) -> tuple[StaticScale, ...]:
        """Return an attention module's key and value scales; none unless the cache is FP8."""

    def rearrange(self, name: str, into_stacks: Callable[[Tensor], list[Tensor]]) -> None:
        """Ask, before any weights are loaded, that a matrix be held as these stacks."""
