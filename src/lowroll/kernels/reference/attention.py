"""Causal attention over a paged KV cache. A page is [PAGE_SIZE, key or value, kv_heads, D].

A latent cache holds only keys.
"""

import torch
from torch import Tensor

from lowroll.formats import E4M3
from lowroll.kernels.interface import PAGE_SIZE, LayerCache, PagedBatch


def page_shape(kv_heads: int, head_dim: int, latent: int = 0) -> tuple[int, ...]:
    return (PAGE_SIZE, 1 if latent else 2, kv_heads, head_dim)


def _scales(cache: LayerCache) -> Tensor:
    return torch.tensor(cache.scales[: cache.pages.shape[2]], dtype=torch.float32)[:, None, None]


def write_kv(cache: LayerCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    both = torch.stack([keys] if cache.latent else [keys, values], dim=1) / _scales(cache)
    stored = E4M3.encode(both) if cache.is_fp8 else both.to(cache.pages.dtype)
    cache.pages[slots // PAGE_SIZE, slots % PAGE_SIZE] = stored


def attention(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    window_start: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out = queries.new_empty(*queries.shape[:2], cache.latent or queries.shape[2])
    pages = cache.pages
    group = queries.shape[1] // pages.shape[3]
    for token, position in enumerate(batch.positions.tolist()):
        start = 0 if window_start is None else int(window_start[token])
        context = torch.arange(start, position + 1)
        block_table = batch.block_tables[batch.sequences[token]]
        cached = pages[block_table[context // PAGE_SIZE], context % PAGE_SIZE]
        cached = (E4M3.decode(cached) if cache.is_fp8 else cached).double() * _scales(cache)
        cached = cached.repeat_interleave(group, dim=2)
        keys, values = cached[:, 0], cached[:, -1, :, : out.shape[2]]
        scores = torch.einsum("hd,shd->hs", queries[token].double(), keys) * scale
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], dim=1)
        out[token] = torch.einsum("hs,shd->hd", scores.softmax(-1)[:, : len(context)], values)
    return out
