"""Grouped experts, in two passes that gather, multiply, activate and combine.

A pair is a token with one of its experts. Pairs are sorted by expert, so each weight is read once.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, helper, kernel, optional, parallel_helper, threads
from lowroll.kernels.cpu.linear import ROWS, multiply_strip, product, row_chunk, workspace
from lowroll.kernels.cpu.packing import PackedWeight, Strips, address_of
from lowroll.kernels.cpu.rounding import Inputs, rounded
from lowroll.kernels.cpu.routing import choices
from lowroll.kernels.cpu.tile import STRIP
from lowroll.kernels.interface import Experts, Function
from lowroll.routing import Routing


class _Curve(NamedTuple):
    """Every gated function as one: min(silu(min(g, before), alpha), after) × (clamp(u) + shift)."""

    gated: bool
    alpha: float
    before: float
    after: float
    limit: float
    shift: float


@functools.cache
def _curve(function: Function) -> _Curve:
    limit = float(function.limit)
    if function.name == "gpt_oss":
        return _Curve(True, float(function.alpha), limit, math.inf, limit, 1.0)
    return _Curve(function.name != "relu2", 1.0, math.inf, limit, limit, 0.0)


@helper
def _add_bias(sums: Array, rows: int, bias: Array, start: int, count: int) -> None:
    for c in range(0, count if len(bias) else 0, LANES):
        values = simd.load(bias, start + c, count - c)
        for at in range(c, rows * STRIP, STRIP):
            simd.store(sums, at, simd.load(sums, at, LANES) + values, LANES)


@helper
def _sort_pairs(ids: Array, weights: Array, count: int) -> tuple[Array, Array, Array, Array]:
    """The experts in use, where each one's pairs begin, and each pair's token and weight."""
    cursors = np.zeros(count, np.int64)
    for expert in ids.flat:
        if not 0 <= expert < count:
            raise IndexError("an expert id is out of range")
        cursors[expert] += 1
    used, bounds = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    groups = 0
    for expert in range(count):
        if cursors[expert]:
            used[groups], bounds[groups + 1] = expert, bounds[groups] + cursors[expert]
            cursors[expert] = bounds[groups]
            groups += 1
    tokens, shares = np.empty(ids.size, np.int64), np.empty(ids.size, np.float32)
    for token in range(ids.shape[0]):
        for rank in range(ids.shape[1]):
            pair = cursors[ids[token, rank]]
            tokens[pair], shares[pair] = token, weights[token, rank]
            cursors[ids[token, rank]] += 1
    return used[:groups], bounds, tokens, shares


@parallel_helper
def _activate(
    xs: tuple[Array, Array],
    starts: Array,
    used: Array,
    bounds: Array,
    gate: Strips,
    up: Strips,
    biases: tuple[Array, Array, Array],
    curve: _Curve,
    hidden: Array,
    workers: int,
    tickets: Array,
) -> None:
    """hidden[pair] = f(gate(x), up(x)). A ticket is one expert's one strip of channels."""
    (gate_x, up_x), width, strips = xs, hidden.shape[1], gate.strips
    for _ in prange(workers):
        scratch = workspace()
        gates, ups = np.empty(ROWS * STRIP, np.float32), np.empty(ROWS * STRIP, np.float32)
        alpha, shift = simd.splat(curve.alpha), simd.splat(curve.shift)
        while True:
            index, part = divmod(simd.take_ticket(tickets), strips)
            if index >= len(used):
                break
            left, right = part * STRIP, min(width, (part + 1) * STRIP)
            strip, first = used[index] * strips + part, bounds[index]
            while first < bounds[index + 1]:
                end = first + row_chunk(first, bounds[index + 1])
                rows, upcoming = starts[first:end], address_of(up, strip, 0)
                if curve.gated:
                    multiply_strip(gate_x, rows, gate, strip, upcoming, scratch, gates)
                    _add_bias(gates, len(rows), biases[0], used[index] * width + left, right - left)
                upcoming = address_of(gate, strip + workers, 0)
                multiply_strip(up_x, rows, up, strip, upcoming, scratch, ups)
                _add_bias(ups, len(rows), biases[1], used[index] * width + left, right - left)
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
                first = end


@parallel_helper
def _combine(
    hidden: Array,
    starts: Array,
    used: Array,
    bounds: Array,
    tokens: Array,
    shares: Array,
    down: Strips,
    bias: Array,
    out: Array,
    workers: int,
    tickets: Array,
) -> None:
    """out[token] += share × down(hidden[pair]).

    A ticket is one strip of outputs for all experts. So no two threads write to one place, and
    each token's experts are added in the order of their ids.
    """
    width, strips = out.shape[1], down.strips
    for _ in prange(workers):
        scratch, sums = workspace(), np.empty(ROWS * STRIP, np.float32)
        while True:
            part = simd.take_ticket(tickets)
            if part >= strips:
                break
            left, right = part * STRIP, min(width, (part + 1) * STRIP)
            for index in range(len(used)):
                strip = used[index] * strips + part
                upcoming = address_of(down, used[min(index + 1, len(used) - 1)] * strips + part, 0)
                first = bounds[index]
                while first < bounds[index + 1]:
                    end = first + row_chunk(first, bounds[index + 1])
                    multiply_strip(hidden, starts[first:end], down, strip, upcoming, scratch, sums)
                    _add_bias(sums, end - first, bias, used[index] * width + left, right - left)
                    for pair in range(first, end):
                        share = simd.splat(shares[pair])
                        for c in range(left, right, LANES):
                            y = simd.load(sums, (pair - first) * STRIP + c - left, LANES)
                            at = tokens[pair] * width + c
                            total = simd.fma(share, y, simd.load(out, at, right - c))
                            simd.store(out, at, total, right - c)
                    first = end


@kernel()
def _experts(
    x: Array,
    ids: Array,
    weights: Array,
    sizes: tuple[int, int, int],
    stacks: tuple[Strips, Strips, Strips],
    inputs: tuple[Inputs, Inputs, Inputs],
    biases: tuple[Array, Array, Array],
    curve: _Curve,
) -> tuple[Array, Array]:
    """One call, since at one token each costs as much as an expert. Also returns `hidden`."""
    (count, inner, workers), (gate, up, down) = sizes, stacks
    used, bounds, tokens, shares = _sort_pairs(ids, weights, count)
    starts, tickets = np.empty(len(tokens), np.int64), np.empty(1, np.int64)
    for pair in range(len(tokens)):
        starts[pair] = tokens[pair] * x.shape[1]
    up_x = rounded(x, inputs[1])
    gate_x = up_x if inputs[0] == inputs[1] else rounded(x, inputs[0])
    hidden, tickets[0] = np.empty((len(tokens), inner), np.float32), 0
    xs = gate_x.reshape(-1), up_x.reshape(-1)
    _activate(xs, starts, used, bounds, gate, up, biases, curve, hidden, workers, tickets)

    for pair in range(len(tokens)):
        starts[pair] = pair * inner
    out, tickets[0] = np.zeros(x.shape, np.float32), 0
    down_x = rounded(hidden, inputs[2]).reshape(-1)
    _combine(down_x, starts, used, bounds, tokens, shares, down, biases[2], out, workers, tickets)
    return out, hidden


def _mixture(values: Array, ids: Array, weights: Array, block: Experts) -> Array:
    gate, up, down = block.gate or block.up, block.up, block.down
    assert values.shape[1] == up.strips.inputs == down.outputs
    assert values.dtype == np.float32
    gate_bias, up_bias, down_bias = map(optional, block.biases)
    out, hidden = _experts(
        values,
        ids,
        weights,
        (up.count, up.outputs, threads()),
        (gate.strips, up.strips, down.strips),
        (gate.inputs, up.inputs, down.inputs),
        (gate_bias, up_bias, down_bias),
        _curve(block.function),
    )
    for weight, seen in ((gate, values), (up, values), (down, hidden)):
        weight.show(seen)
    return out


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: Experts) -> Tensor:
    return torch.from_numpy(_mixture(array(x), array(ids), array(weights), block))


def routed_experts(
    x: Tensor, router: PackedWeight, routing: Routing, bias: Tensor | None, block: Experts
) -> tuple[Tensor, Tensor]:
    """`linear`, `route` and `experts` on [1, T, K], with no tensor between them. Also the ids."""
    values = array(x)[0]
    ids, weights = choices(product(values, router), routing, bias)
    return torch.from_numpy(_mixture(values, ids, weights, block)[None]), torch.from_numpy(ids)
