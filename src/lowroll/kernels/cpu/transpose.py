"""Transposing between rows [count, N, K] and panels [count, panels, K, PANEL].

A kernel does the whole squares of LANES × LANES, and torch does the edges.
"""

import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import I8, I16, I32, LANES, Value, operation
from lowroll.kernels.cpu.jit import Array, parallel
from lowroll.kernels.cpu.tile import PANEL

# Inputs packed at a time. What they fill of a panel stays in L1 until all its rows have come.
_RUN = 128


def _emit_squares(
    element: ir.IntType, squares: int, source: Value, stride: Value, target: Value, step: Value
) -> None:
    vector = ir.VectorType(element, squares * LANES)
    rows = [source.at(stride * r, element).read(vector) for r in range(LANES)]
    for k, columns in enumerate(simd.transposed(rows)):
        for left in range(0, squares * LANES, LANES):
            column = columns.shuffle(list(range(left, left + LANES)))
            target.at(step * (left + k), element).write(column)


@operation(types.none)
def _transpose_band(
    size: Value, width: Value, source: Value, stride: Value, target: Value, step: Value
) -> None:
    """Transpose the whole squares of LANES rows. An element has `size` bytes."""
    count = width / LANES
    for element in (I8, I16, I32):
        with size.equals(element.width // 8).when():
            done = count.like(0)
            for squares in (2, 1) if element is I8 else (1,):  # two of bytes fill a register
                with ((count - done) / squares).times() as i:
                    left = (done + i * squares) * LANES
                    at, to = source.at(left, element), target.at(left * step, element)
                    _emit_squares(element, squares, at, stride, to, step)
                done = count / squares * squares


@parallel
def _transpose_squares(
    item: int, plain: Array, panels: Array, shape: tuple[int, int], size: int, packs: bool
) -> None:
    """Transpose one panel's whole squares: into the panel if it `packs`, or else out of it."""
    rows, columns = shape
    across = (shape[0] + PANEL - 1) // PANEL
    matrix, panel = divmod(item, across)
    height = min(PANEL, rows - panel * PANEL)
    top = (matrix * rows + panel * PANEL) * columns
    own = panels[(matrix * across + panel) * columns * PANEL * size :]
    if packs:
        for k in range(0, columns, _RUN):
            width = min(_RUN, columns - k)
            for r in range(0, height - LANES + 1, LANES):
                at, to = (top + r * columns + k) * size, (k * PANEL + r) * size
                _transpose_band(size, width, plain[at:], columns, own[to:], PANEL)
    else:
        for k in range(0, columns - LANES + 1, LANES):
            at, to = k * PANEL * size, (top + k) * size
            _transpose_band(size, height, own[at:], PANEL, plain[to:], columns)


def _transpose(plain: Tensor, panels: Tensor, packs: bool) -> None:
    count, rows, columns = plain.shape
    a, b = (tensor.view(-1).view(torch.uint8).numpy() for tensor in (plain, panels))
    _transpose_squares(count * panels.shape[1], a, b, (rows, columns), plain.itemsize, packs)


def write_panels(panels: Tensor, source: Tensor) -> None:
    """Pack matrices into panels."""
    _, rows, columns = source.shape
    source = source.to(panels.dtype).contiguous()
    _transpose(source, panels, packs=True)
    if rest := columns % LANES:
        edge = F.pad(source[..., -rest:], (0, 0, 0, -rows % PANEL))
        panels[:, :, -rest:] = edge.unflatten(1, (-1, PANEL)).mT
    if rest := rows % LANES:
        left = (rows - rest) % PANEL
        panels[:, -1, :, left : left + rest] = source[:, -rest:].mT


def read_panels(panels: Tensor, rows: int) -> Tensor:
    """Unpack panels into matrices of so many rows."""
    count, across, columns, _ = panels.shape
    plain = panels.new_empty(count, across * PANEL, columns)
    _transpose(plain, panels, packs=False)
    if rest := columns % LANES:
        plain[..., -rest:] = panels[:, :, -rest:].mT.flatten(1, 2)
    return plain[:, :rows]
