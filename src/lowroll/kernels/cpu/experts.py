"""Grouped experts, in two passes that gather, multiply, activate and combine.

A pair is a token with one of its experts. Pairs are sorted by expert, so each weight is read once.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, helper, kernel, optional
from lowroll.kernels.cpu.linear import chunks_of
from lowroll.kernels.cpu.packing import Operand, opened
from lowroll.kernels.cpu.rounding import coded
from lowroll.kernels.cpu.strips import Strips, multiply_strip, room_for_sums
from lowroll.kernels.cpu.threads import each, workers_for
from lowroll.kernels.cpu.tile import STRIP
from lowroll.kernels.interface import ActivationFunction, ExpertWeights


class _Curve(NamedTuple):
    """Every gated function as one: min(silu(min(g, before), alpha), after) × (clamp(u) + shift)."""

    gated: bool
    alpha: float
    before: float
    after: float
    limit: float
    shift: float


Block = tuple[
    tuple[Operand, ...], tuple[Array, ...], tuple[bool, float, float, float, float, float]
]
"""`ExpertWeights` as a kernel takes them: gate, up and down, their biases, and a plain `_Curve`."""


@functools.cache
def _curve(function: ActivationFunction) -> tuple[bool, float, float, float, float, float]:
    limit = float(function.limit)
    if function.name == "gpt_oss":
        return True, float(function.alpha), limit, math.inf, limit, 1.0
    return function.name != "relu2", 1.0, math.inf, limit, limit, 0.0


@helper
def _add_bias(sums: Array, rows: int, bias: Array, start: int, count: int) -> None:
    for c in range(0, count if len(bias) else 0, LANES):
        values = simd.load(bias, start + c, count - c)
        for at in range(c, rows * STRIP, STRIP):
            simd.store(sums, at, simd.load(sums, at, LANES) + values, LANES)


@helper
def _sort_pairs(ids: Array, experts: int) -> tuple[Array, Array]:
    """Pairs [3, count] and the chunks [count, 3] in which they are multiplied.

    A pair is its place in `ids`, its token and its own number, which are the rows of its input and
    of its hidden layer. A chunk is its expert, its first pair and their end.
    """
    (tokens, top_k), cursors = ids.shape, np.empty(experts, np.int64)
    pairs, chunks = np.empty((3, ids.size), np.int64), np.empty((ids.size, 3), np.int64)
    for expert in range(experts):
        cursors[expert] = 0
    for expert in ids.flat:
        if not 0 <= expert < experts:
            raise IndexError("an expert id is out of range")
        cursors[expert] += 1
    count = first = 0
    for expert in range(experts):
        rows, cursors[expert] = cursors[expert], first
        for left in range(chunks_of(rows), 0, -1):
            size = rows // left
            chunks[count, 0], chunks[count, 1], chunks[count, 2] = expert, first, first + size
            count, first, rows = count + 1, first + size, rows - size
    for token in range(tokens):
        for rank in range(top_k):
            pair = cursors[ids[token, rank]]
            pairs[0, pair], pairs[1, pair], pairs[2, pair] = token * top_k + rank, token, pair
            cursors[ids[token, rank]] += 1
    return pairs, chunks[:count]


@helper
def _activate(
    item: int,
    xs: tuple[Array, Array],
    pairs: Array,
    chunks: Array,
    gate: Strips,
    up: Strips,
    biases: tuple[Array, ...],
    curve: _Curve,
    hidden: Array,
) -> None:
    """hidden[pair] = f(gate(x), up(x)), for one chunk and one strip of channels."""
    (chunk, part), width = divmod(item, up.strips), up.outputs
    expert, first, end = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
    left, right, rows = part * STRIP, min(width, (part + 1) * STRIP), end - first
    strip = expert * up.strips + part
    following = strip + 1
    if right == width:
        following = chunks[min(chunk + 1, len(chunks) - 1), 0] * up.strips
    gates, ups = room_for_sums(item), room_for_sums(item)
    if curve.gated:
        multiply_strip(gate, strip, following, xs[0], pairs[1, first:], rows, gates)
        _add_bias(gates, rows, biases[0], expert * width + left, right - left)
    multiply_strip(up, strip, following, xs[1], pairs[1, first:], rows, ups)
    _add_bias(ups, rows, biases[1], expert * width + left, right - left)
    alpha, shift = simd.splat(curve.alpha), simd.splat(curve.shift)
    for pair in range(first, end):
        for c in range(left, right, LANES):
            at = (pair - first) * STRIP + c - left
            u = simd.load(ups, at, LANES)
            if curve.gated:
                g = simd.clamp(simd.load(gates, at, LANES), -np.inf, curve.before)
                g = simd.clamp(simd.silu(g, alpha), -np.inf, curve.after)
                u = simd.clamp(u, -curve.limit, curve.limit) + shift
            else:
                g = u = simd.clamp(u, 0.0, np.inf)
            simd.store(hidden, pair * width + c, g * u, right - c)


@helper
def _combine(
    item: int,
    items: int,
    hidden: Array,
    pairs: Array,
    chunks: Array,
    shares: Array,
    down: Strips,
    bias: Array,
    out: Array,
) -> None:
    """out[token] += share × down(hidden[pair]), for some strips of outputs and all experts.

    So no two threads write to one place, and each token's experts are added in the order of their
    ids.
    """
    width, sums = down.outputs, room_for_sums(item)
    start, stop = item * down.strips // items, (item + 1) * down.strips // items
    for token in range(len(out)):
        for c in range(start * STRIP, min(width, stop * STRIP), LANES):
            simd.store(out, token * width + c, simd.splat(0.0), width - c)
    for chunk in range(len(chunks)):
        expert, first, end = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        beyond = chunks[min(chunk + 1, len(chunks) - 1), 0] * down.strips + start
        for part in range(start, stop):
            left, right = part * STRIP, min(width, (part + 1) * STRIP)
            strip = expert * down.strips + part
            following = strip + 1 if part + 1 < stop else beyond
            multiply_strip(down, strip, following, hidden, pairs[2, first:], end - first, sums)
            _add_bias(sums, end - first, bias, expert * width + left, right - left)
            for pair in range(first, end):
                share, origin = simd.splat_at(shares, pairs[0, pair]), pairs[1, pair] * width
                for c in range(left, right, LANES):
                    y = simd.load(sums, (pair - first) * STRIP + c - left, LANES)
                    total = simd.fma(share, y, simd.load(out, origin + c, right - c))
                    simd.store(out, origin + c, total, right - c)


@kernel
def mixture(x: Array, ids: Array, shares: Array, block: Block) -> tuple[Array, Array]:
    """Also returns the hidden layer."""
    operands, biases, curve = block
    (gate, for_gate), (up, for_up) = opened(operands[0]), opened(operands[1])
    down, for_down = opened(operands[2])
    pairs, chunks = _sort_pairs(ids, up.matrices)
    up_x, hidden = coded(x, for_up), np.empty((ids.size, up.outputs), np.float32)
    xs = up_x if operands[0][1:] == operands[1][1:] else coded(x, for_gate), up_x
    items = len(chunks) * up.strips
    each(_activate, items, (xs, pairs, chunks, gate, up, biases, _Curve(*curve), hidden))
    down_x = coded(hidden, for_down)
    # Each item reads all of that, so there are only enough for threads to even out.
    out, items = np.empty(x.shape, np.float32), min(down.strips, 2 * workers_for(down.strips))
    each(_combine, items, (items, down_x, pairs, chunks, shares, down, biases[2], out))
    return out, hidden


def block_of(block: ExpertWeights) -> Block:
    operands = (block.gate or block.up).operand, block.up.operand, block.down.operand
    return operands, tuple(map(optional, block.biases)), _curve(block.function)


def block_for(x: Array, block: ExpertWeights) -> Block:
    assert x.shape[1] == block.up.strips.inputs == block.down.strips.outputs
    assert x.dtype == np.float32
    (block.gate or block.up).show(x)
    block.up.show(x)
    return block_of(block)


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
    values = array(x)
    out, hidden = mixture(values, array(ids), array(weights.float()), block_for(values, block))
    block.down.show(hidden)
    return torch.from_numpy(out)
