"""Causal attention over a paged KV cache. A page is [PAGE, key or value, kv_heads, D]."""

import torch
from torch import Tensor

from lowroll.formats import E4M3
from lowroll.kernels.interface import PAGE_SIZE, LayerCache, PagedBatch


def page_shape(kv_heads: int, head_dim: int) -> tuple[int, ...]:
    return (PAGE_SIZE, 2, kv_heads, head_dim)


def _scales(cache: LayerCache) -> Tensor:
    return torch.tensor(cache.scales, dtype=torch.float32)[:, None, None]


def write_kv(cache: LayerCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    both = torch.stack([keys, values], dim=1) / _scales(cache)
    cache.pages[slots // PAGE_SIZE, slots % PAGE_SIZE] = (
        E4M3.encode(both) if cache.is_fp8 else both.to(cache.pages.dtype)
    )


def attention(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    firsts: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out, pages = torch.empty_like(queries), cache.pages
    group = queries.shape[1] // pages.shape[3]
    for token, position in enumerate(batch.positions.tolist()):
        seen = torch.arange(0 if firsts is None else int(firsts[token]), position + 1)
        cached = pages[batch.tables[batch.sequences[token], seen // PAGE_SIZE], seen % PAGE_SIZE]
        cached = (E4M3.decode(cached) if cache.is_fp8 else cached).double() * _scales(cache)
        keys, values = cached.repeat_interleave(group, dim=2).unbind(1)
        scores = torch.einsum("hd,shd->hs", queries[token].double(), keys) * scale
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], dim=1)
        out[token] = torch.einsum("hs,shd->hd", scores.softmax(-1)[:, : len(seen)], values)
    return out
