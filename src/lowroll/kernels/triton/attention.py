"""Causal attention over a paged KV cache. A page is [PAGE_SIZE, key or value, kv_heads, D].

Each token walks its own context in blocks that begin at fixed positions, in prefill as in decode.
Against a BF16 or FP8 cache, queries and probabilities are rounded to BF16 for the tensor cores.
"""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.interface import PAGE_SIZE, LayerCache, PagedBatch
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import E4M3, INFINITY, decode, dot, encode, to_bf16
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64, power_of_two

_PAGE = tl.constexpr(PAGE_SIZE)
_HEADS = tl.constexpr(16)  # the fewest rows that a tensor core takes
_BLOCK_BYTES = 2**14
_RUN = 1024


@triton.jit
def _store(target: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    """Divide by the cache's scale, and store in its type."""
    values = tl.div_rn(values, tl.zeros_like(values) + scale)
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, encode(values, E4M3), mask)
    elif target.dtype.element_ty == tl.bfloat16:
        tl.store(target, to_bf16(values), mask)
    else:
        tl.store(target, values, mask)


@triton.jit
def _write_kv(
    pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    width: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token = pid64(0)
    columns = arange64(pid64(1) * RUN, RUN)
    source = token * width + columns
    mask = columns < width
    target = pages + tl.load(slots + token) * (2 * width) + columns
    _store(target, tl.load(keys + source, mask, 0.0), key_scale, mask)
    _store(target + width, tl.load(values + source, mask, 0.0), value_scale, mask)


def write_kv(cache: LayerCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    width = keys.shape[1] * keys.shape[2]
    inputs = (x.contiguous() for x in (keys, values, slots))
    grid = len(keys), ceil_div(width, _RUN)
    runtime.launch(_write_kv, grid, cache.pages, *inputs, *map(float, cache.scales), width, _RUN)


@triton.jit
def _load(source: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load keys or values. FP8 is decoded to BF16."""
    stored = tl.load(source, mask, 0)
    if stored.dtype == tl.uint8:
        return decode(stored, E4M3).to(tl.bfloat16)
    else:
        return stored


@triton.jit
def _like_cache(values: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """Round to BF16, unless the cache is fp32."""
    if pages.dtype.element_ty == tl.float32:
        return values
    else:
        return to_bf16(values)


@triton.jit(do_not_specialize=["table_width"])
def _attention(
    out: tl.tensor,
    queries: tl.tensor,
    pages: tl.tensor,
    tables: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    window_start: tl.tensor,
    sinks: tl.tensor,
    table_width: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run online-softmax attention for up to 16 of one token's heads that share a KV head."""
    token, kv_head = pid64(0), tl.program_id(1)
    members = tl.program_id(2) * _HEADS + tl.arange(0, _HEADS)
    channels = tl.arange(0, SIZE)
    heads = kv_head * group + members
    own = (token * (kv_heads * group) + heads[:, None]) * size + channels
    q_mask = (members < group)[:, None] & (channels < size)
    q = _like_cache(tl.load(queries + own, q_mask, 0.0), pages)
    table = tables + tl.load(sequences + token) * table_width
    first = 0 if window_start is None else tl.load(window_start + token).to(tl.int32)
    end = tl.load(positions + token).to(tl.int32) + 1

    if sinks is None:
        largest = tl.full((_HEADS,), -INFINITY, tl.float32)
        total = tl.zeros((_HEADS,), tl.float32)
    else:
        largest = tl.load(sinks + heads, members < group, 0.0)
        total = tl.full((_HEADS,), 1, tl.float32)
    acc = tl.zeros((_HEADS, SIZE), tl.float32)
    for start in range(first // BLOCK * BLOCK, end, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        visible = (first <= offsets) & (offsets < end)
        slots = tl.load(table + offsets // _PAGE, visible, 0) * _PAGE + offsets % _PAGE
        keys = pages + (slots[:, None] * (2 * kv_heads) + kv_head) * size + channels
        mask = visible[:, None] & (channels < size)
        scores = dot(q, tl.trans(_load(keys, mask)), tl.zeros((_HEADS, BLOCK), tl.float32))
        scores = tl.where(visible[None, :], scores * key_scale, -INFINITY)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        probs = tl.exp(scores - new_largest[:, None])
        rescale = tl.exp(largest - new_largest)
        values = _load(keys + kv_heads * size, mask)
        acc = dot(_like_cache(probs, pages), values, acc * rescale[:, None])
        largest = new_largest
        total = total * rescale + tl.sum(probs, 1)
    tl.store(out + own, acc * (value_scale / total)[:, None], q_mask)


def attention(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    window_start: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out = queries.new_empty(queries.shape)
    tokens, heads, size = queries.shape
    kv_heads = cache.pages.shape[3]
    padded = power_of_two(size, least=16)
    block = power_of_two(_BLOCK_BYTES // padded // max(2, cache.pages.element_size()), 16, 64)
    group = heads // kv_heads
    grid = tokens, kv_heads, ceil_div(group, _HEADS.value)
    context = batch.block_tables, batch.sequences, batch.positions, window_start, sinks
    tensors = (None if x is None else x.contiguous() for x in (queries, cache.pages, *context))
    scalars = batch.block_tables.shape[1], float(scale * cache.scales[0]), float(cache.scales[1])
    sizes = kv_heads, group, size, padded, block
    warps, stages = (4, 2) if padded <= 256 else (8, 1)
    arguments = *tensors, *scalars, *sizes
    runtime.launch(_attention, grid, out, *arguments, num_warps=warps, num_stages=stages)
    return out
