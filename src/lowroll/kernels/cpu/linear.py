"""Activations times one packed matrix."""

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, helper, kernel
from lowroll.kernels.cpu.packing import Operand, PackedWeight, opened
from lowroll.kernels.cpu.rounding import coded
from lowroll.kernels.cpu.strips import ROWS, Strips, multiply_strip, room_for_sums
from lowroll.kernels.cpu.threads import each
from lowroll.kernels.cpu.tile import STRIP


@helper
def chunks_of(rows: int) -> int:
    return (rows + ROWS - 1) // ROWS


@helper
def _multiply(item: int, x: Array, numbers: Array, weight: Strips, out: Array) -> None:
    """One strip, for one chunk of rows."""
    rows, outputs, sums = len(out), weight.outputs, room_for_sums(item)
    chunk, strip = divmod(item, weight.matrices * weight.strips)
    first, end = chunk * rows // chunks_of(rows), (chunk + 1) * rows // chunks_of(rows)
    matrix, left = strip // weight.strips, strip % weight.strips * STRIP
    multiply_strip(weight, strip, strip + 1, x[matrix:], numbers[first:], end - first, sums)
    for row in range(first, end):
        origin = (row * weight.matrices + matrix) * outputs + left
        for c in range(0, min(STRIP, outputs - left), LANES):
            total = simd.load(sums, (row - first) * STRIP + c, LANES)
            simd.store(out, origin + c, total, outputs - left - c)


@helper
def product(x: Array, weight: Strips) -> Array:
    """Of a `coded` input, in which each token has a row for each matrix."""
    numbers = np.empty(len(x) // weight.matrices, np.int64)
    for token in range(len(numbers)):
        numbers[token] = token * weight.matrices
    out = np.empty((len(numbers), weight.matrices * weight.outputs), np.float32)
    items = chunks_of(len(out)) * weight.matrices * weight.strips
    each(_multiply, items, (x, numbers, weight, out))
    return out


@kernel
def project(x: Array, operand: Operand) -> Array:
    weight, inputs = opened(operand)
    return product(coded(x, inputs), weight)


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    values = array(x)
    assert values.shape[1] == weight.strips.matrices * weight.strips.inputs
    assert values.dtype == np.float32
    weight.show(values)
    parts = values.reshape(len(values) * weight.strips.matrices, weight.strips.inputs)
    return torch.from_numpy(project(parts, weight.operand))
