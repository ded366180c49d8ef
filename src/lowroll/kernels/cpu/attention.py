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
from lowroll.kernels.cpu.emit import F32, LANES, Value, call_outlined, has_avx512, operation
from lowroll.kernels.cpu.encodings import DECODED, FP32
from lowroll.kernels.cpu.jit import Array, array, helper, optional, parallel
from lowroll.kernels.cpu.kv_cache import PAIR, encoding_of, pages_of
from lowroll.kernels.interface import PAGE_SIZE, LayerCache, PagedBatch

_ROWS = 16  # the rows that a thread takes at a time
_AHEAD = 12288  # about how many bytes further on keys and values are prefetched
_NO_SINK = np.float32(-np.inf)
# For each height of a tile, the vectors that it takes side by side.
_NARROW, _WIDE = {4: 1, 2: 2, 1: 2}, {8: 2, 4: 2, 2: 2, 1: 2}


class _TileArgs(NamedTuple):
    """The arguments of a tile, which is a small matmul of rows of `x` with parts of pages.

    sums[r, :PAIR] is the chain, over i below `depth`, of x[r, i] times the two vectors at `left`
    and `right` plus i × `step`. Meanwhile, those of the next tile are prefetched from `left_ahead`
    and `right_ahead`.
    """

    x: Value
    x_stride: Value
    sums: Value
    sums_stride: Value
    pages: Value
    left: Value
    right: Value
    left_ahead: Value
    right_ahead: Value
    step: Value
    depth: Value


def _emit_tile(rows: int, vectors: int, accumulate: bool, *arguments: Value) -> None:
    """Emit a tile of so many rows. Unless it is to `accumulate`, its sums start from zero."""
    tile = _TileArgs(*arguments)
    pages = tile.pages
    sides = (tile.left, tile.left_ahead), (tile.right, tile.right_ahead)
    for first in range(0, 2, vectors):
        pointers = [
            [tile.sums.at(tile.sums_stride * r + (first + v) * LANES, F32) for v in range(vectors)]
            for r in range(rows)
        ]
        zero = pages.constant(F32, 0)
        origin = tile.step.like(0)
        chains = [
            [(simd.load_as(FP32, at, origin) if accumulate else zero).variable() for at in row]
            for row in pointers
        ]
        with tile.depth.times() as i:
            columns = []
            for start, ahead in sides[first : first + vectors]:
                if not accumulate or ahead is tile.left_ahead:
                    simd.prefetch(
                        pages.at(
                            ahead + i * (PAIR if accumulate else LANES), pages.ir.type.pointee
                        ),
                        level=1,
                    )
                columns.append(simd.load_as(encoding_of(pages), pages, start + i * tile.step))
            for r, own in enumerate(chains):
                x = simd.splat_at(tile.x, tile.x_stride * r + i)
                for column, chain in zip(columns, own, strict=True):
                    chain.set(simd.fma(x, column, chain.get()))
        for row, own in zip(pointers, chains, strict=True):
            for at, chain in zip(row, own, strict=True):
                at.write(chain.get())


def _multiply(accumulate: bool, count: Value, tile: _TileArgs) -> None:
    """Emit the matmul for `count` rows, in tiles that are as tall as can be."""
    done = count.like(0)
    for rows, vectors in (_WIDE if has_avx512(count) else _NARROW).items():
        name = f"attention.{encoding_of(tile.pages)}.{accumulate}.{rows}"
        with (tiles := (count - done) / rows).times() as number:
            row = done + number * rows
            x, sums = tile.x.at(row * tile.x_stride, F32), tile.sums.at(row * tile.sums_stride, F32)
            emit = partial(_emit_tile, rows, vectors, accumulate)
            call_outlined(name, emit, *tile._replace(x=x, sums=sums))
        done += tiles * rows


@operation(types.none)
def _qk_matmul(
    count: Value, x: Value, dim: Value, sums: Value, width: Value, pages: Value, offsets: Value
) -> None:
    """Multiply queries by two pages of keys."""
    left, right, left_ahead, right_ahead = offsets.parts()
    sides = left, right, left_ahead, right_ahead
    _multiply(False, count, _TileArgs(x, dim, sums, width, pages, *sides, dim.like(PAGE_SIZE), dim))


@operation(types.none)
def _pv_matmul(
    count: Value, x: Value, width: Value, sums: Value, dim: Value, pages: Value, offsets: Value
) -> None:
    """Add probabilities times PAIR channels of one page's values, of so many tokens."""
    at, ahead, tokens = offsets.parts()
    sides = at, at + LANES, ahead, ahead + LANES
    _multiply(True, count, _TileArgs(x, width, sums, dim, pages, *sides, dim, tokens))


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
            for d in range(0, dim, PAIR):
                offsets = at + d, ahead + d * PAGE_SIZE, depth
                _pv_matmul(count, scores[row, start:], width, sums[row, d:], dim, pages, offsets)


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
