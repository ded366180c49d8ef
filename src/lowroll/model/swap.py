"""Putting lowroll's layers into a stock transformers model, and running it on a packed batch."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lowroll.errors import LowrollError, check_integer, listing
from lowroll.model import layers
from lowroll.model.weights import Weights
from lowroll.planning import Family, Role


class SwappedModel:
    """A stock model's forward pass, with every operation that has weights or state replaced.

    Attributes:
        kv_shape: layers, KV heads and head size.
        routing_shape: MoE layers and experts a token; (0, 0) for a dense model.
        experts: how many each MoE block has, by its name.
    """

    def __init__(self, stock: PreTrainedModel, family: Family, weights: Weights) -> None:
        """Takes over `stock`, a model on the meta device."""
        self._model, self._family, self._weights = stock, family, weights
        config = stock.config
        config.output_router_logits = config.output_hidden_states = False
        self._routers = {}
        for entry in weights.plan.entries:
            if entry.role is Role.ROUTER:
                router = entry.name.removesuffix(".weight")
                self._routers[router.rpartition(".")[0]] = (router, entry.shape[0])
        self._swap_children(stock, "")
        if left := [name for name, _ in (*stock.named_parameters(), *stock.named_buffers())]:
            raise LowrollError(
                f"Unsupported architecture: the engine has no operation for {listing(left)}."
            )

        attentions = [module for module in stock.modules() if isinstance(module, layers.Attention)]
        self._moes = [module for module in stock.modules() if isinstance(module, layers.Moe)]
        if not attentions:
            raise LowrollError("Unsupported architecture: the model has no attention layer.")
        self.kv_shape = (len(attentions), config.num_key_value_heads, attentions[0].head_dim)
        self.experts = {moe.name: self._routers[moe.name][1] for moe in self._moes}
        self.routing_shape = (len(self._moes), self._moes[0].routing.top_k if self._moes else 0)

    def _swap_children(self, parent: nn.Module, prefix: str) -> None:
        for key, child in parent.named_children():
            self._swap_children(child, f"{prefix}{key}.")
            setattr(parent, key, self._replacement(child, prefix + key))

    def _replacement(self, stock: Any, name: str) -> nn.Module:
        weights, config = self._weights, self._model.config
        if name in self._routers and self._family.routing:
            (router, experts), routing = self._routers[name], self._family.routing(config)
            check_integer("The number of experts", experts, least=1, most=2**15)
            check_integer("The number of experts a token", routing.top_k, least=1, most=experts)
            return layers.Moe(weights, name, router, routing)
        if hasattr(stock, "q_proj"):
            return layers.Attention(weights, name, stock, self._family.window(stock))
        if hasattr(stock, "gate_proj"):
            return layers.Mlp(weights, name)
        if hasattr(stock, "variance_epsilon"):
            return layers.Norm(weights, name, stock.variance_epsilon)
        if hasattr(stock, "inv_freq"):
            real = type(stock)(config)
            return layers.RotaryTable(real.inv_freq.float().cpu(), real.attention_scaling)
        if isinstance(stock, nn.Embedding):
            return layers.Embedding(weights, name)
        if stock is self._model.get_output_embeddings():
            return layers.Head(weights, name)
        return stock

    def __call__(self, ids: Tensor, step: layers.Step, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Run the tokens [T] of any number of sequences.

        Returns the logits [len(wanted), V] of the tokens at `wanted`, and every token's experts
        [T, MoE layers, top_k].
        """
        output = self._model(
            input_ids=ids[None],
            position_ids=step.batch.positions[None],
            # transformers takes a 4-D mask as final, and so builds none. Our attention needs none.
            attention_mask=torch.empty(1, 1, 0, 0),
            use_cache=False,
            return_dict=True,
            logits_to_keep=wanted,
            step=step,
        )
        chosen = [moe.chosen for moe in self._moes]
        return output.logits[0], torch.stack(chosen, 1) if chosen else torch.empty(len(ids), 0, 0)
