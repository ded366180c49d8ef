"""The optional part of a backend's interface: kernels for exact mode's backward pass.

Each takes `dy`, the gradient of an operation's output, and then that operation's inputs. Every
rounding counts as the identity. Sums have a fixed order, so a gradient repeats bit for bit, but it
need not be batch-invariant.

A backend without `GradientKernels` may still offer `attention_gradients`, as the CPU's does, and
weights that are `Multiplying`.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import ExpertWeights, LowRank, PagedBatch
from lowroll.routing import Routing


@dataclass(frozen=True)
class Projection:
    """A stack [E, N, K] in the backward pass, with room for its gradients.

    Attributes:
        weight: the stack, from the backend's `allocate`.
        quantizer: what is done to its input, if anything is.
        d_weight: [E, N, K] in any float type and with any strides; None if the weight is frozen.
        bias: [E, N] in fp32, if it has one.
        d_bias: [E, N] in fp32; None if there is no bias, or if it is frozen.
        adapter: the adapter that `weight` has, if it has one. Gate and up may share its `a`.
        d_adapter: room for the gradients of its `a` and `b`, contiguous and of their shapes.
    """

    weight: Any
    quantizer: ActivationQuantizer | None = None
    d_weight: Tensor | None = None
    bias: Tensor | None = None
    d_bias: Tensor | None = None
    adapter: LowRank | None = None
    d_adapter: tuple[Tensor, Tensor] | None = None

    def round_input(self, x: Tensor) -> Tensor:
        """Return an input as the forward pass multiplied it."""
        return self.quantizer(x) if self.quantizer else x


@dataclass(frozen=True)
class TreeAttention:
    """Attention over a prefix tree, whose T tokens are in depth-first order.

    Query i sees key j if j ≤ i < ends[j], and if j's position is at least i's `window_start`.

    Attributes:
        batch: each token's position, and its row of `paths`.
        paths: [S, longest], the token at each position of a branch's sequence.
        ends: [T], the first token after each token's subtree.
        kv_dtype: the type of the KV cache, one of `KV_FORMATS`.
        kv_scales: what its stored keys, and its stored values, are multiplied by.
        scale: what the scores are multiplied by.
        window_start: [T], the first position that each token sees; None if all see position 0.
    """

    batch: PagedBatch
    paths: Tensor
    ends: Tensor
    kv_dtype: torch.dtype
    kv_scales: tuple[float, float]
    scale: float
    window_start: Tensor | None


class MatmulGradients(Protocol):
    """The gradients of matmuls. Each overwrites every gradient that it is given room for."""

    def linear(self, dy: Tensor, x: Tensor, projection: Projection) -> Tensor:
        """Return the gradient of x. The projection has no bias, and its adapter is left out."""

    def experts(
        self, dy: Tensor, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of x and `weights`. The block's stacks are `Projection`s."""


class GradientKernels(MatmulGradients, Protocol):
    """What a backend may offer as its attribute `backward`. None of it waits for the device."""

    def rms_norm(
        self, dy: Tensor, x: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of x and the weight."""

    def layer_norm(
        self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the gradients of x, the weight and any bias."""

    def route(self, dy: Tensor, logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
        """Return the gradient of the logits, given that of the weights of the experts `ids`."""

    def supports_attention(self, kv_dtype: torch.dtype, head_dim: int) -> bool:
        """Say whether `attention` takes this type of cache, and keys of this size."""

    def attention(
        self,
        tree: TreeAttention,
        dy: Tensor,
        output: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the gradients of queries, keys, values and sinks. Values may be the narrower."""


def gradient_kernels(backend: object) -> GradientKernels | None:
    """Return a backend's kernels for gradients, or None if it leaves those to torch."""
    return getattr(backend, "backward", None)
