"""Activations times one packed matrix."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, helper, kernel, threads
from lowroll.kernels.cpu.packing import PackedWeight, Strips, address_of, unpack_scales
from lowroll.kernels.cpu.rounding import round_alone
from lowroll.kernels.cpu.tile import DEPTH, STRIP, multiply_block

ROWS = 48
"""The most rows multiplied at once: their inputs stay in L2, and their sums in L1."""


@helper
def row_chunk(first: int, end: int) -> int:
    """How many of the rows from `first` to `end` to take next, so that chunks come out even."""
    return (end - first) // ((end - first + ROWS - 1) // ROWS)


@helper
def workspace() -> tuple[Array, Array]:
    """A thread's room for one block of weights in fp16, and for its scales in fp32."""
    return np.empty(DEPTH * STRIP, np.int16), np.empty(DEPTH // LANES * STRIP, np.float32)


@helper
def multiply_strip(
    x: Array,
    starts: Array,
    weight: Strips,
    strip: int,
    following: int,
    scratch: tuple[Array, Array],
    sums: Array,
) -> None:
    """sums[r] = (the row of `x` that begins at starts[r]) @ one strip of the weight.

    Strips are numbered through the whole stack. `following` is the address to prefetch at the end.
    """
    (halves, scales), inputs = scratch, weight.inputs
    for i in range(0, len(starts) * STRIP, LANES):
        simd.store(sums, i, simd.splat(0.0), LANES)
    for k in range(0, inputs, DEPTH):
        offset = (strip * inputs + k) * STRIP
        ahead = address_of(weight, strip, k + DEPTH) if k + DEPTH < inputs else following
        depth = min(DEPTH, inputs - k)
        unpack_scales(weight, strip, k, depth, scales)
        multiply_block(
            x,
            starts,
            len(starts),
            k,
            depth,
            min(depth, weight.group),
            weight.encoding,
            weight.data,
            offset,
            ahead,
            scales,
            halves,
            sums,
        )


@kernel(parallel=True)
def _linear(
    x: Array, starts: Array, weight: Strips, matrices: int, out: Array, workers: int, tickets: Array
) -> None:
    """A ticket is one strip for one chunk of rows."""
    rows, outputs = len(out), out.shape[1] // matrices
    strips, chunks = matrices * weight.strips, (rows + ROWS - 1) // ROWS
    for _ in prange(workers):
        scratch, sums = workspace(), np.empty(ROWS * STRIP, np.float32)
        while True:
            chunk, strip = divmod(simd.take_ticket(tickets), strips)
            if chunk >= chunks:
                break
            first, end = chunk * rows // chunks, (chunk + 1) * rows // chunks
            matrix, left = strip // weight.strips, strip % weight.strips * STRIP
            own = x[matrix * weight.inputs :]
            upcoming = address_of(weight, strip + workers, 0)
            multiply_strip(own, starts[first:end], weight, strip, upcoming, scratch, sums)
            for row in range(first, end):
                origin = (row * matrices + matrix) * outputs + left
                for c in range(0, min(STRIP, outputs - left), LANES):
                    total = simd.load(sums, (row - first) * STRIP + c, LANES)
                    simd.store(out, origin + c, total, outputs - left - c)


def product(values: Array, weight: PackedWeight) -> Array:
    workers, (rows, width) = threads(), values.shape
    assert width == weight.count * weight.strips.inputs
    assert values.dtype == np.float32
    weight.show(values)
    values = round_alone(values, weight.inputs) if weight.rounding else values
    out = np.empty((rows, weight.count * weight.outputs), np.float32)
    starts, tickets = np.arange(0, values.size, width), np.zeros(1, np.int64)
    _linear(values.ravel(), starts, weight.strips, weight.count, out, workers, tickets)
    return out


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    return torch.from_numpy(product(array(x), weight))
