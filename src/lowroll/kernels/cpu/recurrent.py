"""Layers that carry a state along each sequence: a causal convolution, and a linear recurrence.

Both take one token at a time, in prefill as in decode. A chunked scan would be faster on long
prompts, but its bits would depend on where the chunks begin.
"""

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, optional, parallel
from lowroll.kernels.interface import PagedBatch

_StateIndex = tuple[Array, Array]
"""Each token's position, and its row of the states."""


def _state_index(batch: PagedBatch, states: Tensor) -> _StateIndex:
    assert states.is_contiguous()
    return array(batch.positions), array(batch.states[batch.sequences])


@parallel
def _convolve(
    vector: int,
    x: Array,
    taps: Array,
    bias: Array,
    silu: bool,
    states: Array,
    index: _StateIndex,
    out: Array,
) -> None:
    """Convolve one vector of channels over all tokens."""
    tokens, channels = x.shape
    positions, rows = index
    past = len(taps) - 1
    c = vector * LANES
    count = channels - c
    for token in range(tokens):
        origin = rows[token] * past * channels + c
        newer = simd.load(x, token * channels + c, count)
        total = simd.load(bias, c, count) if len(bias) else simd.splat(0.0)
        for tap in range(past, -1, -1):
            total = simd.fma(newer, simd.load(taps, tap * channels + c, count), total)
            if tap:
                at = origin + (tap - 1) * channels
                older = simd.load(states, at, count) if positions[token] else simd.splat(0.0)
                simd.store(states, at, newer, count)
                newer = older
        result = simd.silu(total, simd.splat(1.0)) if silu else total
        simd.store(out, token * channels + c, result, count)


def convolve(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    states: Tensor,
    batch: PagedBatch,
    silu: bool = True,
) -> Tensor:
    assert states.shape[1:] == (len(taps) - 1, x.shape[1])
    out = np.empty(x.shape, np.float32)
    vectors = -(-x.shape[1] // LANES)
    index = _state_index(batch, states)
    _convolve(vectors, array(x), array(taps), optional(bias), silu, states.numpy(), index, out)
    return torch.from_numpy(out)


@parallel
def _scan(
    item: int,
    queries: Array,
    keys: Array,
    values: Array,
    decays: Array,
    rates: Array,
    delta: bool,
    states: Array,
    index: _StateIndex,
    out: Array,
) -> None:
    """Run the recurrence on one vector of a state's columns, which never meet the others."""
    tokens, heads, width = values.shape
    _, key_heads, depth = keys.shape
    positions, rows = index
    vectors = (width + LANES - 1) // LANES
    head, vector = divmod(item, vectors)
    c = vector * LANES
    zero = simd.splat(0.0)
    count = width - c
    for token in range(tokens):
        origin = (rows[token] * heads + head) * depth * width + c
        own = token * heads + head
        key = (token * key_heads + head // (heads // key_heads)) * depth
        decay = simd.splat_at(decays, own)
        update = simd.load(values, own * width + c, count)
        if positions[token] == 0:
            for d in range(depth):
                simd.store(states, origin + d * width, zero, count)
        if delta:
            recalled = zero
            for d in range(depth):
                held = simd.load(states, origin + d * width, count)
                recalled = simd.fma(held, simd.splat_at(keys, key + d), recalled)
            update = update - recalled * decay
        update = update * simd.splat_at(rates, own)
        result = zero
        for d in range(depth):
            held = simd.load(states, origin + d * width, count) * decay
            held = simd.fma(simd.splat_at(keys, key + d), update, held)
            simd.store(states, origin + d * width, held, count)
            result = simd.fma(simd.splat_at(queries, key + d), held, result)
        simd.store(out, own * width + c, result, count)


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: tuple[Tensor, Tensor],
    delta: bool,
    states: Tensor,
    batch: PagedBatch,
) -> Tensor:
    assert states.shape[1:] == (values.shape[1], keys.shape[2], values.shape[2])
    out = np.empty(values.shape, np.float32)
    inputs = map(array, (queries, keys, values, *gates))
    items = values.shape[1] * -(-values.shape[2] // LANES)
    _scan(items, *inputs, delta, states.numpy(), _state_index(batch, states), out)
    return torch.from_numpy(out)
