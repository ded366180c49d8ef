"""MLPs, and whole MoE blocks."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lowroll.kernels import ActivationFunction, ExpertWeights, Weight
from lowroll.model.layers import Layer
from lowroll.model.source import WeightSource
from lowroll.planning import Family, MoeBlock
from lowroll.routing import Routing


class Mlp(Layer):
    """A dense MLP is one expert that every token chooses."""

    def __init__(self, weights: WeightSource, name: str, function: ActivationFunction) -> None:
        super().__init__(weights, name)
        self.function = function

    def experts(self) -> ExpertWeights:
        parts = "gate_proj", "up_proj", "down_proj"
        gate, up, down = (
            self.weights.matrices.get(f"{self.name}.{p}.weight", [None])[0] for p in parts
        )
        biases = tuple(self.vector(f"{part}.bias") for part in parts)
        return ExpertWeights(gate, up, down, self.function, biases)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states[0]
        ids, shares = x.new_zeros(len(x), 1, dtype=torch.int64), x.new_ones(len(x), 1)
        return self.kernels.experts(x, ids, shares, self.experts())[None]


class Moe(Layer):
    """A router, its experts and any shared one. `chosen` holds the latest call's ids."""

    def __init__(
        self, weights: WeightSource, block: MoeBlock, hf_model: Any, family: Family
    ) -> None:
        super().__init__(weights, block.name)
        self.block, self.weights_inputs = block, family.weights_inputs
        self.router = block.router.name.removeprefix(f"{block.name}.").removesuffix(".weight")
        self.shared = next((child for child in hf_model.children() if isinstance(child, Mlp)), None)
        self.gates_shared = hasattr(hf_model, "shared_expert_gate")
        self.chosen: list[Tensor] = []
        has_bias = getattr(hf_model.get_submodule(self.router), "bias", None) is not None
        self.fused = None if has_bias or self.weights_inputs else weights.kernels.fused

    def experts(self) -> ExpertWeights:
        (first, last), weights = self.block.stacks, self.weights
        (*gate, up), (down,) = weights.matrices[first.name], weights.matrices[last.name]
        biases: tuple[Tensor | None, ...] = (None, None, None)
        if self.block.needs.biased:
            assert first.interleaved
            both = weights.vectors[f"{first.name}_bias"]
            biases = both[:, 0::2], both[:, 1::2], weights.vectors[f"{last.name}_bias"]
        return ExpertWeights(gate[0] if gate else None, up, down, self.block.needs.function, biases)

    def choosing(self) -> tuple[Routing, Weight, Tensor | None]:
        """The method, the router's matrix and the bias."""
        block, weights = self.block, self.weights
        (router,) = weights.matrices[block.router.name]
        return block.needs.routing, router, weights.vectors[block.bias] if block.bias else None

    def _in_parts(self, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        chosen, routing = self.weights.kernels, self.block.needs.routing
        ids, shares = chosen.router.route(self.project(x, self.router), routing, bias)
        if not self.weights_inputs:
            return chosen.moe.experts(x, ids, shares, self.experts())[None], ids
        pairs, ones = (x[:, None] * shares[..., None]).flatten(0, 1), x.new_ones(ids.numel(), 1)
        each = chosen.moe.experts(pairs, ids.reshape(-1, 1), ones, self.experts())
        return reduce(torch.add, each.unflatten(0, ids.shape).unbind(1))[None], ids

    def forward(self, hidden_states: Tensor) -> Tensor | tuple[Tensor, None]:
        routing, router, bias = self.choosing()
        if self.fused:
            y, ids = self.fused.routed_experts(hidden_states, router, routing, bias, self.experts())
        else:
            y, ids = self._in_parts(hidden_states[0], bias)
        self.chosen[:] = [ids]
        if self.shared:
            shared = self.shared(hidden_states)
            if self.gates_shared:
                gate = self.project(hidden_states[0], "shared_expert_gate")
                shared = shared * self.kernels.pointwise(gate, "sigmoid")
            y = y + shared
        return (y, None) if self.block.returns_pair else y
