"""Causal attention over a paged KV cache. A page is [PAGE_SIZE, key or value, kv_heads, D].

A row is one head of one token, and a tile has the rows of neighbouring tokens that share a KV head.
Keys are cut into splits at fixed positions. Each split has an online softmax of its own, and the
splits are merged in their order. A key or a split that a row cannot see changes no bit of it. So a
row's result is the same whether one program walks all its splits, as in prefill, or each split has
a program and a second kernel merges them, which lets a few long sequences fill the GPU.

Queries and probabilities are rounded for the tensor cores: to BF16 for a BF16 cache, and to FP16
for an FP8 cache, whose codes the hardware converts to that two at a time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels import cases
from lowroll.kernels.interface import PAGE_SIZE, LayerCache, PagedBatch
from lowroll.kernels.triton import runtime, tiles
from lowroll.kernels.triton.numerics import (
    E4M3,
    INFINITY,
    INTERPRETED,
    LOG2_E,
    LOWEST,
    decode,
    dot,
    narrow,
)
from lowroll.kernels.triton.runtime import ceil_div, pid64, power_of_two
from lowroll.kernels.triton.selftest import checked

SPLIT = 512
"""The positions in a split."""

_PAGE = tl.constexpr(PAGE_SIZE)
_SCRATCH_BYTES = 2**28
_PROGRAMS = 4096  # beyond so many, a program takes several splits


class _Heads(NamedTuple):
    """The shape of a layer's heads, all in constants.

    Attributes:
        kv_heads: how many heads the cache has.
        group: how many heads of queries share each.
        key_size: the channels of a query or a key.
        value_size: those of a value. If they are fewer, a value is the start of its key.
        padded: `value_size`, as a power of two.
        padded_rest: a key's further channels, likewise; 0 if it has none.
    """

    kv_heads: Any
    group: Any
    key_size: Any
    value_size: Any
    padded: Any
    padded_rest: Any


class _Rows(NamedTuple):
    """A tile's queries, and what they see.

    Attributes:
        queries: [rows, padded].
        rest: [rows, padded_rest], or None.
        firsts: [rows], the first position that each sees; None if there is no window.
        lasts: [rows], the last.
        common: the first and the last that all see.
        table: their sequence's block table.
        pages: the cache, from their KV head on.
        scale: what turns a product into a score, in powers of two.
    """

    queries: Any
    rest: Any
    firsts: Any
    lasts: Any
    common: Any
    table: Any
    pages: Any
    scale: Any


@triton.jit
def _load(starts: tl.tensor, size: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Load `size` channels from each start, padded with zeros."""
    channels = tl.arange(0, PADDED)[None, :]
    if size == PADDED:
        return tl.load(starts[:, None] + channels)
    else:
        return tl.load(starts[:, None] + channels, channels < size, 0.0)


@triton.jit
def _look_up(rows: _Rows, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Find the slots of some positions. Those from `end` on may be unwritten, so get the last's."""
    written = tl.minimum(positions, end - 1).to(tl.uint32)
    return tl.load(rows.table + written // _PAGE).to(tl.uint32) * _PAGE + written % _PAGE


@triton.jit
def _as_floats(stored: tl.tensor) -> tl.tensor:
    """Decode an FP8 cache's keys or values to FP16. Others stay as they are."""
    if stored.dtype == tl.uint8:
        return decode(stored, E4M3).to(tl.float16)
    elif stored.dtype == tl.float8e4nv:
        return stored.to(tl.float16)
    else:
        return stored


@triton.jit
def _attend(
    rows: _Rows,
    heads: _Heads,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Run an online softmax over the blocks from `start` to `end`, and return its state.

    That is each row's largest score, its sum of weights and its weighted sum of values. SPLIT is
    None if the blocks lie within one split.
    """
    ROWS: tl.constexpr = rows.queries.shape[0]
    IS_LATENT: tl.constexpr = heads.padded_rest > 0
    HALF: tl.constexpr = heads.kv_heads * heads.key_size
    STRIDE: tl.constexpr = HALF if IS_LATENT else 2 * HALF
    earlier = _empty(ROWS, heads.padded)
    largest, total, acc = earlier
    lanes = tl.arange(0, BLOCK)
    ahead = _look_up(rows, start + lanes, end)
    for block in range(start, end, BLOCK):
        slots = rows.pages + ahead.to(tl.int64) * STRIDE
        # Slots are looked up a block ahead, so that the loads of keys wait for nothing.
        ahead = _look_up(rows, block + BLOCK + lanes, end)
        keys = _as_floats(_load(slots, heads.value_size, heads.padded))
        scores = dot(rows.queries, tl.trans(keys), tl.zeros((ROWS, BLOCK), tl.float32))
        if IS_LATENT:
            REST: tl.constexpr = heads.key_size - heads.value_size
            rest = _as_floats(_load(slots + heads.value_size, REST, heads.padded_rest))
            scores = dot(rows.rest, tl.trans(rest), scores)
            values = keys
        else:
            values = _as_floats(_load(slots + HALF, heads.value_size, heads.padded))
        if (block < rows.common[0]) | (block + BLOCK - 1 > rows.common[1]):
            visible = lanes <= (rows.lasts - block)[:, None]
            if rows.firsts is not None:
                visible &= lanes >= (rows.firsts - block)[:, None]
            scores = tl.where(visible, scores, -INFINITY)
        if SPLIT is not None and block % SPLIT == 0:
            earlier = _merge(earlier, (largest, total, acc))
            # The next key that a row sees now rescales its sums by zero.
            largest = tl.full((ROWS,), LOWEST, tl.float32)
        new_largest = tl.maximum(largest, tl.max(scores, 1) * rows.scale)
        weights = tl.exp2(_fma(scores, rows.scale, -new_largest[:, None]))
        rescale = tl.exp2(largest - new_largest)
        acc = dot(narrow(weights, values.dtype), values, acc * rescale[:, None])
        total = tl.fma(total, rescale, tl.sum(weights, 1))
        largest = new_largest
    if SPLIT is None:
        return largest, total, acc
    else:
        return _merge(earlier, (largest, total, acc))


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, tl.broadcast_to(b, a.shape), tl.broadcast_to(c, a.shape))


@triton.jit
def _empty(ROWS: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the state of a softmax that has seen no key."""
    total = tl.zeros((ROWS,), tl.float32)
    return total + LOWEST, total, tl.zeros((ROWS, PADDED), tl.float32)


@triton.jit
def _merge(a: tl.tuple, b: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merge the states of two softmaxes. With an empty one, the other keeps its bits."""
    largest = tl.maximum(a[0], b[0])
    of_a, of_b = tl.exp2(a[0] - largest), tl.exp2(b[0] - largest)
    total = tl.fma(b[1], of_b, a[1] * of_a)
    return largest, total, _fma(b[2], of_b[:, None], a[2] * of_a[:, None])


@triton.jit
def _result(state: tl.tuple, sinks: tl.tensor, head: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Normalize the sums, counting each head's sink."""
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        state = _merge(state, (sink, tl.full(sink.shape, 1, tl.float32), tl.zeros_like(state[2])))
    return state[2] * tl.div_rn(tl.full(state[1].shape, scale, tl.float32), state[1])[:, None]


@triton.jit(do_not_specialize=["count", "table_width", "splits"])
def _attention(
    out: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    pages: tl.tensor,
    tables: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    window_start: tl.tensor,
    sinks: tl.tensor,
    count: tl.tensor,
    table_width: tl.tensor,
    splits: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    heads: _Heads,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Attend from a tile: MEMBERS of a KV head's group, for tokens of one sequence.

    A tile begins at every so many tokens, and at each sequence's first. With `sums` it takes only
    some splits, and leaves their states for `_merge_splits`: in `out` [T, splits, heads, D] and in
    `sums` [T, splits, heads, 2].
    """
    TOKENS: tl.constexpr = ROWS // MEMBERS
    PARTS: tl.constexpr = (heads.group + MEMBERS - 1) // MEMBERS
    PER_TILE: tl.constexpr = heads.kv_heads * PARTS
    kv_head, part = tl.program_id(0) % PER_TILE // PARTS, tl.program_id(0) % PARTS
    tile, aligned = tl.program_id(0) // PER_TILE, tl.cdiv(count, TOKENS)
    if tile < aligned:  # the last tokens of a prompt see the most, so they go first
        leader = (aligned - 1 - tile) * TOKENS
    else:
        leader = tl.load(starts + tile - aligned).to(tl.int32)
        is_own = (leader < tl.load(starts + tile - aligned + 1)) & (leader % TOKENS != 0)
        leader = tl.where(is_own, leader, count)
    if leader >= count:
        return

    sequence = tl.load(sequences + leader)
    stop = tl.minimum(tl.load(starts + sequence + 1), (leader // TOKENS + 1) * TOKENS)
    token = leader + tl.arange(0, ROWS) // MEMBERS
    member = part * MEMBERS + tl.arange(0, ROWS) % MEMBERS
    valid = (token < stop) & (member < heads.group)
    token = tl.minimum(token, stop - 1)
    head = kv_head * heads.group + tl.minimum(member, heads.group - 1)
    lasts = tl.load(positions + token).to(tl.int32)
    end = tl.load(positions + stop - 1).to(tl.int32) + 1
    firsts = None
    first, common_first = 0, 0
    if window_start is not None:
        firsts = tl.load(window_start + token).to(tl.int32)
        first = tl.load(window_start + leader).to(tl.int32)
        common_first = tl.load(window_start + stop - 1).to(tl.int32)
    common = common_first, tl.load(positions + leader).to(tl.int32)
    first_split = first // SPLIT + tl.program_id(1)
    if first_split * SPLIT >= end:
        return

    ALL_HEADS: tl.constexpr = heads.kv_heads * heads.group
    own = queries + (token * ALL_HEADS + head) * heads.key_size
    main = narrow(_load(own, heads.value_size, heads.padded), TYPE)
    channels = tl.arange(0, heads.padded)[None, :]
    mask = valid[:, None] & (channels < heads.value_size)
    if tl.float32 != TYPE and (sums is None or heads.padded > 128):
        # Triton holds an operand in shared memory, and not in registers, only if it was loaded in
        # its type. So the queries pass through the memory that their results will take.
        index = (token if sums is None else token * splits + first_split) * ALL_HEADS + head
        staged = (out + index * heads.value_size).to(tl.pointer_type(TYPE))
        tl.store(staged[:, None] + channels, main, mask)
        tl.debug_barrier()
        main = _load(staged, heads.value_size, heads.padded)
    rest = None
    if heads.padded_rest > 0:
        REST: tl.constexpr = heads.key_size - heads.value_size
        rest = narrow(_load(own + heads.value_size, REST, heads.padded_rest), TYPE)
    scale = tl.cast(key_scale * LOG2_E, tl.float32)
    table, base = tables + sequence * table_width, pages + kv_head * heads.key_size
    rows = _Rows(main, rest, firsts, lasts, common, table, base, scale)
    start = first // BLOCK * BLOCK
    if sums is None:
        result = _result(_attend(rows, heads, start, end, BLOCK, SPLIT), sinks, head, value_scale)
        index = token * ALL_HEADS + head
        tl.store(out + index[:, None] * heads.value_size + channels, result, mask)
    else:
        for split in range(first_split, tl.cdiv(end, SPLIT), tl.num_programs(1)):
            low, high = tl.maximum(split * SPLIT, start), tl.minimum(split * SPLIT + SPLIT, end)
            largest, total, acc = _attend(rows, heads, low, high, BLOCK, None)
            index = (token * splits + split) * ALL_HEADS + head
            tl.store(out + index[:, None] * heads.value_size + channels, acc, mask)
            tl.store(sums + 2 * index, largest, valid)
            tl.store(sums + 2 * index + 1, total, valid)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out: tl.tensor,
    partial: tl.tensor,
    sums: tl.tensor,
    positions: tl.tensor,
    window_start: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    value_scale: tl.tensor,
    heads: _Heads,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Merge the splits that some heads of one token see."""
    ALL_HEADS: tl.constexpr = heads.kv_heads * heads.group
    AT_ONCE: tl.constexpr = 16  # their loads are in flight together
    token = pid64(0)
    head = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), ALL_HEADS - 1)
    channels = tl.arange(0, heads.padded)[None, :]
    mask = channels < heads.value_size
    first = 0 if window_start is None else tl.load(window_start + token).to(tl.int32) // SPLIT
    last = tl.load(positions + token).to(tl.int32) // SPLIT
    state = _empty(ROWS, heads.padded)
    for start in range(first, last + 1, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            index = (token * splits + tl.minimum(start + offset, last)) * ALL_HEADS + head
            # A split past the last repeats that, as if its scores were too low to count.
            largest = tl.where(start + offset <= last, tl.load(sums + 2 * index), LOWEST)
            total = tl.load(sums + 2 * index + 1)
            acc = _load(partial + index * heads.value_size, heads.value_size, heads.padded)
            state = _merge(state, (largest, total, acc))
    target = out + (token * ALL_HEADS + head[:, None]) * heads.value_size + channels
    tl.store(target, _result(state, sinks, head, value_scale), mask)


def _heads_of(queries: Tensor, cache: LayerCache) -> _Heads:
    _, count, key_size = queries.shape
    kv_heads = cache.pages.shape[3]
    value_size = cache.latent or key_size
    rest = power_of_two(key_size - value_size, least=16) if cache.latent else 0
    sizes = kv_heads, count // kv_heads, key_size, value_size, power_of_two(value_size, 16), rest
    return _Heads._make(map(tl.constexpr, sizes))


def _sizes(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    window_start: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Any, ...]:
    kv_shape = *cache.pages.shape[3:], cache.latent
    extras = window_start is not None, sinks is not None
    return cache.pages.dtype, queries.shape[1], kv_shape, *extras


@checked(cases.attention_case, _sizes)
def attention(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    window_start: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    tokens, count, _ = queries.shape
    heads = _heads_of(queries, cache)
    out = queries.new_empty(tokens, count, heads.value_size.value)
    pages = cache.pages
    if cache.is_fp8 and runtime.has_fp8(pages.device) and not INTERPRETED:
        pages = pages.view(torch.float8_e4m3fn)
    dtype = {1: tl.float16, 2: tl.bfloat16, 4: tl.float32}[pages.element_size()]
    sequences, table_width = batch.block_tables.shape
    splits = ceil_div(table_width * PAGE_SIZE, SPLIT)
    is_split = tokens <= sequences and splits > 1 and splits * out.nbytes <= _SCRATCH_BYTES
    tile = tiles.attention_tile(heads.padded.value, pages, bool(cache.latent))
    members = min(heads.group.value, tile.rows)
    num_tiles = ceil_div(tokens, tile.rows // members) + sequences
    programs = num_tiles * heads.kv_heads.value * ceil_div(heads.group.value, members)
    partial, sums, ways = out, None, 1
    if is_split:
        partial = out.new_empty(tokens, splits, *out.shape[1:])
        sums = out.new_empty(tokens, splits, count, 2)
        ways = min(splits, max(8, _PROGRAMS // programs))

    window_start, sinks = (None if x is None else x.contiguous() for x in (window_start, sinks))
    positions = batch.positions.contiguous()
    layout = batch.block_tables.contiguous(), batch.starts, batch.sequences.contiguous(), positions
    inputs = queries.contiguous(), pages, *layout, window_start, sinks, tokens, table_width, splits
    key_scale, value_scale = float(scale * cache.scales[0]), float(cache.scales[1])
    constants = heads, dtype, tile.rows, members, tile.keys, SPLIT
    arguments = partial, sums, *inputs, key_scale, value_scale, *constants
    grid = programs, ways
    runtime.launch(_attention, grid, *arguments, num_warps=tile.warps, num_stages=tile.stages)
    if is_split:
        rows = max(1, 128 // heads.padded.value)  # so that a thread has four channels
        states = partial, sums, positions, window_start, sinks, splits, value_scale
        grid, warps = (tokens, ceil_div(count, rows)), rows * heads.padded.value // 128
        runtime.launch(_merge_splits, grid, out, *states, heads, rows, SPLIT, num_warps=warps)
    return out
