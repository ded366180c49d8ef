"""Causal attention over a paged KV cache.

A row is one query of a KV head. Each row walks its own context from the start, in prefill as in
decode. Neighbouring rows that meet the same pages read them together: the heads of a group, the
tokens of a prompt, and the samples that share one. That changes no bit of any.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from lowroll.formats import E4M3
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import (
    CACHE_LINE,
    F32,
    LANES,
    Value,
    call_outlined,
    has_avx512,
    operation,
)
from lowroll.kernels.cpu.encodings import DECODED, ENCODINGS, FP32
from lowroll.kernels.cpu.jit import Array, array, helper, optional, parallel
from lowroll.kernels.cpu.kv_cache import PAIR, encoding_of, pages_of
from lowroll.kernels.interface import PAGE_SIZE, LayerCache, PagedBatch

_ROWS = 16  # the rows that a thread takes at a time
_AHEAD = 12288  # about how many bytes further on keys and values are prefetched
_NO_SINK = np.float32(-np.inf)
# For each height of a tile, the most vectors that it takes side by side.
_NARROW, _WIDE = {4: 1, 2: 2, 1: 2}, {8: 2, 4: 2, 2: 4, 1: 4}


class _TileArgs(NamedTuple):
    """The arguments of a tile, which is a small matmul of rows of `x` with parts of pages.

    sums[r, v] is the chain, over i below `depth`, of x[r, i] times the vector in `pages` at
    `start` + v × `apart` + i × `step`. Meanwhile, as much is prefetched from `ahead` on: of keys
    in two runs, `ahead_apart` from each other, and of values in one.
    """

    x: Value
    x_stride: Value
    sums: Value
    sums_stride: Value
    pages: Value
    start: Value
    apart: Value
    ahead: Value
    ahead_apart: Value
    step: Value
    depth: Value


def _emit_tile(rows: int, vectors: int, of_values: bool, *arguments: Value) -> None:
    """Emit a tile of so many rows. Sums of values go on, and those of keys start from zero."""
    tile = _TileArgs(*arguments)
    pages, element = tile.pages, tile.pages.ir.type.pointee
    per_line = CACHE_LINE * 8 // ENCODINGS[encoding_of(pages)].bits
    pointers = [
        [tile.sums.at(tile.sums_stride * r + v * LANES, F32) for v in range(vectors)]
        for r in range(rows)
    ]
    zero = pages.constant(F32, 0)
    chains = [
        [(simd.load_as(FP32, at, 0) if of_values else zero).variable() for at in row]
        for row in pointers
    ]
    with tile.depth.times() as i:
        if of_values:
            ahead = [i * (vectors * LANES) + at for at in range(0, vectors * LANES, per_line)]
        else:
            ahead = [i * LANES + tile.ahead_apart * v for v in range(vectors)]
        for at in ahead:
            simd.prefetch(pages.at(tile.ahead + at, element), level=1)
        step, apart = (tile.step, i.like(LANES)) if of_values else (i.like(LANES), tile.apart)
        places = (tile.start + apart * v + i * step for v in range(vectors))
        columns = [simd.load_as(encoding_of(pages), pages, at) for at in places]
        for r, own in enumerate(chains):
            x = simd.splat_at(tile.x, tile.x_stride * r + i)
            for column, chain in zip(columns, own, strict=True):
                chain.set(simd.fma(x, column, chain.get()))
    for row, own in zip(pointers, chains, strict=True):
        for at, chain in zip(row, own, strict=True):
            at.write(chain.get())


def _multiply(of_values: bool, count: Value, across: Value, tile: _TileArgs) -> None:
    """Emit the matmul for `count` rows and an even number of vectors, in the largest tiles."""
    done = count.like(0)
    for rows, most in (_WIDE if has_avx512(count) else _NARROW).items():
        widths = (4, 2) if most == 4 and of_values else (min(most, 2),)
        with (tiles := (count - done) / rows).times() as number:
            row, left = done + number * rows, count.like(0)
            for vectors in widths:
                with (parts := (across - left) / vectors).times() as part:
                    v = left + part * vectors
                    own = tile._replace(
                        x=tile.x.at(row * tile.x_stride, F32),
                        sums=tile.sums.at(row * tile.sums_stride + v * LANES, F32),
                        start=tile.start + v * tile.apart,
                        ahead=tile.ahead + v * tile.ahead_apart,
                    )
                    name = f"attention.{encoding_of(tile.pages)}.{of_values}.{rows}.{vectors}"
                    call_outlined(name, partial(_emit_tile, rows, vectors, of_values), *own)
                left += parts * vectors
        done += tiles * rows


@operation(types.none)
def _qk_matmul(
    count: Value, x: Value, dim: Value, sums: Value, width: Value, pages: Value, offsets: Value
) -> None:
    """Multiply queries by two pages of keys."""
    left, right, left_ahead, right_ahead = offsets.parts()
    places = left, right - left, left_ahead, right_ahead - left_ahead, dim.like(PAGE_SIZE)
    _multiply(False, count, dim.like(2), _TileArgs(x, dim, sums, width, pages, *places, dim))


@operation(types.none)
def _pv_matmul(
    count: Value, x: Value, width: Value, sums: Value, dim: Value, pages: Value, offsets: Value
) -> None:
    """Add probabilities times one page's values, of so many tokens."""
    at, ahead, tokens = offsets.parts()
    places = at, dim.like(LANES), ahead, dim.like(LANES * PAGE_SIZE), dim
    _multiply(True, count, dim / LANES, _TileArgs(x, width, sums, dim, pages, *places, tokens))


@helper
def _visits(spans: Array, tables: Array, longest: int) -> Array:
    """List which rows read which two pages together, in the order of the positions.

    A visit is six numbers: the bounds of its rows, those of its positions, and the two pages.
    """
    visits = np.empty(((longest // PAIR + 1) * len(spans), 6), np.int64)
    count = 0
    for top in range(0, longest, PAIR):
        for row in range(len(spans)):
            low, high = max(top, spans[row, 1]), min(top + PAIR, spans[row, 2])
            if low >= high:
                continue
            sequence = spans[row, 0]
            left = tables[sequence, low // PAGE_SIZE]
            right = tables[sequence, (high - 1) // PAGE_SIZE]
            own = row, low, high, left, right
            at = max(0, count - 1)
            last = visits[at, 1], visits[at, 2], visits[at, 3], visits[at, 4], visits[at, 5]
            if count == 0 or own != last:
                visits[count, 0], visits[count, 2], visits[count, 3] = row, low, high
                visits[count, 4], visits[count, 5] = left, right
                count += 1
            visits[count - 1, 1] = row + 1
    return visits[:count]


@helper
def _lead(visits: Array, pages: Array) -> int:
    """Count the visits by which prefetching runs ahead."""
    return min(len(visits), max(1, _AHEAD // (2 * pages.shape[3] * pages.itemsize)))


@helper
def _compute_scores(visits: Array, queries: Array, pages: Array, head: int, scores: Array) -> None:
    """Compute all scores of one KV head's rows.

    Pages are scattered, so each visit prefetches a later one's keys, and the last ones prefetch
    the first values.
    """
    dim, width = queries.shape[1], scores.shape[1]
    size = pages.shape[3]
    pitch = pages.shape[1] * 2 * size
    keys, lead = head * 2 * size, _lead(visits, pages)
    for i in range(len(visits)):
        row, count = visits[i, 0], visits[i, 1] - visits[i, 0]
        top = visits[i, 2] // PAIR * PAIR
        upcoming, base = i + lead, keys
        if upcoming >= len(visits):
            upcoming, base = upcoming - len(visits), keys + size
        here = visits[i, 4] * pitch + keys, visits[i, 5] * pitch + keys
        ahead = visits[upcoming, 4] * pitch + base, visits[upcoming, 5] * pitch + base
        _qk_matmul(count, queries[row], dim, scores[row, top:], width, pages, here + ahead)


@helper
def _sum_values(visits: Array, scores: Array, pages: Array, head: int, sums: Array) -> None:
    """Sum the values of one KV head, weighted by each row's unnormalized probabilities."""
    dim, width = sums.shape[1], scores.shape[1]
    size = pages.shape[3]
    pitch = pages.shape[1] * 2 * size
    values, lead = (head * 2 + 1) * size, _lead(visits, pages)
    for i in range(len(visits)):
        row, count = visits[i, 0], visits[i, 1] - visits[i, 0]
        upcoming = min(i + lead, len(visits) - 1)
        low, high = visits[i, 2], visits[i, 3]
        for side in range((high - 1) // PAGE_SIZE - low // PAGE_SIZE + 1):
            start = (low // PAGE_SIZE + 1) * PAGE_SIZE if side else low
            depth = min(high, (start // PAGE_SIZE + 1) * PAGE_SIZE) - start
            at = visits[i, 4 + side] * pitch + values + start % PAGE_SIZE * dim
            ahead = visits[upcoming, 4 + side] * pitch + values
            _pv_matmul(count, scores[row, start:], width, sums[row], dim, pages, (at, ahead, depth))


@helper
def _exponentiate(scores: Array, first: int, end: int, scale: float, sink: np.float32) -> float:
    """Turn one row's scores into unnormalized probabilities, and return their sum."""
    start = first // PAGE_SIZE * PAGE_SIZE
    largest = simd.splat(sink)
    for t in range(start, end, PAGE_SIZE):
        scaled = simd.load(scores, t, LANES) * simd.splat(scale)
        masked = simd.keep_lanes(scaled, first - t, end - t, -np.inf)
        simd.store(scores, t, masked, LANES)
        largest = simd.maximum(largest, masked)
    largest = simd.splat(simd.max_lane(largest))
    total = simd.splat(0.0)
    for t in range(start, end, PAGE_SIZE):
        weights = simd.exp(simd.load(scores, t, LANES) - largest)
        simd.store(scores, t, weights, LANES)
        total = total + weights
    return simd.sum_lanes(total) + simd.max_lane(simd.exp(simd.splat(sink) - largest))


@helper
def num_items(queries: Array, pages: Array) -> int:
    """Count the work items of `attend`."""
    rows = len(queries) * (queries.shape[1] // pages.shape[1])
    return (rows + _ROWS - 1) // _ROWS * pages.shape[1]


@parallel
def attend(
    item: int,
    queries: Array,
    pages: Array,
    tables: Array,
    sequences: Array,
    positions: Array,
    scales: tuple[float, float],
    window_start: Array,
    sinks: Array,
    out: Array,
) -> None:
    """Run attention for some rows of one KV head. `window_start` and `sinks` may be empty."""
    tokens, heads, dim = queries.shape
    _, kv_heads, _, size = pages.shape
    group = heads // kv_heads
    padded = size // PAGE_SIZE
    kv_head, part = divmod(item, (tokens * group + _ROWS - 1) // _ROWS)
    rows = min(_ROWS, tokens * group - part * _ROWS)
    longest = 0
    # A row's sequence, first position, end, and its place among all queries.
    spans = np.empty((rows, 4), np.int64)
    own = np.empty((rows, dim), np.float32)
    sums = np.empty((rows, padded), np.float32)
    for row in range(rows):
        token, member = divmod(part * _ROWS + row, group)
        spans[row, 0] = sequences[token]
        spans[row, 1] = window_start[token] if len(window_start) else 0
        spans[row, 2] = positions[token] + 1
        spans[row, 3] = token * heads + kv_head * group + member
        longest = max(longest, spans[row, 2])
        for d in range(0, padded, LANES):
            query = simd.load(queries, spans[row, 3] * dim + d, dim - d)
            simd.store(own, row * dim + d, query, dim - d)
            simd.store(sums, row * padded + d, simd.splat(0.0), LANES)

    # An odd number of vectors keeps the rows out of each other's cache sets.
    scores = np.empty((rows, longest // PAIR * PAIR + PAIR + LANES), np.float32)
    visits = _visits(spans, tables, longest)
    totals = np.empty(rows, np.float32)
    _compute_scores(visits, own, pages, kv_head, scores)
    for row in range(rows):
        sink = sinks[spans[row, 3] % heads] if len(sinks) else _NO_SINK
        total = _exponentiate(scores[row], spans[row, 1], spans[row, 2], scales[0], sink)
        totals[row] = total / scales[1]
    _sum_values(visits, scores, pages, kv_head, sums)
    for row in range(rows):
        for d in range(0, dim, LANES):
            mean = simd.load(sums, row * padded + d, LANES) / simd.splat(totals[row])
            simd.store(out, spans[row, 3] * dim + d, mean, dim - d)


def attention(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    window_start: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out = np.empty(queries.shape, np.float32)
    key_scale, value_scale = (s * (DECODED[E4M3] if cache.is_fp8 else 1) for s in cache.scales)
    scales = scale * key_scale, value_scale
    context = pages_of(cache), *map(array, (batch.block_tables, batch.sequences, batch.positions))
    starts = np.empty(0, np.int64) if window_start is None else array(window_start)
    items = num_items.py_func(queries, cache.pages)  # type: ignore[attr-defined]
    attend(items, array(queries), *context, scales, starts, optional(sinks), out)
    return torch.from_numpy(out[..., : cache.latent].copy() if cache.latent else out)
