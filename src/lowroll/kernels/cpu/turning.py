"""Between rows [count, N, K] and strips [count, strips, K, STRIP]: squares first, then edges."""

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import prange, types
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import I8, I16, I32, LANES, Value, operation
from lowroll.kernels.cpu.jit import Array, kernel, threads
from lowroll.kernels.cpu.tile import STRIP


@operation(types.none)
def _turn_square(
    size: Value, source: Value, at: Value, stride: Value, target: Value, to: Value, step: Value
) -> None:
    """LANES rows of LANES elements of `size` bytes become columns."""
    for element in (I8, I16, I32):
        with size.equals(element.width // 8).when():
            vector = ir.VectorType(element, LANES)
            rows = [source.at(at + stride * r, element).read(vector) for r in range(LANES)]
            for k, column in enumerate(simd.transposed(rows)):
                target.at(to + step * k, element).write(column)


@kernel(parallel=True)
def _turn_squares(
    plain: Array, strips: Array, shape: tuple[int, int, int], size: int, packs: bool
) -> None:
    (count, rows, columns), across = shape, (shape[1] + STRIP - 1) // STRIP
    for item in prange(count * across):
        matrix, strip = divmod(int(np.int64(item)), across)
        for k in range(0, columns - LANES + 1, LANES):
            for r in range(0, min(STRIP, rows - strip * STRIP) - LANES + 1, LANES):
                at = (matrix * rows + strip * STRIP + r) * columns + k
                to = ((matrix * across + strip) * columns + k) * STRIP + r
                if packs:
                    _turn_square(size, plain, at, columns, strips, to, STRIP)
                else:
                    _turn_square(size, strips, to, STRIP, plain, at, columns)


def _turn(plain: Tensor, strips: Tensor, packs: bool) -> None:
    threads()
    count, rows, columns = plain.shape
    a, b = (each.view(-1).view(torch.uint8).numpy() for each in (plain, strips))
    _turn_squares(a, b, (count, rows, columns), plain.itemsize, packs)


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
