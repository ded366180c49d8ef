"""Decoder layers as one kernel call, where they are Llama's and the backend has such a call."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.kernels import DecoderLayer
from lowroll.model.attention import GroupedAttention
from lowroll.model.layers import ForwardBatch, Layer, LayerContext, RMSNorm
from lowroll.model.moe import Mlp, Moe
from lowroll.model.positions import CosSin, PositionTable
from lowroll.model.weights import ModelWeights

_NAMED_CHILDREN = ("input_layernorm", "self_attn", "post_attention_layernorm")


def _mlp_of(hf_module: nn.Module) -> Any:
    """Return a layer's fourth child, whose name varies by family; None unless it has just four."""
    others = [child for name, child in hf_module.named_children() if name not in _NAMED_CHILDREN]
    return others[0] if len(others) == 1 else None


class _Probe(nn.Module):
    """A stand-in for a child of a layer. No two with different phases commute."""

    def __init__(self, phase: int, returns_pair: bool) -> None:
        super().__init__()
        self.phase = phase
        self.returns_pair = returns_pair

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Any:
        y = (hidden_states + self.phase).sin()
        return (y, None) if self.returns_pair else y


def _adds_as_llama(hf_module: Any) -> bool:
    """Run a layer's own code on stand-ins for its four children, and compare it with Llama's."""
    phases = {name: phase for phase, name in enumerate(_NAMED_CHILDREN)}
    layer = copy.copy(hf_module)
    layer._modules = {}
    for name, child in hf_module.named_children():
        returns_pair = name == "self_attn" or (isinstance(child, Moe) and child.block.returns_pair)
        layer.add_module(name, _Probe(phases.get(name, len(phases)), returns_pair))
    x = expected = torch.linspace(-100, 100, 64, dtype=torch.float64).view(1, 4, 16)
    multiplier = getattr(hf_module, "residual_multiplier", 1.0)
    for norm_phase in (0, 2):
        expected = expected + multiplier * ((expected + norm_phase).sin() + norm_phase + 1).sin()
    return torch.allclose(layer(x.clone(), position_embeddings=None), expected, rtol=1e-9)


def _can_fuse(hf_module: Any, weights: ModelWeights) -> bool:
    """Say whether a module, whose children have been replaced, is a layer that one call runs."""
    if weights.input_scales or not weights.kernels.fused:
        return False
    if not all(hasattr(hf_module, name) for name in _NAMED_CHILDREN):
        return False
    attention, mlp = hf_module.self_attn, _mlp_of(hf_module)
    if not (isinstance(attention, GroupedAttention) and attention.is_plain):
        return False
    input_norm, _, mlp_norm = (getattr(hf_module, name) for name in _NAMED_CHILDREN)
    norms = input_norm, mlp_norm, *filter(None, (attention.q_norm, attention.k_norm))
    has_plain_norms = all(isinstance(n, RMSNorm) and n.width and not n.zero_centered for n in norms)
    is_plain_moe = isinstance(mlp, Moe) and bool(mlp.fused) and not mlp.shared
    fits = (isinstance(mlp, Mlp) or is_plain_moe) and has_plain_norms
    return fits and _adds_as_llama(hf_module)


def fuse_layers(context: LayerContext, decoder: nn.Module, weights: ModelWeights) -> None:
    """Replace the decoder layers that the backend can run in one call.

    If all of them can, on the same angles and with like caches, a single call runs them all.
    """
    fusable = {name: each for name, each in decoder.named_modules() if _can_fuse(each, weights)}
    shapes = {each.self_attn.kv_shape for each in fusable.values()}
    tables = sum(isinstance(each, PositionTable) for each in decoder.modules())
    if [*fusable.values()] == [*getattr(decoder, "layers", [])] and len(shapes) == tables == 1:
        decoder.layers = nn.ModuleList(
            [FusedLayers(context, "layers", [*fusable.values()], weights)]
        )
        return
    for name, hf_module in fusable.items():
        decoder.set_submodule(name, FusedLayers(context, name, [hf_module], weights))


class FusedLayers(Layer):
    """Decoder layers in one call: norm, attention, residual, norm, MLP or experts, residual."""

    def __init__(
        self, context: LayerContext, name: str, hf_modules: list[Any], weights: ModelWeights
    ) -> None:
        super().__init__(context, name, None)
        self.hf_modules = nn.ModuleList(hf_modules)
        self._fused_calls = weights.fused_calls
        self._attention_names = [each.self_attn.name for each in hf_modules]
        self._mlp_names = [_mlp_of(each).name for each in hf_modules]

    def _describe(self, hf_module: Any) -> DecoderLayer:
        """Describe a layer with its present weights."""
        input_norm, attention, mlp_norm = (getattr(hf_module, key) for key in _NAMED_CHILDREN)
        norms = input_norm, attention.q_norm, attention.k_norm, mlp_norm
        mlp = _mlp_of(hf_module)
        return DecoderLayer(
            [(norm.vector("weight"), norm.epsilon) if norm else (None, 0.0) for norm in norms],
            [self.weights.matrices[f"{attention.name}.{p}_proj.weight"][0] for p in "qkvo"],
            attention.kv_shape[1],
            attention.scale,
            getattr(hf_module, "residual_multiplier", 1.0),
            mlp.expert_weights(),
            *(mlp.router_arguments() if isinstance(mlp, Moe) else ()),
        )

    def forward(
        self, hidden_states: Tensor, batch: ForwardBatch, position_embeddings: CosSin, **_: object
    ) -> Tensor:
        if (call := self._fused_calls.get(self.name)) is None:
            fused = self.weights.kernels.fused
            assert fused
            call = fused.decoder_layers([self._describe(each) for each in self.hf_modules])
            self._fused_calls[self.name] = call
        pages = [batch.pages[name] for name in self._attention_names]
        y, topk_ids = call(hidden_states, position_embeddings, pages, batch.paged)
        # A dense MLP's are never read.
        self.context.topk_ids.update(zip(self._mlp_names, topk_ids.unbind(), strict=True))
        return y
