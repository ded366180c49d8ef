"""Transposing between rows [count, N, K] and panels [count, panels, K, PANEL]."""

import torch
from llvmlite import ir
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import I8, LANES, Value
from lowroll.kernels.cpu.jit import Array, parallel, routine
from lowroll.kernels.cpu.panels import PANEL
from lowroll.kernels.cpu.routines import read_arguments, run_routine

# Columns taken at a time. What they fill of a panel stays in L1 until all its rows have come.
_RUN = 64


def _emit_squares(
    element: ir.IntType, squares: int, source: Value, stride: Value, target: Value, step: Value
) -> None:
    vector = ir.VectorType(element, squares * LANES)
    rows = [source.at(stride * r, element).read(vector) for r in range(LANES)]
    for k, columns in enumerate(simd.transposed(rows)):
        for left in range(0, squares * LANES, LANES):
            column = columns.shuffle(list(range(left, left + LANES)))
            target.at(step * (left + k), element).write(column)


def _emit_transpose(size: int, arguments: Value) -> None:
    """Emit target[c × step + r] = source[r × stride + c], for elements of `size` bytes."""
    source, stride, target, step, rows, columns = read_arguments(arguments, 6)
    element = ir.IntType(8 * size)

    def places(r: Value, c: Value) -> tuple[Value, Value]:
        return source.pointer().at(r * stride + c, element), target.pointer().at(
            c * step + r, element
        )

    squares = 2 if element is I8 else 1  # two of bytes fill a register
    width = squares * LANES
    whole = columns / width * width
    with whole.ceil_div(_RUN).times() as run:
        count = simd.minimum(whole - run * _RUN, run.like(_RUN)) / width
        with (rows / LANES).times() as band, count.times() as i:
            at, to = places(band * LANES, run * _RUN + i * width)
            _emit_squares(element, squares, at, stride, to, step)
    with rows.times() as r:
        done = (r < rows / LANES * LANES).select(whole, 0)
        with (columns - done).times() as i:
            at, to = places(r, done + i)
            to.write(at.read(element))


def transposer(size: int) -> int:
    """Return the routine that takes (source, stride, target, step, rows, columns)."""
    return routine(_emit_transpose, size)


@parallel
def _transpose_panel(
    item: int, address: int, plain: Array, panels: Array, size: int, packs: bool
) -> None:
    """Transpose one panel: into it if it `packs`, or else out of it. The arrays hold bytes."""
    matrix, panel = divmod(item, panels.shape[1])
    height, columns = min(PANEL, plain.shape[1] - panel * PANEL), plain.shape[2] // size
    rows, own = plain[matrix, panel * PANEL], panels[matrix, panel]
    if packs:
        run_routine(address, (rows, columns, own, PANEL, height, columns))
    else:
        run_routine(address, (own, PANEL, rows, columns, columns, height))


def _transpose(plain: Tensor, panels: Tensor, packs: bool) -> None:
    if plain.numel():
        size, items = panels.itemsize, len(panels) * panels.shape[1]
        arrays = (
            each.view(-1).view(torch.uint8).numpy().reshape(*each.shape[:2], -1)
            for each in (plain, panels)
        )
        _transpose_panel(items, transposer(size), *arrays, size, packs)


def write_panels(panels: Tensor, source: Tensor) -> None:
    """Pack the bytes of matrices into panels, whose type says how many stay together."""
    _transpose(source.contiguous(), panels, packs=True)


def read_panels(panels: Tensor, rows: int) -> Tensor:
    """Unpack panels into matrices of so many rows."""
    plain = panels.new_empty(len(panels), rows, panels.shape[2])
    _transpose(plain, panels, packs=False)
    return plain
