"""The gradient of a matmul's input: rows of dy times a packed matrix, summed over its outputs.

A square of weights is decoded and transposed in the cache, and then goes through the forward
pass's tile as fp32. So no matrix is ever decoded whole.
"""

from typing import Any

import numpy as np

from lowroll.kernels.cpu import simd, tile
from lowroll.kernels.cpu.emit import CACHE_LINE, F32, I8, I64, LANES, Value
from lowroll.kernels.cpu.encodings import FP32
from lowroll.kernels.cpu.jit import Array, helper, kernel, routine
from lowroll.kernels.cpu.panels import BLOCK_K, PANEL, WeightView
from lowroll.kernels.cpu.routines import call_routine, read_arguments, run_routine
from lowroll.kernels.cpu.threads import parallel_for
from lowroll.kernels.cpu.tile import InputRows, WeightBlock
from lowroll.kernels.cpu.transpose import transposer

_MOST_ROWS = 384  # of a work item, whose sums stay in L2
_RUN = 6  # the rows that are multiplied while the next are prefetched
_HALVES = BLOCK_K // PANEL


def _emit_item(arguments: Value) -> None:
    """Emit sums[half, r, :] = dy[r] @ the half of the weights' inputs from k on, for each half."""
    size = len(WeightView._fields)
    values: Any = read_arguments(arguments, size + 7)
    weight: Any = WeightView(*values[:size])
    decode, transpose, matrix, k, dy, count, sums = values[size:]
    dy, sums = dy.pointer(), sums.pointer()
    decoded, transposed = k.stack(F32, BLOCK_K * BLOCK_K), k.stack(F32, BLOCK_K * PANEL)
    ones, indices = k.stack(F32, PANEL), k.stack(I64, _RUN)
    for c in range(0, PANEL, LANES):
        ones.at(c, F32).write(k.constant(F32, 1))
    for r in range(_RUN):
        indices.at(r, I64).write(k.like(r))
    for array, length in ((sums, count * BLOCK_K), (decoded, k.like(BLOCK_K * BLOCK_K))):
        with (length / LANES).times() as i:
            array.at(i * LANES, F32).write(k.constant(F32, 0))
    width = simd.minimum(weight.inputs - k, k.like(BLOCK_K))
    with weight.outputs.ceil_div(BLOCK_K).times() as number:
        first = number * BLOCK_K
        depth = simd.minimum(weight.outputs - first, k.like(BLOCK_K))
        with depth.ceil_div(PANEL).times() as part:
            panel = matrix * weight.panels + number * _HALVES + part
            call_routine(decode, *weight, panel, k, decoded.at(part * PANEL, F32), k.like(BLOCK_K))
        with width.ceil_div(PANEL).times() as half:
            source = decoded.at(half * (PANEL * BLOCK_K), F32)
            sides = k.like(PANEL), k.like(PANEL), k.like(BLOCK_K)
            call_routine(transpose, source, k.like(BLOCK_K), transposed, *sides)
            block = WeightBlock(transposed.at(0, I8), depth, ones, ones)
            with count.ceil_div(_RUN).times() as run:
                x = dy.at(run * _RUN * weight.outputs + first, F32)
                for r in range(_RUN, 2 * _RUN):
                    for line in range(0, BLOCK_K, CACHE_LINE // 4):
                        simd.prefetch(x.at(weight.outputs * r + line, F32))
                height = simd.minimum(count - run * _RUN, k.like(_RUN))
                rows = InputRows(x, weight.outputs, indices, height)
                out = sums.at((half * count + run * _RUN) * PANEL, F32)
                tile.multiply_block(FP32, BLOCK_K, False, block, rows, out, transposed)


@helper
def _item(
    item: int, routines: tuple[int, ...], view: tuple[int, ...], matrix: int, dy: Array, out: Array
) -> None:
    """Compute one block of inputs' gradients, for some rows."""
    weight = WeightView(*view)
    slab, block = divmod(item, (weight.inputs + BLOCK_K - 1) // BLOCK_K)
    slabs = (len(dy) + _MOST_ROWS - 1) // _MOST_ROWS
    first, end = slab * len(dy) // slabs, (slab + 1) * len(dy) // slabs
    k, count = block * BLOCK_K, end - first
    sums = np.empty(count * BLOCK_K + LANES, np.float32)
    sums = sums[-np.int64(sums.ctypes.data) % CACHE_LINE // 4 :]
    run_routine(routines[0], (*view, routines[1], routines[2], matrix, k, dy[first:], count, sums))
    for row in range(count):
        for c in range(0, min(BLOCK_K, weight.inputs - k), LANES):
            total = simd.load(sums, (c // PANEL * count + row) * PANEL + c % PANEL, LANES)
            simd.store(out, (first + row) * weight.inputs + k + c, total, weight.inputs - k - c)


@kernel
def _multiply(routines: tuple[int, ...], view: tuple[int, ...], matrix: int, dy: Array) -> Array:
    weight = WeightView(*view)
    out = np.empty((len(dy), weight.inputs), np.float32)
    items = (len(dy) + _MOST_ROWS - 1) // _MOST_ROWS * ((weight.inputs + BLOCK_K - 1) // BLOCK_K)
    parallel_for(_item, items, (routines, view, matrix, dy, out))
    return out


def multiply_transposed(dy: Array, weight: WeightView, decode: int, matrix: int) -> Array:
    """Compute dy [T, N] @ one matrix [N, K] of a stack, whose blocks the routine `decode` reads."""
    assert dy.shape[1] == weight.outputs
    assert dy.dtype == np.float32
    return _multiply((routine(_emit_item), decode, transposer(4)), tuple(weight), matrix, dy)
