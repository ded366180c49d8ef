"""Attention over the paged KV cache: with grouped KV heads, or over DeepSeek's latent."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.kernels import LayerCache
from lowroll.model.layers import ForwardBatch, Layer, LayerContext, child_name
from lowroll.model.positions import CosSin, PositionTable

# The names that families have for the norms of queries, of keys and of values.
_NORMS = (
    ("q_norm", "q_layernorm", "query_layernorm", "qk_norm"),
    ("k_norm", "k_layernorm", "key_layernorm", "qk_norm"),
    ("v_norm",),
)


class Attention(Layer):
    """The base of attention layers: rotary embedding, windows and the KV cache.

    Attributes:
        kv_shape: what is cached of a token, as the arguments of `Backend.page_shape`.
        cache_name: the name of its part of the cache: its own, or that of the layer that it shares.
        window: how far back a token looks; None for all the way.
        chunk: the size of the aligned runs of positions that a token looks within, if it does.
    """

    kv_shape: tuple[int, ...]

    def __init__(
        self, context: LayerContext, name: str, hf_module: Any, kv_owner: str | None = None
    ) -> None:
        super().__init__(context, name, hf_module)
        self.scale = hf_module.scaling
        self.cache_name = kv_owner or name
        self.kv_scales = self.weights.cache_scales(name, self.cache_name)
        self.window = context.family.window(hf_module)
        self.chunk = context.family.chunk(hf_module)
        self.interleaved = context.family.interleaved_rotary(hf_module.config)

    def rotate(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        """Apply the rotary embedding to [T, heads, D]."""
        if self.interleaved:  # queries and keys are reordered alike, so no score changes
            x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
        return self.backend.rotary(x, *cos_sin)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        """Cache the keys and values, and attend within this layer's window or chunk."""
        window_start = None
        if self.window:
            window_start = (batch.paged.positions - (self.window - 1)).clamp(min=0)
        elif self.chunk:
            window_start = batch.paged.positions // self.chunk * self.chunk
        cache = self._cache(batch.pages[self.cache_name], k, v)
        return batch.attend(cache, self.scale, window_start, q, k, v, self.vector("sinks"))

    def _cache(self, pages: Tensor, k: Tensor, v: Tensor) -> LayerCache:
        """Pair the pages with their FP8 scales, unless calibration is still finding those."""
        if self.kv_scales:
            k_scale, v_scale = self.kv_scales
            if not k_scale.observes(k) & v_scale.observes(v):  # `&`, so that both observe
                return LayerCache(pages, (k_scale.value or 1.0, v_scale.value or 1.0))
        return LayerCache(pages)


class GroupedAttention(Attention):
    """Llama's grouped-query attention, with each addition that the transformers module shows.

    Attributes:
        projections: the linear layers of its input. Without `v_proj` the keys serve as values, and
            without `k_proj` both are those of an earlier layer.
        shared_as: the key under which it leaves or finds shared keys and values, if it does.
        is_plain: whether it adds nothing but norms of queries and keys, and so can be fused.
    """

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        self.projections = [p for p in ("q_proj", "k_proj", "v_proj") if child_name(hf_module, p)]
        has_keys = "k_proj" in self.projections
        shares = getattr(hf_module, "store_full_length_kv", False) or not has_keys
        self.shared_as = hf_module.layer_type if shares else None
        kv_owner = context.kv_owners.setdefault(self.shared_as, name) if self.shared_as else None
        super().__init__(context, name, hf_module, kv_owner)

        self.o_proj = child_name(hf_module, "o_proj", "out_proj")
        q_size, head_dim = getattr(hf_module, self.o_proj).in_features, hf_module.head_dim
        kv_size = (
            hf_module.k_proj.out_features if has_keys else q_size // hf_module.num_key_value_groups
        )
        if q_size % kv_size:
            raise LowrollError(f"The KV heads of {name} do not divide its attention heads.")
        self.kv_shape = (kv_size // head_dim, head_dim)
        self.q_norm, self.k_norm, self.v_norm = (
            getattr(hf_module, child_name(hf_module, *spellings), None) for spellings in _NORMS
        )
        self.norm_after_rotary = context.family.norm_after_rotary
        self.clip = getattr(hf_module.config, "clip_qkv", None)
        self.use_rope = bool(getattr(hf_module, "use_rope", True))
        self.gate_in_q_proj = hf_module.q_proj.out_features == 2 * q_size
        self.has_g_proj = hasattr(hf_module, "g_proj")
        self.query_scales = None
        if getattr(hf_module, "attn_temperature_tuning", False) and not self.use_rope:
            tuning = partial(_temperature_tuning, hf_module.floor_scale, hf_module.attn_scale)
            self.query_scales = PositionTable(tuning)

        matrices = {f"{part}_proj.weight" for part in "qkvo"}
        only_matrices = {key for key, _ in hf_module.named_parameters()} == matrices
        extra_ops = self.v_norm or self.norm_after_rotary or self.clip or self.gate_in_q_proj
        special_cache = self.kv_scales or self.window or self.chunk or self.shared_as
        usual_rope = self.use_rope and not self.interleaved
        self.is_plain = only_matrices and usual_rope and not (extra_ops or special_cache)

    def _prepare(self, x: Tensor, norm: Layer | None, cos_sin: CosSin | None) -> Tensor:
        """Normalize, clip and rotate queries, keys or values [T, heads, D]."""
        if norm and not self.norm_after_rotary:
            x = norm(x)
        if self.clip:
            x = x.clamp(-self.clip, self.clip)
        if self.use_rope and cos_sin:
            x = self.rotate(x, cos_sin)
        return norm(x) if norm and self.norm_after_rotary else x

    def forward(
        self,
        hidden_states: Tensor,
        batch: ForwardBatch,
        position_embeddings: CosSin | None = None,
        shared_kv_states: Any = None,
        **_: object,
    ) -> tuple[Tensor, None]:
        x = hidden_states[0]
        shape = (len(x), -1, self.kv_shape[1])
        q, *kv = (y.view(shape) for y in self.linears(x, *self.projections))
        gate = None
        if self.gate_in_q_proj:
            q, gate = q[:, 0::2], q[:, 1::2]
        elif self.has_g_proj:
            gate = self.linear(x, "g_proj").view(*q.shape[:2], -1)
        q = self._prepare(q, self.q_norm, position_embeddings)
        if self.query_scales:
            q = q * self.query_scales(batch.paged.positions)[:, None, None]
        if kv:
            k = self._prepare(kv[0], self.k_norm, position_embeddings)
            v = self._prepare(kv[-1], self.v_norm, None)
            if self.shared_as:
                shared_kv_states[self.shared_as] = k, v
        else:
            k, v = shared_kv_states[self.shared_as]
        output = self.attend(q, k, v, batch)
        if gate is not None:
            output = output * self.backend.pointwise(gate, "sigmoid")
        return self.linear(output.view(len(x), -1), self.o_proj)[None], None


def _temperature_tuning(floor_scale: int, attn_scale: float, positions: np.ndarray) -> np.ndarray:
    """Return the factor on queries in Llama 4's layers without rotary. It grows with position."""
    return np.log1p((positions + 1) // floor_scale) * attn_scale + 1


class LatentAttention(Attention):
    """Multi-head latent attention (MLA). Only the latent and the rotary key are cached.

    Keys and values are linear in the latent, so `kv_b_proj` is absorbed into the queries and the
    output. That is done in prefill too, or its bits would differ from decode's.
    """

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.num_heads = hf_module.num_heads
        self.rank = hf_module.kv_lora_rank
        self.nope_dim, self.rope_dim = hf_module.qk_nope_head_dim, hf_module.qk_rope_head_dim
        self.kv_shape = (1, self.rank + self.rope_dim, self.rank)
        self.q_norm = getattr(hf_module, "q_a_layernorm", None)
        self.kv_norm = hf_module.kv_a_layernorm
        self.kv_b_name = f"{name}.kv_b_proj.weight"
        self.weights.rearrange(self.kv_b_name, self._split_kv_b)

    def _cache(self, pages: Tensor, k: Tensor, v: Tensor) -> LayerCache:
        """Give the values the keys' scale, since they are a part of the keys."""
        key_scale, _ = super()._cache(pages, k, k).scales
        return LayerCache(pages, (key_scale, key_scale), self.rank)

    def _split_kv_b(self, weight: Tensor) -> list[Tensor]:
        """Split `kv_b_proj` into W_UK [heads, rank, nope_dim] and W_UV [heads, v_dim, rank]."""
        heads = weight.unflatten(0, (self.num_heads, -1))
        return [heads[:, : self.nope_dim].mT, heads[:, self.nope_dim :]]

    def forward(
        self, hidden_states: Tensor, position_embeddings: CosSin, batch: ForwardBatch, **_: object
    ) -> tuple[Tensor, None]:
        x = hidden_states[0]
        shape = (len(x), self.num_heads, -1)
        q, kv = self.linears(x, "q_a_proj" if self.q_norm else "q_proj", "kv_a_proj_with_mqa")
        if self.q_norm:
            q = self.linear(self.q_norm(q), "q_b_proj")
        q_nope, q_pe = q.view(shape).split([self.nope_dim, self.rope_dim], dim=-1)
        latent, k_pe = kv.split([self.rank, self.rope_dim], dim=-1)
        latent = self.weights.round_input(self.kv_b_name, self.kv_norm(latent))

        w_uk, w_uv = self.weights.matrices[self.kv_b_name]
        q_latent = self.backend.linear(q_nope.flatten(1), w_uk).view(shape)
        q = torch.cat([q_latent, self.rotate(q_pe, position_embeddings)], dim=-1)
        k = torch.cat([latent[:, None], self.rotate(k_pe[:, None], position_embeddings)], dim=-1)
        output = self.attend(q, k, k[..., : self.rank], batch)
        return self.linear(self.backend.linear(output.flatten(1), w_uv), "o_proj")[None], None
