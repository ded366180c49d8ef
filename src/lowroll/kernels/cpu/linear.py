"""The matmul of activations with a packed weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.activations import quantize_input
from lowroll.kernels.cpu.adapters import AdapterView, expand, shrink_slices
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.gemm import MAX_ROWS, alloc_sums, multiply_panel
from lowroll.kernels.cpu.jit import Array, array, helper, kernel
from lowroll.kernels.cpu.operands import Operand, unpack
from lowroll.kernels.cpu.panels import PANEL, WeightView
from lowroll.kernels.cpu.threads import parallel_for

Matmul = tuple[Array, WeightView, Array, AdapterView, Array]
"""What `quantize_input` gave and the weight, what `shrink` gave and the adapter, and the output."""


@helper
def num_chunks(rows: int) -> int:
    """Count the chunks of at most MAX_ROWS that these rows are multiplied in."""
    return (rows + MAX_ROWS - 1) // MAX_ROWS


@helper
def multiply_chunk(item: int, indices: Array, matmul: Matmul) -> None:
    """Multiply one chunk of rows by one panel."""
    x, weight, inner, adapter, out = matmul
    rows = len(out)
    outputs = weight.outputs
    sums = alloc_sums(item)
    chunk, panel = divmod(item, weight.matrices * weight.panels)
    first, end = chunk * rows // num_chunks(rows), (chunk + 1) * rows // num_chunks(rows)
    matrix = panel // weight.panels
    left = panel % weight.panels * PANEL
    multiply_panel(weight, panel, panel + 1, x[matrix:], indices[first:], end - first, sums)
    expand(adapter, outputs, panel, panel + 1, inner, matrix * rows + first, end - first, sums)
    for row in range(first, end):
        origin = (row * weight.matrices + matrix) * outputs + left
        for c in range(0, min(PANEL, outputs - left), LANES):
            total = simd.load(sums, (row - first) * PANEL + c, LANES)
            simd.store(out, origin + c, total, outputs - left - c)


@helper
def first_rows(tokens: int, rows_each: int) -> Array:
    """List each token's first row of an input."""
    indices = np.empty(tokens, np.int64)
    for token in range(tokens):
        indices[token] = token * rows_each
    return indices


@helper
def prepare_matmul(x: Array, quantized: Array, operand: Operand) -> Matmul:
    """Allocate the output for an input in which each token has a row for each matrix."""
    weight, _, adapter = unpack(operand)
    out = np.empty((len(x) // weight.matrices, weight.matrices * weight.outputs), np.float32)
    return quantized, weight, shrink_slices(x, weight.matrices, adapter), adapter, out


@kernel
def project(x: Array, operand: Operand) -> Array:
    """Quantize the input if the weight asks for that, and multiply."""
    weight, inputs, _ = unpack(operand)
    matmul = prepare_matmul(x, quantize_input(x, inputs), operand)
    out = matmul[-1]
    items = num_chunks(len(out)) * weight.matrices * weight.panels
    parallel_for(multiply_chunk, items, (first_rows(len(out), weight.matrices), matmul))
    return out


def linear(x: Tensor, weight: Any) -> Tensor:
    values = array(x)
    assert values.shape[1] == weight.view.matrices * weight.view.inputs
    assert values.dtype == np.float32
    weight.observe(values)
    parts = values.reshape(len(values) * weight.view.matrices, weight.view.inputs)
    return torch.from_numpy(project(parts, weight.operand))


def linears(x: Tensor, weights: Sequence[Any]) -> list[Tensor]:
    return [linear(x, weight) for weight in weights]
