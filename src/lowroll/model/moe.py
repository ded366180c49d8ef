"""Dense MLPs and MoE blocks. Both run on the backend's kernel for experts."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.kernels import ExpertWeights, Weight
from lowroll.model.layers import Layer, LayerContext
from lowroll.routing import Routing

# The names that families have for an MLP's gate, up and down projections.
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def mlp_projections(hf_module: nn.Module) -> tuple[str, ...]:
    """Return the names of an MLP's projections; none if the module is no MLP."""
    fits = (n for n in _PROJECTIONS if isinstance(getattr(hf_module, n[1], None), nn.Linear))
    return next(fits, ())


class Mlp(Layer):
    """A dense MLP, which runs as one expert that every token chooses."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.activation = context.family.function(hf_module)
        self.projections = mlp_projections(hf_module)

    def expert_weights(self) -> ExpertWeights:
        """Look up the projections and their biases. An ungated MLP has no gate."""
        matrices, names = self.weights.matrices, self.projections
        gate, up, down = (matrices.get(f"{self.name}.{p}.weight", [None])[0] for p in names)
        biases = tuple(self.vector(f"{p}.bias") for p in names)
        return ExpertWeights(gate, up, down, self.activation, biases)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states[0]
        topk_ids = x.new_zeros(len(x), 1, dtype=torch.int64)
        topk_weights = x.new_ones(len(x), 1)
        return self.backend.experts(x, topk_ids, topk_weights, self.expert_weights())[None]


class MergedMlp(Layer):
    """A dense MLP whose gate and up are one matrix, with one set of scales, as in Granite 4."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        gate, up = self.linear(hidden_states[0], "input_linear").chunk(2, dim=-1)
        return self.linear(self.backend.pointwise(gate, "silu") * up, "output_linear")[None]


class _BlockLayer(Layer):
    """The base of layers that stand for an MoE block, or for a child of one."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.block = context.blocks.get(name) or context.blocks[name.rpartition(".")[0]]
        self.activation = self.block.requirements.function
        self.router_name = self.block.router.name.removeprefix(f"{name}.").removesuffix(".weight")

    def expert_weights(self) -> ExpertWeights:
        """Look up the stacks of the routed experts, and their biases."""
        matrices, vectors = self.weights.matrices, self.weights.vectors
        gate_up_entry, down_entry = self.block.stacks
        *gate, up = matrices[gate_up_entry.name]
        (down,) = matrices[down_entry.name]
        biases: tuple[Tensor | None, ...] = (None, None, None)
        if self.block.requirements.biased:
            assert gate_up_entry.interleaved
            fused_bias = vectors[f"{gate_up_entry.name}_bias"]
            biases = fused_bias[:, 0::2], fused_bias[:, 1::2], vectors[f"{down_entry.name}_bias"]
        return ExpertWeights(gate[0] if gate else None, up, down, self.activation, biases)

    def router_arguments(self) -> tuple[Routing, Weight, Tensor | None]:
        """Return the routing method, the router's matrix and the routing's correction bias."""
        (router,) = self.weights.matrices[self.block.router.name]
        bias = self.weights.vectors[self.block.bias].flatten() if self.block.bias else None
        return self.block.requirements.routing, router, bias

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Choose the experts of [T, K]. Return their ids and weights."""
        routing, _, bias = self.router_arguments()
        return self.weights.kernels.router.route(self.linear(x, self.router_name), routing, bias)


class Moe(_BlockLayer):
    """An MoE block: a router, its routed experts and any shared expert.

    Attributes:
        shared: the shared expert, if there is one.
        is_latent: whether the routed experts work in a narrower space than the router.
        fused: the kernels that route and run the experts in one call, if they fit this block.
    """

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.weight_on_input = context.family.weight_on_input
        self.shared = next((m for m in hf_module.children() if isinstance(m, Mlp)), None)
        self.has_shared_gate = hasattr(hf_module, "shared_expert_gate")
        self.is_latent = isinstance(getattr(hf_module, "fc1_latent_proj", None), nn.Linear)
        has_bias = getattr(hf_module.get_submodule(self.router_name), "bias", None) is not None
        is_plain = not (has_bias or self.weight_on_input or self.is_latent)
        fused = self.weights.kernels.fused if is_plain else None
        self.fused = fused if fused and fused.can_route(self.block.requirements.routing) else None

    def _routed_experts(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Route the tokens and run their experts. Return the result and the topk_ids."""
        experts = self.expert_weights()
        if self.fused:
            routing, router, bias = self.router_arguments()
            return self.fused.routed_experts(hidden_states, router, routing, bias, experts)
        x = hidden_states[0]
        kernels = self.weights.kernels
        topk_ids, topk_weights = self.route(x)
        if self.is_latent:
            latent = self.linear(x, "fc1_latent_proj")
            y = kernels.moe.experts(latent, topk_ids, topk_weights, experts)
            return self.linear(y, "fc2_latent_proj")[None], topk_ids
        if not self.weight_on_input:
            return kernels.moe.experts(x, topk_ids, topk_weights, experts)[None], topk_ids
        # Each pair of a token and an expert becomes a row of its own, weighted beforehand.
        rows = (x[:, None] * topk_weights[..., None]).flatten(0, 1)
        y = kernels.moe.experts(rows, topk_ids.reshape(-1, 1), x.new_ones(len(rows), 1), experts)
        return reduce(torch.add, y.unflatten(0, topk_ids.shape).unbind(1))[None], topk_ids

    def forward(self, hidden_states: Tensor) -> Tensor | tuple[Tensor, None]:
        y, topk_ids = self._routed_experts(hidden_states)
        self.context.topk_ids[self.name] = topk_ids
        if self.shared:
            shared = self.shared(hidden_states)
            if self.has_shared_gate:
                gate = self.linear(hidden_states[0], "shared_expert_gate")
                shared = shared * self.backend.pointwise(gate, "sigmoid")
            y = y + shared
        return (y, None) if self.block.returns_pair else y


class Router(_BlockLayer):
    """A router that a decoder layer calls itself, as in Gemma 4.

    It normalizes and scales its input, and has a factor for each expert's weight.
    """

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.epsilon = hf_module.norm.epsilon

    def forward(self, x: Tensor) -> tuple[None, Tensor, Tensor]:
        x = self.backend.rms_norm(x, self.vector("scale") * x.shape[1] ** -0.5, self.epsilon)
        topk_ids, topk_weights = self.route(x)
        self.context.topk_ids[self.block.name] = topk_ids
        return None, topk_weights * self.vector("per_expert_scale")[topk_ids], topk_ids


class Experts(_BlockLayer):
    """Routed experts that a decoder layer calls itself, with its router's choice."""

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self.weights.kernels.moe.experts(x, topk_ids, topk_weights, self.expert_weights())
