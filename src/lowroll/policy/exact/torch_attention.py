"""Attention over a prefix tree in torch and in fp32, for its gradients.

It goes a chunk of queries at a time, so that it holds no scores for all pairs of positions.
"""

import torch
from torch import Tensor

from lowroll.formats import E4M3
from lowroll.kernels.gradients import TreeAttention
from lowroll.policy.exact.tree import PrefixTree

_CHUNK_SCORES = 2**25  # about the most that a chunk holds
_CHUNK_QUERIES = 256


def chunked_gradients(
    tree: PrefixTree,
    attention: TreeAttention,
    dy: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the gradients of queries, keys, values and sinks, in memory linear in the tokens.

    All that a chunk of queries sees is the path to its first token, and then the chunk itself.
    """
    count, heads, _ = queries.shape
    keys, values = as_cached(attention, keys, values)
    d_queries, d_keys, d_values = (x.new_zeros(x.shape) for x in (queries, keys, values))
    d_sinks = None if sinks is None else torch.zeros_like(sinks)
    step = min(max(_CHUNK_SCORES // (heads * tree.paths.shape[1]), 1), _CHUNK_QUERIES)
    for first in range(0, count, step):
        chunk = slice(first, min(first + step, count))
        own = torch.arange(chunk.start, chunk.stop, device=dy.device)
        seen = torch.cat([tree.ancestors(first), own])
        hidden = (own[:, None] < seen) | (own[:, None] >= tree.ends.index_select(0, seen))
        if attention.window_start is not None:
            starts = attention.window_start[chunk, None]
            hidden |= tree.batch.positions.index_select(0, seen) < starts
        inputs = queries[chunk], keys.index_select(0, seen), values.index_select(0, seen), sinks
        leaves = [x.detach().requires_grad_() for x in inputs if x is not None]
        with torch.enable_grad():
            output = _masked_attention(hidden, attention.scale, *leaves)
        grads = torch.autograd.grad(output, leaves, dy[chunk])
        d_queries[chunk] = grads[0]
        d_keys.index_add_(0, seen, grads[1])  # no token comes twice, so no order matters
        d_values.index_add_(0, seen, grads[2])
        if d_sinks is not None:
            d_sinks += grads[3]
    return d_queries, d_keys, d_values, d_sinks


def _masked_attention(
    hidden: Tensor, scale: float, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """Attend to all keys but those `hidden` [queries, keys]. No KV head is repeated in memory."""
    q = (q * scale).unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("thgd,shd->hgts", q, k).masked_fill(hidden, -torch.inf)
    if sinks is None:
        probs = scores.softmax(-1)
    else:
        column = sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        probs = torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]
    return torch.einsum("hgts,shd->thgd", probs, v).flatten(1, 2)


def as_cached(attention: TreeAttention, keys: Tensor, values: Tensor) -> list[Tensor]:
    """Round keys and values as the KV cache does."""
    rounded = []
    for x, scale in zip((keys, values), attention.kv_scales, strict=True):
        if attention.kv_dtype is not torch.uint8:
            stored = x.to(attention.kv_dtype).float()
        elif x.is_cpu:
            stored = E4M3.decode(E4M3.encode(x / scale)) * scale
        else:  # `decode` would copy its table to the device, and so wait for it
            stored = E4M3.encode(x / scale).view(torch.float8_e4m3fn).float() * scale
        rounded.append(stored)
    return rounded
