"""Activations times one packed matrix."""

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, helper, kernel
from lowroll.kernels.cpu.packing import Operand, PackedWeight, opened
from lowroll.kernels.cpu.rounding import rounded
from lowroll.kernels.cpu.strips import ROWS, Strips, multiply_strip, room_for_sums
from lowroll.kernels.cpu.threads import each
from lowroll.kernels.cpu.tile import STRIP


@helper
def chunks_of(rows: int) -> int:
    return (rows + ROWS - 1) // ROWS


@helper
def _multiply(item: int, x: Array, starts: Array, weight: Strips, out: Array) -> None:
    """One strip, for one chunk of rows."""
    rows, outputs, sums = len(out), weight.outputs, room_for_sums(item)
    chunk, strip = divmod(item, weight.matrices * weight.strips)
    first, end = chunk * rows // chunks_of(rows), (chunk + 1) * rows // chunks_of(rows)
    matrix, left = strip // weight.strips, strip % weight.strips * STRIP
    own = x[0, matrix * weight.inputs :]
    multiply_strip(weight, strip, strip + 1, own, starts[first:], end - first, sums)
    for row in range(first, end):
        origin = (row * weight.matrices + matrix) * outputs + left
        for c in range(0, min(STRIP, outputs - left), LANES):
            total = simd.load(sums, (row - first) * STRIP + c, LANES)
            simd.store(out, origin + c, total, outputs - left - c)


@helper
def product(x: Array, weight: Strips) -> Array:
    """Of an input that is rounded already."""
    starts = np.empty(len(x), np.int64)
    for row in range(len(x)):
        starts[row] = row * x.shape[1]
    out = np.empty((len(x), weight.matrices * weight.outputs), np.float32)
    each(_multiply, chunks_of(len(x)) * weight.matrices * weight.strips, (x, starts, weight, out))
    return out


@kernel
def project(x: Array, operand: Operand) -> Array:
    weight, inputs = opened(operand)
    return product(rounded(x, inputs), weight)


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    values = array(x)
    assert values.shape[1] == weight.strips.matrices * weight.strips.inputs
    assert values.dtype == np.float32
    weight.show(values)
    return torch.from_numpy(project(values, weight.operand))
