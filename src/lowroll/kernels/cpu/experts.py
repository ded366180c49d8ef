"""Grouped experts, in two passes that gather, multiply, activate and combine.

A pair is a token with one of its experts. Pairs are sorted by expert, so each weight is read once.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, kernel, threads
from lowroll.kernels.cpu.linear import ROWS, multiply_strip, row_chunk, workspace
from lowroll.kernels.cpu.packing import PackedWeight, Strips
from lowroll.kernels.cpu.tile import STRIP


@kernel()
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


@kernel(parallel=True)
def _activate(
    gate_x: Array,
    up_x: Array,
    starts: Array,
    used: Array,
    bounds: Array,
    gate: Strips,
    up: Strips,
    hidden: Array,
    workers: int,
    tickets: Array,
) -> None:
    """hidden[pair] = silu(gate(x)) × up(x). A ticket is one expert's one strip of channels."""
    width, strips = hidden.shape[1], gate.strips
    for _ in prange(workers):
        scratch = workspace()
        gates, ups = np.empty(ROWS * STRIP, np.float32), np.empty(ROWS * STRIP, np.float32)
        zero, one = simd.splat(0.0), simd.splat(1.0)
        while True:
            index, part = divmod(simd.take_ticket(tickets), strips)
            if index >= len(used):
                break
            left, right = part * STRIP, min(width, (part + 1) * STRIP)
            strip, first = used[index] * strips + part, bounds[index]
            while first < bounds[index + 1]:
                end = first + row_chunk(first, bounds[index + 1])
                rows, upcoming = starts[first:end], strip + workers
                multiply_strip(gate_x, rows, gate, strip, upcoming, scratch, gates)
                multiply_strip(up_x, rows, up, strip, upcoming, scratch, ups)
                for pair in range(first, end):
                    for c in range(left, right, LANES):
                        at = (pair - first) * STRIP + c - left
                        g, u = simd.load(gates, at, LANES), simd.load(ups, at, LANES)
                        activated = g / (one + simd.exp(zero - g)) * u
                        simd.store(hidden, pair * width + c, activated, right - c)
                first = end


@kernel(parallel=True)
def _combine(
    hidden: Array,
    starts: Array,
    used: Array,
    bounds: Array,
    tokens: Array,
    shares: Array,
    down: Strips,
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
                upcoming = used[min(index + 1, len(used) - 1)] * strips + part
                first = bounds[index]
                while first < bounds[index + 1]:
                    end = first + row_chunk(first, bounds[index + 1])
                    multiply_strip(hidden, starts[first:end], down, strip, upcoming, scratch, sums)
                    for pair in range(first, end):
                        share = simd.splat(shares[pair])
                        for c in range(left, right, LANES):
                            y = simd.load(sums, (pair - first) * STRIP + c - left, LANES)
                            at = tokens[pair] * width + c
                            total = simd.fma(share, y, simd.load(out, at, right - c))
                            simd.store(out, at, total, right - c)
                    first = end


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: PackedWeight,
    up: PackedWeight,
    down: PackedWeight,
) -> Tensor:
    workers = threads()
    used, bounds, tokens, shares = _sort_pairs(array(ids), array(weights), gate.count)
    gate_x = gate.input(x)
    up_x = gate_x if up.rounding is gate.rounding else up.input(x)
    hidden = np.empty((len(tokens), gate.outputs), np.float32)
    out = np.zeros((len(x), down.outputs), np.float32)
    _activate(
        gate_x,
        up_x,
        tokens * x.shape[1],
        used,
        bounds,
        gate.strips,
        up.strips,
        hidden,
        workers,
        np.zeros(1, np.int64),
    )
    hidden = down.input(torch.from_numpy(hidden))
    starts = np.arange(0, hidden.size, gate.outputs)
    tickets = np.zeros(1, np.int64)
    _combine(hidden, starts, used, bounds, tokens, shares, down.strips, out, workers, tickets)
    return torch.from_numpy(out)
