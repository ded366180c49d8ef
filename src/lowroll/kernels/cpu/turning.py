"""Between rows [count, N, K] and strips [count, strips, K, STRIP]: squares first, then edges."""

import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import I8, I16, I32, LANES, Value, operation
from lowroll.kernels.cpu.jit import Array, parallel
from lowroll.kernels.cpu.tile import STRIP

# Inputs packed at a time. What they fill of a strip stays in L1 until all its rows have come.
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
def _turn_band(
    size: Value, width: Value, source: Value, stride: Value, target: Value, step: Value
) -> None:
    """LANES rows become columns, as far as they are whole squares. An element has `size` bytes."""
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
def _turn_squares(
    item: int, plain: Array, strips: Array, shape: tuple[int, int], size: int, packs: bool
) -> None:
    (rows, columns), across = shape, (shape[0] + STRIP - 1) // STRIP
    matrix, strip = divmod(item, across)
    height, top = min(STRIP, rows - strip * STRIP), (matrix * rows + strip * STRIP) * columns
    own = strips[(matrix * across + strip) * columns * STRIP * size :]
    if packs:
        for k in range(0, columns, _RUN):
            width = min(_RUN, columns - k)
            for r in range(0, height - LANES + 1, LANES):
                at, to = (top + r * columns + k) * size, (k * STRIP + r) * size
                _turn_band(size, width, plain[at:], columns, own[to:], STRIP)
    else:
        for k in range(0, columns - LANES + 1, LANES):
            _turn_band(
                size, height, own[k * STRIP * size :], STRIP, plain[(top + k) * size :], columns
            )


def _turn(plain: Tensor, strips: Tensor, packs: bool) -> None:
    count, rows, columns = plain.shape
    a, b = (each.view(-1).view(torch.uint8).numpy() for each in (plain, strips))
    _turn_squares(count * strips.shape[1], a, b, (rows, columns), plain.itemsize, packs)


def write_strips(strips: Tensor, source: Tensor) -> None:
    source, (_, rows, columns) = source.to(strips.dtype).contiguous(), source.shape
    _turn(source, strips, packs=True)
    if rest := columns % LANES:
        edge = F.pad(source[..., -rest:], (0, 0, 0, -rows % STRIP))
        strips[:, :, -rest:] = edge.unflatten(1, (-1, STRIP)).mT
    if rest := rows % LANES:
        left = (rows - rest) % STRIP
        strips[:, -1, :, left : left + rest] = source[:, -rest:].mT


def read_strips(strips: Tensor, rows: int) -> Tensor:
    count, across, columns, _ = strips.shape
    plain = strips.new_empty(count, across * STRIP, columns)
    _turn(plain, strips, packs=False)
    if rest := columns % LANES:
        plain[..., -rest:] = strips[:, :, -rest:].mT.flatten(1, 2)
    return plain[:, :rows]
