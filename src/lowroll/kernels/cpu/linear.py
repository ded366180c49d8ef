"""Activations times one packed matrix."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, helper, kernel, threads
from lowroll.kernels.cpu.packing import PackedWeight, Strips
from lowroll.kernels.cpu.tile import DEPTH, STRIP, multiply_block

ROWS = 48
"""The most rows multiplied at once: their inputs stay in L2, and their sums in L1."""


@helper
def row_chunk(first: int, end: int) -> int:
    """How many of the rows from `first` to `end` to take next, so that chunks come out even."""
    return (end - first) // ((end - first + ROWS - 1) // ROWS)


@helper
def multiply_strip(
    x: Array,
    starts: Array,
    weight: Strips,
    strip: int,
    next_strip: int,
    scratch: Array,
    sums: Array,
) -> None:
    """sums[r] = (the row of `x` that begins at starts[r]) @ one strip of the weight.

    Strips are numbered through the whole stack. `next_strip` is the one to prefetch at the end.
    """
    data, scales, encoding, inputs = weight
    for i in range(0, len(starts) * STRIP, LANES):
        simd.store(sums, i, simd.splat(0.0), LANES)
    for block in range(scales.shape[2]):
        k = block * DEPTH
        offset = (strip * inputs + k) * STRIP
        following = offset + DEPTH * STRIP if k + DEPTH < inputs else next_strip * inputs * STRIP
        scale = scales.flat[strip * scales.shape[2] + block]
        depth = min(DEPTH, inputs - k)
        multiply_block(
            x,
            starts,
            len(starts),
            k,
            depth,
            encoding,
            data,
            offset,
            following,
            scale,
            scratch,
            sums,
        )


@kernel(parallel=True)
def _linear(
    x: Array, starts: Array, weight: Strips, out: Array, workers: int, tickets: Array
) -> None:
    """A ticket is one strip for one chunk of rows."""
    rows, outputs = out.shape
    strips, chunks = weight.scales.shape[1], (rows + ROWS - 1) // ROWS
    for _ in prange(workers):
        scratch, sums = np.empty(DEPTH * STRIP, np.int16), np.empty(ROWS * STRIP, np.float32)
        while True:
            chunk, strip = divmod(simd.take_ticket(tickets), strips)
            if chunk >= chunks:
                break
            first, end = chunk * rows // chunks, (chunk + 1) * rows // chunks
            multiply_strip(x, starts[first:end], weight, strip, strip + workers, scratch, sums)
            left = strip * STRIP
            for row in range(first, end):
                for c in range(0, min(STRIP, outputs - left), LANES):
                    total = simd.load(sums, (row - first) * STRIP + c, LANES)
                    simd.store(out, row * outputs + left + c, total, outputs - left - c)


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    workers = threads()
    out = np.empty((len(x), weight.outputs), np.float32)
    starts = np.arange(0, x.numel(), x.shape[1])
    _linear(weight.input(x), starts, weight.strips, out, workers, np.zeros(1, np.int64))
    return torch.from_numpy(out)
