"""Attention over the paged cache: with grouped KV heads, or over DeepSeek's latent."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.kernels import LayerCache
from lowroll.model.layers import ForwardBatch, Layer
from lowroll.model.positions import Angles, PositionTable
from lowroll.model.source import WeightSource
from lowroll.planning import Family


class Attention(Layer):
    """`kv_shape` is what it caches of a token: KV heads, and their size."""

    kv_shape: tuple[int, int]

    def __init__(self, weights: WeightSource, name: str, hf_model: Any, family: Family) -> None:
        super().__init__(weights, name)
        self.scale, self.cache_scales = hf_model.scaling, weights.cache_scales(name)
        self.window, self.chunk = family.window(hf_model), family.chunk(hf_model)
        self.interleaved = family.interleaved_rotary(hf_model.config)

    def rotate(self, x: Tensor, angles: Angles) -> Tensor:
        if self.interleaved:  # queries and keys are reordered alike, which no score can see
            x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
        return self.kernels.rotary(x, *angles)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, step: ForwardBatch) -> Tensor:
        cache, batch, firsts = self._cache(step.pages[self.name], keys, values), step.batch, None
        if self.window:
            firsts = (batch.positions - (self.window - 1)).clamp(min=0)
        elif self.chunk:
            firsts = batch.positions // self.chunk * self.chunk
        inputs, sinks = (queries, keys, values), self.vector("sinks")
        return step.attend(self.kernels, cache, inputs, self.scale, firsts, sinks)

    def _cache(self, pages: Tensor, keys: Tensor, values: Tensor) -> LayerCache:
        if not self.cache_scales:
            return LayerCache(pages)
        for_keys, for_values = self.cache_scales
        if for_keys.observes(keys) & for_values.observes(values):
            return LayerCache(pages)
        return LayerCache(pages, (for_keys.value or 1.0, for_values.value or 1.0))


class GroupedAttention(Attention):
    """Llama's, with each addition that the stock module shows."""

    def __init__(self, weights: WeightSource, name: str, hf_model: Any, family: Family) -> None:
        super().__init__(weights, name, hf_model, family)
        self.kv_shape = (hf_model.k_proj.out_features // hf_model.head_dim, hf_model.head_dim)
        if hf_model.o_proj.in_features % hf_model.k_proj.out_features:
            raise LowrollError(f"The KV heads of {name} do not divide its attention heads.")
        self.q_norm, self.k_norm, self.qk_norm = (
            getattr(hf_model, norm, None) for norm in ("q_norm", "k_norm", "qk_norm")
        )
        self.clip = getattr(hf_model.config, "clip_qkv", None)
        self.rotates = bool(getattr(hf_model, "use_rope", True))
        self.gate_in_query = hf_model.q_proj.out_features == 2 * hf_model.o_proj.in_features
        self.gate_apart = hasattr(hf_model, "g_proj")
        self.sharpness = None
        if getattr(hf_model, "attn_temperature_tuning", False) and not self.rotates:
            self.sharpness = PositionTable(
                partial(_sharpness, hf_model.floor_scale, hf_model.attn_scale)
            )
        additions = (
            *(self.qk_norm, self.clip, self.gate_in_query, self.gate_apart, self.cache_scales),
            *(self.window, self.chunk, self.interleaved, not self.rotates),
            any(not name.endswith("_proj.weight") for name, _ in hf_model.named_parameters()),
        )
        self.is_plain = not any(additions)

    def forward(
        self,
        hidden_states: Tensor,
        step: ForwardBatch,
        position_embeddings: Angles | None = None,
        **unused: object,
    ) -> tuple[Tensor, None]:
        x, gate, size = hidden_states[0], None, self.kv_shape[1]
        q, k, v = (
            self.project(x, part).view(len(x), -1, size) for part in ("q_proj", "k_proj", "v_proj")
        )
        if self.gate_in_query:
            q, gate = q[:, 0::2], q[:, 1::2]
        elif self.gate_apart:
            gate = self.project(x, "g_proj").view(*q.shape[:2], -1)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.clip:
            q, k, v = (each.clamp(-self.clip, self.clip) for each in (q, k, v))
        if self.rotates and position_embeddings:
            q, k = self.rotate(q, position_embeddings), self.rotate(k, position_embeddings)
        if self.qk_norm:
            q, k = self.qk_norm(q), self.qk_norm(k)
        if self.sharpness:
            q = q * self.sharpness(step.batch.positions)[:, None, None]
        mixed = self.attend(q, k, v, step)
        if gate is not None:
            mixed = mixed * self.kernels.pointwise(gate, "sigmoid")
        return self.project(mixed.view(len(x), -1), "o_proj")[None], None


def _sharpness(period: int, slope: float, positions: np.ndarray) -> np.ndarray:
    """Llama 4's layers without rotary attend more sharply the further a sequence has come."""
    return np.log1p((positions + 1) // period) * slope + 1


class LatentAttention(Attention):
    """Multi-head latent attention. Only the latent and the rotated key are cached.

    Keys and values are linear in the latent, so their projection moves to the queries and to the
    result. That is done in prefill too, or its bits would differ from decode's.
    """

    def __init__(self, weights: WeightSource, name: str, hf_model: Any, family: Family) -> None:
        super().__init__(weights, name, hf_model, family)
        self.heads, self.rank = hf_model.num_heads, hf_model.kv_lora_rank
        self.plain, self.rotated = hf_model.qk_nope_head_dim, hf_model.qk_rope_head_dim
        self.kv_shape = (1, self.rank + self.rotated)
        self.q_norm, self.kv_norm = (
            getattr(hf_model, "q_a_layernorm", None),
            hf_model.kv_a_layernorm,
        )
        self.expansion = f"{name}.kv_b_proj.weight"
        weights.rearrange(self.expansion, self._by_head)

    def _by_head(self, expansion: Tensor) -> list[Tensor]:
        heads = expansion.unflatten(0, (self.heads, -1))
        return [heads[:, : self.plain].mT, heads[:, self.plain :]]

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Angles,
        step: ForwardBatch,
        **unused: object,
    ) -> tuple[Tensor, None]:
        x, linear = hidden_states[0], self.kernels.linear
        if self.q_norm:
            q = self.project(self.q_norm(self.project(x, "q_a_proj")), "q_b_proj")
        else:
            q = self.project(x, "q_proj")
        q, q_rotated = q.view(len(x), self.heads, -1).split([self.plain, self.rotated], dim=-1)
        latent, k_rotated = self.project(x, "kv_a_proj_with_mqa").split(
            [self.rank, self.rotated], -1
        )
        latent = self.weights.round_input(self.expansion, self.kv_norm(latent))

        to_latent, from_latent = self.weights.matrices[self.expansion]
        q = linear(q.flatten(1), to_latent).view(len(x), self.heads, -1)
        q = torch.cat([q, self.rotate(q_rotated, position_embeddings)], dim=-1)
        k = torch.cat(
            [latent[:, None], self.rotate(k_rotated[:, None], position_embeddings)], dim=-1
        )
        mixed = self.attend(q, k, k, step)[..., : self.rank]
        return self.project(linear(mixed.flatten(1), from_latent), "o_proj")[None], None
