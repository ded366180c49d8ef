"""What a backend provides. `reference` is the specification of each operation.

Activations are fp32 throughout. Every operation is batch-invariant: a row's result does not depend
on the other rows, on their number or on the number of threads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.routing import Routing

PAGE = 16
"""Tokens in a page of the KV cache."""

Storage = Scheme | torch.dtype
Rounding = Callable[[Tensor], Tensor]
"""What is done to a weight's input [T, K] before it is multiplied."""


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values.

    Attributes:
        pages: [pages, ...] in BF16, or E4M3 codes as uint8.
        scales: what the stored keys, and the stored values, are multiplied by.
    """

    pages: Tensor
    scales: tuple[float, float] = (1.0, 1.0)

    @property
    def is_fp8(self) -> bool:
        return self.pages.dtype == torch.uint8


@dataclass(frozen=True)
class PagedBatch:
    """Where the T tokens of one step stand in their sequences and in the KV cache. All int64.

    Attributes:
        positions: [T], each token's position in its sequence.
        sequences: [T], each token's row of `tables`.
        slots: [T], where its key and value go: page × PAGE + offset.
        tables: [S, pages], the pages of each sequence, in order.
    """

    positions: Tensor
    sequences: Tensor
    slots: Tensor
    tables: Tensor


class Weight(Protocol):
    """A stack of matrices [E, N, K] in a backend's own layout. A plain matrix has E = 1."""

    @property
    def nbytes(self) -> int: ...

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        """Fill the matrices from `first` on with `source` [count, N, K]."""

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of an unquantized matrix, in fp32: an embedding's look-up."""


class Backend(Protocol):
    """A package of kernels. Each takes only the weights that its own `allocate` made."""

    def amax(self, tensor: Tensor) -> Tensor:
        """[..., N, K] -> each matrix's largest magnitude, fp32 [..., 1]; NaN if it holds one."""

    def quantize(
        self, tensor: Tensor, scheme: Scheme, overall: Tensor | None = None
    ) -> QuantizedTensor:
        """Quantize [..., N, K], with this overall scale [..., 1] if the scheme has one.

        A block that holds NaN or inf gets a scale that is not finite.
        """

    def round_inputs(self, x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
        """[T, K] after quantizing each token alone, with a static overall scale if one is given."""

    def allocate(
        self, shape: tuple[int, int, int], storage: Storage, rounding: Rounding | None = None
    ) -> Weight:
        """Room for a weight, to be filled with `Weight.write`."""

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        """[T, K] -> [T, N]."""

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """[T, E] -> expert ids (int64) and their weights, both [T, top_k], best first."""

    def experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate: Any, up: Any, down: Any
    ) -> Tensor:
        """The weighted sum of down(silu(gate(x)) × up(x)) over each token's experts."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalize the last axis."""

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate [T, heads, D] by angles [T, D/2]; channel i pairs with channel i + D/2."""

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """The shape of one layer's page of keys and values."""

    def write_kv(self, cache: Cache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Round [T, kv_heads, D] and store it."""

    def attention(
        self, queries: Tensor, cache: Cache, batch: PagedBatch, scale: float, window: int | None
    ) -> Tensor:
        """Causal attention of [T, heads, D], over the last `window` tokens if that is given."""

    def log_softmax(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor
    ) -> Tensor:
        """Logprobs [R, V] after each row's temperature, top-k and top-p; -inf where cut off."""

    def sample(self, logprobs: Tensor, uniforms: Tensor) -> Tensor:
        """For each row, the token at which the cumulative probability passes its uniform."""
