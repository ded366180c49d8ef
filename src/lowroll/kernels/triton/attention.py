"""Causal attention over a paged KV cache. A page is [PAGE, key or value, kv_heads, D].

Each token walks its own context in blocks that begin at fixed positions, in prefill as in decode.
Against a BF16 or FP8 cache, queries and probabilities are rounded to BF16 for the tensor cores.
"""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.interface import PAGE_SIZE, LayerCache, PagedBatch
from lowroll.kernels.reference.attention import page_shape
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numbers import (
    E4M3,
    INFINITY,
    decode,
    dot,
    encode,
    lanes,
    program,
    to_bf16,
)
from lowroll.kernels.triton.runtime import ceil_div, power_of_two

__all__ = ["attention", "page_shape", "write_kv"]

_PAGE = tl.constexpr(PAGE_SIZE)
_HEADS = tl.constexpr(16)  # the fewest rows that a tensor core takes
_BLOCK_BYTES = 2**14
_RUN = 1024


@triton.jit
def _store(target: tl.tensor, values: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> None:
    values = tl.div_rn(values, tl.zeros_like(values) + scale)
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, encode(values, E4M3), inside)
    elif target.dtype.element_ty == tl.bfloat16:
        tl.store(target, to_bf16(values), inside)
    else:
        tl.store(target, values, inside)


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
    token, columns = program(0), lanes(program(1) * RUN, RUN)
    source, inside = token * width + columns, columns < width
    target = pages + tl.load(slots + token) * (2 * width) + columns
    _store(target, tl.load(keys + source, inside, 0.0), key_scale, inside)
    _store(target + width, tl.load(values + source, inside, 0.0), value_scale, inside)


def write_kv(cache: LayerCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    width, inputs = keys.shape[1] * keys.shape[2], (x.contiguous() for x in (keys, values, slots))
    grid = len(keys), ceil_div(width, _RUN)
    runtime.launch(_write_kv, grid, cache.pages, *inputs, *map(float, cache.scales), width, _RUN)


@triton.jit
def _load(source: tl.tensor, inside: tl.tensor) -> tl.tensor:
    stored = tl.load(source, inside, 0)
    if stored.dtype == tl.uint8:
        return decode(stored, E4M3).to(tl.bfloat16)
    else:
        return stored


@triton.jit
def _like_cache(values: tl.tensor, pages: tl.tensor) -> tl.tensor:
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
    firsts: tl.tensor,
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
    """A program is one token's heads, or 16 of them, that share a KV head."""
    token, kv_head = program(0), tl.program_id(1)
    members, channels = tl.program_id(2) * _HEADS + tl.arange(0, _HEADS), tl.arange(0, SIZE)
    heads = kv_head * group + members
    own = (token * (kv_heads * group) + heads[:, None]) * size + channels
    real = (members < group)[:, None] & (channels < size)
    q = _like_cache(tl.load(queries + own, real, 0.0), pages)
    table = tables + tl.load(sequences + token) * table_width
    first = 0 if firsts is None else tl.load(firsts + token).to(tl.int32)
    end = tl.load(positions + token).to(tl.int32) + 1

    if sinks is None:
        largest, total = tl.full((_HEADS,), -INFINITY, tl.float32), tl.zeros((_HEADS,), tl.float32)
    else:
        largest, total = (
            tl.load(sinks + heads, members < group, 0.0),
            tl.full((_HEADS,), 1, tl.float32),
        )
    mixed = tl.zeros((_HEADS, SIZE), tl.float32)
    for start in range(first // BLOCK * BLOCK, end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        seen = (first <= places) & (places < end)
        slots = tl.load(table + places // _PAGE, seen, 0) * _PAGE + places % _PAGE
        keys = pages + (slots[:, None] * (2 * kv_heads) + kv_head) * size + channels
        inside = seen[:, None] & (channels < size)
        scores = dot(q, tl.trans(_load(keys, inside)), tl.zeros((_HEADS, BLOCK), tl.float32))
        scores = tl.where(seen[None, :], scores * key_scale, -INFINITY)
        higher = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(largest - higher)
        values = _load(keys + kv_heads * size, inside)
        mixed = dot(_like_cache(weights, pages), values, mixed * kept[:, None])
        largest, total = higher, total * kept + tl.sum(weights, 1)
    tl.store(out + own, mixed * (value_scale / total)[:, None], real)


def attention(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    firsts: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out, (tokens, heads, size) = queries.new_empty(queries.shape), queries.shape
    kv_heads, padded = cache.pages.shape[3], power_of_two(size, least=16)
    block = power_of_two(_BLOCK_BYTES // padded // max(2, cache.pages.element_size()), 16, 64)
    given = queries, cache.pages, batch.tables, batch.sequences, batch.positions, firsts, sinks
    runtime.launch(
        _attention,
        (tokens, kv_heads, ceil_div(heads // kv_heads, _HEADS.value)),
        out,
        *(None if each is None else each.contiguous() for each in given),
        *(batch.tables.shape[1], float(scale * cache.scales[0]), float(cache.scales[1])),
        *(kv_heads, heads // kv_heads, size, padded, block),
        num_warps=4 if padded <= 256 else 8,
        num_stages=2 if padded <= 256 else 1,
    )
    return out
