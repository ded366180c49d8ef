"""A whole layer as one call, where it is the usual one and the backend has such a call."""

from typing import Any

from torch import Tensor, nn

from lowroll.kernels import DecoderLayer, LayerCache
from lowroll.model.attention import GroupedAttention
from lowroll.model.layers import ForwardBatch, Layer, Norm
from lowroll.model.moe import Mlp, Moe
from lowroll.model.positions import Angles
from lowroll.model.weights import ModelWeights

_PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm")


def _feed_forward(hf_model: nn.Module) -> Any:
    others = [child for name, child in hf_model.named_children() if name not in _PARTS]
    return others[0] if len(others) == 1 else None


def _projections(attention: GroupedAttention) -> list[str]:
    return [f"{attention.name}.{part}_proj.weight" for part in "qkvo"]


def can_fuse(hf_model: Any, weights: ModelWeights) -> bool:
    """Say whether a module, whose children have been replaced, is a layer that one call runs."""
    if weights.input_scales or not weights.kernels.fused:
        return False
    if not all(hasattr(hf_model, name) for name in _PARTS):
        return False
    attention, last = hf_model.self_attn, _feed_forward(hf_model)
    if not (isinstance(attention, GroupedAttention) and attention.is_plain):
        return False
    input_quantizers = (weights.input_quantizers.get(name) for name in _projections(attention)[:3])
    norms = (norm for norm in hf_model.modules() if isinstance(norm, Norm))
    return (
        (isinstance(last, Mlp) or (isinstance(last, Moe) and bool(last.fused) and not last.shared))
        and len({rounding and rounding.scheme for rounding in input_quantizers}) == 1
        and all(norm.width and not norm.adds_one for norm in norms)
    )


class FusedLayer(Layer):
    """Norm, attention, residual, norm, MLP or experts, residual."""

    def __init__(self, weights: ModelWeights, name: str, hf_model: Any) -> None:
        super().__init__(weights, name)
        self.weights: ModelWeights
        self.before, self.attention, self.between = (getattr(hf_model, part) for part in _PARTS)
        self.last = _feed_forward(hf_model)
        self.multiplier = getattr(hf_model, "residual_multiplier", 1.0)

    def _bound(self) -> tuple[Any, str, list[Tensor]]:
        """The call, the name of its pages, and the list that its experts' ids go to."""
        attention, last, kernels = self.attention, self.last, self.weights.kernels.fused
        assert kernels
        norms = self.before, attention.q_norm, attention.k_norm, self.between
        layer = DecoderLayer(
            [(norm.vector("weight"), norm.epsilon) if norm else (None, 0.0) for norm in norms],
            [self.weights.matrices[name][0] for name in _projections(attention)],
            attention.kv_shape[1],
            attention.scale,
            self.multiplier,
            last.experts(),
            *(last.choosing() if isinstance(last, Moe) else ()),
        )
        return kernels.decoder_layer(layer), attention.name, getattr(last, "chosen", [])

    def forward(
        self,
        hidden_states: Tensor,
        step: ForwardBatch,
        position_embeddings: Angles,
        **unused: object,
    ) -> Tensor:
        if self.name not in (bound := self.weights.bound):
            bound[self.name] = self._bound()
        run, pages, chosen = bound[self.name]
        y, ids = run(hidden_states, position_embeddings, LayerCache(step.pages[pages]), step.batch)
        chosen[:] = [ids]
        return y
