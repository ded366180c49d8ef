"""Causal attention over a paged KV cache. A page is [PAGE, key or value, kv_heads, D]."""

import torch
from torch import Tensor

from lowroll.kernels.interface import PAGE, PagedBatch


def page_shape(kv_heads: int, head_dim: int) -> tuple[int, ...]:
    return (PAGE, 2, kv_heads, head_dim)


def write_kv(pages: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    pages[slots // PAGE, slots % PAGE] = torch.stack([keys, values], dim=1).bfloat16()


def attention(
    queries: Tensor, pages: Tensor, batch: PagedBatch, scale: float, window: int | None
) -> Tensor:
    out = torch.empty_like(queries)
    group = queries.shape[1] // pages.shape[3]
    for token, position in enumerate(batch.positions.tolist()):
        seen = torch.arange(max(0, position + 1 - window) if window else 0, position + 1)
        cached = pages[batch.tables[batch.sequences[token], seen // PAGE], seen % PAGE]
        keys, values = cached.double().repeat_interleave(group, dim=2).unbind(1)
        scores = torch.einsum("hd,shd->hs", queries[token].double(), keys) * scale
        out[token] = torch.einsum("hs,shd->hd", scores.softmax(-1), values)
    return out
