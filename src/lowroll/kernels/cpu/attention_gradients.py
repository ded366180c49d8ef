"""The gradients of attention over a prefix tree, for a head and a run of queries at a time.

A run's scores are held as [keys, queries]. So a vector's lanes are queries, and softmax needs no
sum across lanes.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.float_matmul import aligned_zeros, clear, float_matmul
from lowroll.kernels.cpu.jit import Array, array, helper, optional, parallel
from lowroll.kernels.cpu.routines import run_routine
from lowroll.kernels.cpu.transpose import transposer
from lowroll.kernels.gradients import TreeAttention

_RUN = 64  # queries
_KEYS = 128  # which are multiplied at a time, so that their scores stay in L1

_Tree = tuple[Array, Array, Array, Array, Array]
"""Each token's position, branch, end of subtree and window start; and the branches' paths."""


@helper
def _seen_keys(first: int, count: int, tree: _Tree, keys: Array) -> int:
    """List the keys that a run may see: the path to its first token, and itself. Count them.

    A key is its token, and then the first and the end of the queries that it is an ancestor of.
    """
    positions, branches, ends, starts, paths = tree
    earliest = 0
    if len(starts):
        earliest = positions[first]
        for token in range(first, first + count):
            earliest = min(earliest, starts[token])
    total = positions[first] - earliest + count
    for j in range(total):
        own = j - (total - count)
        token = first + own if own >= 0 else paths[branches[first], earliest + j]
        keys[j, 0], keys[j, 1], keys[j, 2] = token, own, min(count, ends[token] - first)
    return total


@helper
def _copy_rows(source: Array, tokens: Array, head: int, count: int, out: Array) -> None:
    """Gather one head of some tokens from [T, heads, D] into rows that follow each other."""
    _, heads, width = source.shape
    for j in range(count):
        for c in range(0, width, LANES):
            values = simd.load(source, (tokens[j, 0] * heads + head) * width + c, LANES)
            simd.store(out, j * width + c, values, LANES)


@helper
def _softmax_backward(
    scores: Array, grads: Array, keys: Array, total: int, scale: float, sink: float
) -> float:
    """Turn scores into probabilities, and their gradients into the scores'. Return the sink's."""
    zero, d_sink = simd.splat(0.0), simd.splat(0.0)
    for c in range(0, _RUN, LANES):
        largest = simd.splat(max(sink, -1e30))
        for j in range(total):
            scaled = simd.load(scores, j * _RUN + c, LANES) * simd.splat(scale)
            visible = simd.keep_lanes(scaled, keys[j, 1] - c, keys[j, 2] - c, -np.inf)
            simd.store(scores, j * _RUN + c, visible, LANES)
            largest = simd.maximum(largest, visible)
        of_sink = simd.exp(simd.splat(sink) - largest)
        sums, means = of_sink, zero
        for at in range(c, total * _RUN, _RUN):
            weight = simd.exp(simd.load(scores, at, LANES) - largest)
            simd.store(scores, at, weight, LANES)
            sums, means = sums + weight, simd.fma(weight, simd.load(grads, at, LANES), means)
        # A lane past the run's end sees nothing. Any other's sum is at least 1.
        inverse = simd.splat(1.0) / simd.maximum(sums, simd.splat(1.0))
        means = means * inverse
        d_sink = d_sink - of_sink * inverse * means
        for at in range(c, total * _RUN, _RUN):
            share = simd.load(scores, at, LANES) * inverse
            simd.store(scores, at, share, LANES)
            d_score = share * (simd.load(grads, at, LANES) - means)
            simd.store(grads, at, d_score * simd.splat(scale), LANES)
    return simd.sum_lanes(d_sink)


@parallel
def _head_gradients(
    head: int,
    routines: tuple[int, int],
    tree: _Tree,
    inputs: tuple[Array, ...],
    scale: float,
    sinks: Array,
    grads: tuple[Array, ...],
    d_sinks: Array,
) -> None:
    """Compute one query head's gradients. It adds to rows [heads, T, D] of its own for k and v."""
    matmul, transpose = routines
    queries, all_keys, all_values, dy = inputs
    tokens, heads, size = queries.shape
    v_size, kv_head = dy.shape[2], head // (heads // all_keys.shape[1])
    positions, starts, most = tree[0], tree[3], tree[4].shape[1] + _RUN
    keys = np.empty((most, 3), np.int64)
    scores, d_scores = aligned_zeros(most * _RUN), aligned_zeros(most * _RUN)
    rows, sums = aligned_zeros(_KEYS * size), aligned_zeros(_KEYS * size)
    columns = aligned_zeros(_RUN * size)
    sink = sinks[head] if len(sinks) else -np.inf
    for first in range(0, tokens, _RUN):
        count = min(_RUN, tokens - first)
        total = _seen_keys(first, count, tree, keys)
        sides = (queries, all_keys, scores, size), (dy, all_values, d_scores, v_size)
        for own, others, out, width in sides:
            clear(out, total * _RUN)
            clear(columns, width * _RUN)
            run_routine(transpose, (own[first, head], heads * width, columns, _RUN, count, width))
            for j in range(0, total, _KEYS):
                n = min(_KEYS, total - j)
                _copy_rows(others, keys[j:], kv_head, n, rows)
                at = out[j * _RUN :]
                run_routine(matmul, (rows, width, 1, columns, _RUN, at, _RUN, n, width, _RUN))
        for query in range(count if len(starts) else 0):
            for j in range(total):
                if positions[keys[j, 0]] < starts[first + query]:
                    scores[j * _RUN + query] = -np.inf
        d_sinks[head] += _softmax_backward(scores, d_scores, keys, total, scale, sink)

        d_queries = grads[0][first, head]
        for j in range(0, total, _KEYS):
            n = min(_KEYS, total - j)
            _copy_rows(all_keys, keys[j:], kv_head, n, rows)
            at = d_scores[j * _RUN :]
            run_routine(matmul, (at, 1, _RUN, rows, size, d_queries, heads * size, count, n, size))
        sides = (queries, grads[1], d_scores, size), (dy, grads[2], scores, v_size)
        for own, out, factors, width in sides:
            _copy_rows(own, keys[total - count :], head, count, columns)
            for j in range(0, total, _KEYS):
                n, at = min(_KEYS, total - j), factors[j * _RUN :]
                clear(sums, n * width)
                run_routine(matmul, (at, _RUN, 1, columns, width, sums, width, n, count, width))
                for i in range(n):
                    for c in range(0, width, LANES):
                        place = (head * tokens + keys[j + i, 0]) * width + c
                        both = simd.load(out, place, LANES) + simd.load(sums, i * width + c, LANES)
                        simd.store(out, place, both, LANES)


def _in_whole_vectors(x: Tensor) -> Array:
    return array(F.pad(x, (0, rest)) if (rest := -x.shape[2] % LANES) else x)


def attention_gradients(
    tree: TreeAttention,
    dy: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the gradients of all four, given keys and values as the cache has rounded them."""
    assert values.shape[2] <= keys.shape[2]
    tokens, heads, _ = queries.shape
    inputs = tuple(map(_in_whole_vectors, (queries, keys, values, dy)))
    shapes = inputs[0].shape, *((heads, tokens, x.shape[2]) for x in inputs[1:3])
    grads = tuple(np.zeros(shape, np.float32) for shape in shapes)
    d_sinks = np.zeros(heads, np.float32)
    starts = tree.ends[:0] if tree.window_start is None else tree.window_start
    layout = tree.batch.positions, tree.batch.sequences, tree.ends, starts, tree.paths
    routines = float_matmul(), transposer(4)
    arguments = tuple(map(array, layout)), inputs, float(tree.scale), optional(sinks)
    _head_gradients(heads, routines, *arguments, grads, d_sinks)
    d_queries, *by_head = map(torch.from_numpy, grads)
    d_keys, d_values = (
        grad.unflatten(0, (x.shape[1], -1)).sum(1).transpose(0, 1)[..., : x.shape[2]]
        for grad, x in zip(by_head, (keys, values), strict=True)
    )
    d_queries = d_queries[..., : queries.shape[2]]
    return d_queries, d_keys, d_values, None if sinks is None else torch.from_numpy(d_sinks)
