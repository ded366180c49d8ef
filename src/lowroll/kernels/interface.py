"""The interface of a backend. `reference` is the specification of each operation.

Activations are fp32 throughout. Every operation is batch-invariant: a row's result does not depend
on the other rows, on their number or on the number of threads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.routing import Routing

PAGE_SIZE = 16
"""Tokens in a page of the KV cache."""

KV_FORMATS = {"bf16": torch.bfloat16, "fp8": torch.uint8, "fp32": torch.float32}

POINTWISE = ("sigmoid", "silu", "softplus", "exp", "tanh", "gelu_tanh")
"""The functions that `Backend.pointwise` applies."""

GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
"""gelu_tanh(x) is x × sigmoid(GELU_LINEAR × x + GELU_CUBIC × x³), which cancels no digits."""

Storage = Scheme | torch.dtype
"""How a weight is held: quantized to a scheme, or as plain floats."""

StackShape = tuple[int, int, int]
"""[E, N, K]: a number of matrices, and the outputs and inputs of each."""


@dataclass(frozen=True)
class LayerCache:
    """One layer's keys and values.

    Attributes:
        pages: [pages, ...] in BF16 or fp32, or E4M3 codes as uint8.
        scales: what the stored keys, and the stored values, are multiplied by.
        latent: if it is not 0, a value is the first so many channels of its key, as in MLA. Both
            scales are then equal.
    """

    pages: Tensor
    scales: tuple[float, float] = (1.0, 1.0)
    latent: int = 0

    @property
    def is_fp8(self) -> bool:
        return self.pages.dtype == torch.uint8


@dataclass(frozen=True)
class PagedBatch:
    """The place of one step's T tokens in their sequences and in the KV cache. All is int64.

    The tokens are in the order of their sequences, and within one in that of their positions.

    Attributes:
        positions: [T], each token's position in its sequence.
        sequences: [T], each token's row of `block_tables`.
        slots: [T], where its key and value go: page × PAGE_SIZE + offset.
        block_tables: [S, pages], each sequence's pages, in order.
        states: [S], each sequence's row of the recurrent states, if the model has any.
    """

    positions: Tensor
    sequences: Tensor
    slots: Tensor
    block_tables: Tensor
    states: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))

    @cached_property
    def starts(self) -> Tensor:
        """[S + 1]: the index of each sequence's first token, and then T."""
        rows = torch.arange(len(self.block_tables) + 1, device=self.sequences.device)
        return torch.searchsorted(self.sequences.contiguous(), rows)


class Weight(Protocol):
    """A stack of matrices [E, N, K] in a backend's own layout. A plain matrix has E = 1."""

    @property
    def nbytes(self) -> int: ...

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        """Fill the matrices from `first` on with `source` [count, N, K]."""

    def read(self, index: int) -> Tensor | QuantizedTensor:
        """Read one matrix [1, N, K] as it was written. Without this, a backend takes no deltas."""

    def decoded(self, index: int) -> Tensor:
        """Decode one matrix to fp32 [N, K], with any strides. Exact training needs this."""

    def assign(self, other: Any) -> None:
        """Copy a weight of the same shape into this one's memory. CUDA graphs need this."""

    def rows(self, indices: Tensor) -> Tensor:
        """Look up rows of a matrix, plain or in `int8`, in fp32, as an embedding does."""


@dataclass(frozen=True, eq=False)
class LowRank:
    """The adapter of a stack [E, N, K], which adds (`scale` × x aᵀ) b to each matrix's output.

    x is the input before any quantizing. `a` is [E, rank, K] and `b` is [E, rank, N]. Both are
    fp32, with a last stride of 1; their other strides are free, and may be 0.
    """

    a: Tensor
    b: Tensor
    scale: float

    def detach(self) -> "LowRank":
        """Return the same adapter outside autograd, as kernels take it."""
        return LowRank(self.a.detach(), self.b.detach(), self.scale)


class Adaptable(Protocol):
    """A `Weight` that can take an adapter, which every operation on it then applies."""

    def adapted(self, adapter: LowRank) -> Weight:
        """Return this weight with an adapter. It shares the memory of both, and copies nothing.

        `read` and `decoded` go on giving the weight alone.
        """


class Multiplying(Protocol):
    """A `Weight` that multiplies by one of its matrices, so that gradients need not decode it."""

    shape: StackShape

    def multiply(self, x: Tensor, index: int) -> Tensor:
        """Do to [T, K] what `linear` does, with any quantizer and adapter."""

    def multiply_transposed(self, dy: Tensor, index: int) -> Tensor:
        """Compute dy [T, N] @ the matrix [N, K], without any adapter."""


@runtime_checkable
class SelfQuantizing(Protocol):
    """A `Weight` that quantizes and packs in one pass, and so moves fewer bytes."""

    def quantize_from(self, first: int, source: Tensor, overall: Tensor | None) -> Tensor:
        """Do `Backend.quantize` and `Weight.write`. Return the scales, in any order."""


@dataclass(frozen=True)
class ActivationFunction:
    """The function of g = gate(x) and u = up(x) that an expert's down projection is given.

    silu          silu(g) × u
    clamped_silu  min(silu(g), limit) × clamp(u, ±limit)
    gpt_oss       h × sigmoid(alpha × h) × (clamp(u, ±limit) + 1), with h = min(g, limit)
    gelu_tanh     gelu_tanh(g) × u, with GELU's approximation by tanh
    relu2         max(u, 0)², with no gate
    """

    name: str = "silu"
    limit: float = math.inf
    alpha: float = 1.0


@dataclass(frozen=True)
class ExpertWeights:
    """A block's stacks, each from the backend's `allocate`, and any fp32 biases [E, N]."""

    gate: Any
    up: Any
    down: Any
    function: ActivationFunction = ActivationFunction()
    biases: tuple[Tensor | None, ...] = (None, None, None)


@dataclass(frozen=True)
class DecoderLayer:
    """Llama's layer, for a backend that has `decoder_layers`. No scale in it is static.

    Attributes:
        norms: the weights and epsilons of the norms of the input, queries, keys and experts.
        projections: q, k, v and o.
        scale: what attention's scores are multiplied by.
        multiplier: what the outputs of attention and the MLP are multiplied by before they are
            added to the residual.
        routing: None for a dense MLP, which is one expert.
    """

    norms: list[tuple[Tensor | None, float]]
    projections: list[Any]
    head_dim: int
    scale: float
    multiplier: float
    experts: ExpertWeights
    routing: Routing | None = None
    router: Any = None
    bias: Tensor | None = None


class MoeKernels(Protocol):
    """The kernels for routed experts. A third party's backend is this, and perhaps `route`."""

    def allocate(
        self, shape: StackShape, storage: Storage, quantizer: ActivationQuantizer | None = None
    ) -> Weight:
        """Allocate a weight for `Weight.write` to fill. Its input goes through `quantizer`."""

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
        """Sum the experts `ids` [T, top_k] of each token of [T, K], times their weights."""


class Backend(MoeKernels, Protocol):
    """A package of kernels. Each takes only the weights that its own `allocate` made."""

    def amax(self, tensor: Tensor) -> Tensor:
        """Find each matrix's largest magnitude, or NaN if it holds one: fp32 [..., 1]."""

    def quantize(
        self, tensor: Tensor, scheme: Scheme, overall: Tensor | None = None
    ) -> QuantizedTensor:
        """Quantize [..., N, K], with this overall scale [..., 1] if the scheme has one.

        A block that holds NaN or inf gets a scale that is not finite.
        """

    def round_inputs(self, x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
        """Quantize and dequantize each token of [T, K] alone, with any static overall scale."""

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        """Multiply [T, K] to [T, N]. A stack's matrices each take a slice: [T, E×K] to [T, E×N]."""

    def linears(self, x: Tensor, weights: Sequence[Any]) -> list[Tensor]:
        """Multiply [T, K] by several plain matrices, each with the bits that `linear` gives."""

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Choose experts from [T, E]: ids (int64) and weights, both [T, top_k], best first."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalize the last axis."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        """Take its mean from the last axis, normalize it as `rms_norm` does, and add any bias."""

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate [T, heads, D] by angles [T, R]: channel i with channel i + R. The rest stay."""

    def pointwise(self, x: Tensor, function: str) -> Tensor:
        """Apply one of the `POINTWISE` functions."""

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        states: Tensor,
        batch: PagedBatch,
        silu: bool = True,
    ) -> Tensor:
        """Run a causal depthwise convolution of [T, C] with taps [W, C], oldest first.

        With `silu`, that function is applied to the result.
        `states` [rows, W - 1, C] holds each sequence's latest inputs, and is brought up to date.
        """

    def scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: tuple[Tensor, Tensor],
        delta: bool,
        states: Tensor,
        batch: PagedBatch,
    ) -> Tensor:
        """Run a linear recurrence on each sequence's state S, of `states` [rows, heads, K, V].

        With gates (decay, rate), both [T, heads]: S ← decay × S; S ← S + rate × k ⊗ v; the result
        is q · S. The `delta` rule first takes k · S from v. Values are [T, heads, V]; queries and
        keys are [T, fewer heads, K].
        """

    def page_shape(self, kv_heads: int, head_dim: int, latent: int = 0) -> tuple[int, ...]:
        """Return the shape of one layer's page of keys and values. `latent` is `LayerCache`'s."""

    def write_kv(self, cache: LayerCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store keys and values [T, kv_heads, D] at their KV slots, in the cache's type."""

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: PagedBatch,
        scale: float,
        window_start: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Run causal attention of [T, heads, D], each token from its `window_start` or from 0.

        A sink [heads] is one more score, whose value is zero. The result is as wide as a value.
        """

    def log_softmax(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor
    ) -> Tensor:
        """Compute logprobs [R, V] after each row's temperature, top-k and top-p; -inf where cut."""

    def sample(self, logprobs: Tensor, uniforms: Tensor) -> Tensor:
        """Draw in each row the token at which the cumulative probability passes its uniform."""


class FusedKernels(Protocol):
    """Calls that do the work of several operations with the same bits, for a backend that has them.

    At one token a step, the number of calls is what costs time.
    """

    def can_route(self, routing: Routing) -> bool:
        """Say whether these calls compute a routing. Any other needs the separate operations."""

    def routed_experts(
        self, x: Tensor, router: Any, routing: Routing, bias: Tensor | None, block: ExpertWeights
    ) -> tuple[Tensor, Tensor]:
        """Run `linear`, `route` and `experts` on [1, T, K]. Return the result and the ids."""

    def decoder_layers(
        self, layers: Sequence[DecoderLayer]
    ) -> Callable[..., tuple[Tensor, Tensor]]:
        """Bind consecutive layers, whose caches have one shape, to their weights.

        The result maps their input to their output and their experts' ids [layers, T, top_k].
        """
