"""The base of the layers that replace a transformers model's own, and the simplest of them.

A layer holds no weights. It looks them up by name at every call, so a sync only swaps a table.
Shapes count T tokens, which belong to any number of sequences and are packed in one row [1, T].
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.kernels import Backend, LayerCache, PagedBatch
from lowroll.model.source import WeightSource
from lowroll.planning import Family, MoeBlock


@dataclass(frozen=True)
class ForwardBatch:
    """The caches and the layout of one forward pass, which transformers hands down as `batch`.

    Every operation across tokens is a method here, so that exact mode can differentiate it.

    Attributes:
        backend: the kernels of those operations.
        paged: where the tokens stand in their sequences and in the KV cache.
        pages: each attention layer's part of the KV cache, by the layer's name.
        states: each recurrent layer's convolution and scan states, with a row for each sequence.
    """

    backend: Backend
    paged: PagedBatch
    pages: dict[str, Tensor]
    states: dict[str, list[Tensor]]

    def attend(
        self,
        cache: LayerCache,
        scale: float,
        window_start: Tensor | None,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        /,
    ) -> Tensor:
        """Cache keys and values, and attend. Each token looks back to its `window_start` [T].

        Queries, keys and values are [T, heads, D], and sinks are [heads].
        """
        self.write_kv(cache, keys, values)
        return self.backend.attention(queries, cache, self.paged, scale, window_start, sinks)

    def write_kv(self, cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        """Store each token's key and value in its slot."""
        self.backend.write_kv(cache, keys, values, self.paged.slots)

    def convolve(
        self, name: str, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool = True
    ) -> Tensor:
        """Run the causal convolution of the layer `name`, and advance its state."""
        return self.backend.convolve(x, taps, bias, self.states[name][0], self.paged, silu)

    def scan(self, name: str, *inputs: Tensor, delta: bool) -> Tensor:
        """Run the linear recurrence of the layer `name`, and advance its state.

        `Backend.scan` defines the inputs, and what the `delta` rule changes.
        """
        queries, keys, values, decays, rates = inputs
        states = self.states[name][1]
        return self.backend.scan(queries, keys, values, (decays, rates), delta, states, self.paged)


@dataclass(frozen=True)
class LayerContext:
    """What all layers of one model share.

    Attributes:
        weights: where they look up their weights and kernels.
        family: what the model's structure does not show.
        blocks: the MoE blocks in order, by name.
        kv_owners: for each type of attention layer, the one whose keys and values later ones share.
        topk_ids: the experts [T, top_k] that each block has chosen in the present pass. They are
            left here because transformers takes only hidden states back from a block.
    """

    weights: WeightSource
    family: Family
    blocks: dict[str, MoeBlock]
    kv_owners: dict[str, str] = field(default_factory=dict)
    topk_ids: dict[str, Tensor] = field(default_factory=dict)


class Layer(nn.Module):
    """A replacement for the transformers module called `name`.

    A subclass reads its sizes and options off `hf_module`, whose children are replaced already.
    """

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__()
        self.context = context
        self.name = name
        self.weights = context.weights
        self.backend = self.weights.kernels.base
        # Some models ask a layer's weight for the type or the device to use.
        self.weight = torch.empty(0, dtype=torch.float32, device=self.weights.kernels.device)

    def vector(self, name: str) -> Any:
        """Return the small tensor of that name within this module, or None if it has none."""
        return self.weights.vectors.get(f"{self.name}.{name}")

    def linear(self, x: Tensor, name: str = "") -> Tensor:
        """Apply the linear layer of that name within this module, with its bias, to [T, K]."""
        prefix = f"{name}." if name else ""
        (matrix,) = self.weights.matrices[f"{self.name}.{prefix}weight"]
        return _add_bias(self.backend.linear(x, matrix), self.vector(f"{prefix}bias"))

    def linears(self, x: Tensor, *names: str) -> list[Tensor]:
        """Apply several linear layers to one input, which a backend may do in one pass."""
        matrices = [self.weights.matrices[f"{self.name}.{name}.weight"][0] for name in names]
        outputs = zip(self.backend.linears(x, matrices), names, strict=True)
        return [_add_bias(y, self.vector(f"{name}.bias")) for y, name in outputs]


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y.add_(bias)


def child_name(hf_module: nn.Module, *spellings: str) -> str:
    """Return the first of these names that a module has a child of; empty if it has none."""
    return next((name for name in spellings if getattr(hf_module, name, None) is not None), "")


class Embedding(Layer):
    """The token embedding, with any constant factor."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.scale = getattr(hf_module, "scalar_embed_scale", 1)

    def forward(self, input_ids: Tensor) -> Tensor:
        (matrix,) = self.weights.matrices[f"{self.name}.weight"]
        rows = matrix.rows(input_ids[0])[None]
        return rows if self.scale == 1 else rows * self.scale


class Linear(Layer):
    """A linear layer that transformers' own code calls."""

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x[0])[None]


class Activation(Layer):
    """The family's activation function, where transformers' own code calls it."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.function = context.family.function(hf_module).name

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.pointwise(x, self.function)


class LayerNorm(Layer):
    """A layer norm, with a weight and a bias."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.epsilon = float(hf_module.eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.layer_norm(x, self.vector("weight"), self.vector("bias"), self.epsilon)


class RMSNorm(Layer):
    """An RMS norm that multiplies by its weight, by one more than that, or by nothing.

    Attributes:
        width: how many channels it normalizes together; None if it has no weight.
        zero_centered: whether it multiplies by one more than its weight.
    """

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.epsilon = float(getattr(hf_module, "eps", None) or hf_module.variance_epsilon)
        self.width = len(hf_module.weight) if hasattr(hf_module, "weight") else None
        self.zero_centered = False
        if self.width:
            # No attribute tells, so the module is run with a weight of zeros.
            ones = torch.ones(self.width, dtype=torch.float32)
            output = torch.func.functional_call(hf_module, {"weight": torch.zeros_like(ones)}, ones)
            self.zero_centered = bool(output[0])

    def forward(self, x: Tensor) -> Tensor:
        weight = self.vector("weight") if self.width else x.new_ones(x.shape[-1])
        rows = x if self.width in (None, x.shape[-1]) else x.reshape(-1, len(weight))
        y = self.backend.rms_norm(rows, weight + 1 if self.zero_centered else weight, self.epsilon)
        return y if rows is x else y.view(x.shape)
