"""A whole layer as one call, where it is the usual one and the backend has such a call."""

from typing import Any

from torch import Tensor, nn

from lowroll.kernels import Cache, PlainLayer
from lowroll.model.attention import GroupedAttention
from lowroll.model.layers import Layer, Norm, Step
from lowroll.model.moe import Mlp, Moe
from lowroll.model.positions import Angles
from lowroll.model.weights import Weights

_PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm")


def _feed_forward(stock: nn.Module) -> Any:
    others = [child for name, child in stock.named_children() if name not in _PARTS]
    return others[0] if len(others) == 1 else None


def _projections(attention: GroupedAttention) -> list[str]:
    return [f"{attention.name}.{part}_proj.weight" for part in "qkvo"]


def can_fuse(stock: Any, weights: Weights) -> bool:
    """For a module whose children have been replaced."""
    if not isinstance(weights, Weights):  # what stands in for them changes matrices without a swap
        return False
    if weights.input_scales or not hasattr(weights.backend, "plain_layer"):
        return False
    if not all(hasattr(stock, name) for name in _PARTS):
        return False
    attention, last = stock.self_attn, _feed_forward(stock)
    if not (isinstance(attention, GroupedAttention) and attention.is_plain):
        return False
    roundings = (weights.roundings.get(name) for name in _projections(attention)[:3])
    norms = (norm for norm in stock.modules() if isinstance(norm, Norm))
    return (
        (isinstance(last, Mlp) or (isinstance(last, Moe) and bool(last.fused) and not last.shared))
        and len({rounding and rounding.scheme for rounding in roundings}) == 1
        and all(norm.width and not norm.adds_one for norm in norms)
    )


class FusedLayer(Layer):
    """Norm, attention, residual, norm, MLP or experts, residual."""

    def __init__(self, weights: Weights, name: str, stock: Any) -> None:
        super().__init__(weights, name)
        self.before, self.attention, self.between = (getattr(stock, part) for part in _PARTS)
        self.last = _feed_forward(stock)
        self.multiplier = getattr(stock, "residual_multiplier", 1.0)

    def _bound(self) -> tuple[Any, str, list[Tensor]]:
        """The call, the name of its pages, and the list that its experts' ids go to."""
        attention, last, kernels = self.attention, self.last, self.kernels
        norms = self.before, attention.q_norm, attention.k_norm, self.between
        layer = PlainLayer(
            [(norm.vector("weight"), norm.epsilon) if norm else (None, 0.0) for norm in norms],
            [self.weights.matrices[name][0] for name in _projections(attention)],
            attention.kv_shape[1],
            attention.scale,
            self.multiplier,
            last.experts(),
            *(last.choosing() if isinstance(last, Moe) else ()),
        )
        return kernels.plain_layer(layer), attention.name, getattr(last, "chosen", [])  # type: ignore[attr-defined]

    def forward(
        self, hidden_states: Tensor, step: Step, position_embeddings: Angles, **unused: object
    ) -> Tensor:
        if self.name not in (bound := self.weights.bound):
            bound[self.name] = self._bound()
        run, pages, chosen = bound[self.name]
        y, ids = run(hidden_states, position_embeddings, Cache(step.pages[pages]), step.batch)
        chosen[:] = [ids]
        return y
