"""The gradient of a matmul's input: rows of dy times a packed matrix, summed over its outputs.

A square of weights is decoded and transposed in the cache, and multiplied as fp32. So no matrix is
ever decoded whole.
"""

from typing import Any

import numpy as np

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, LANES, Value
from lowroll.kernels.cpu.float_matmul import TILE_ROWS, aligned_zeros, float_matmul
from lowroll.kernels.cpu.jit import Array, helper, kernel, routine
from lowroll.kernels.cpu.panels import BLOCK_K, PANEL, WeightView
from lowroll.kernels.cpu.routines import call_routine, read_arguments, run_routine
from lowroll.kernels.cpu.threads import parallel_for
from lowroll.kernels.cpu.transpose import transposer

_MOST_ROWS = 384  # of a work item, whose sums stay in L2
_HALVES = BLOCK_K // PANEL


def _emit_item(arguments: Value) -> None:
    """Emit sums[half, r, :] = dy[r] @ the half of the weights' inputs from k on, for each half."""
    size = len(WeightView._fields)
    values: Any = read_arguments(arguments, size + 8)
    weight: Any = WeightView(*values[:size])
    decode, transpose, matmul, matrix, k, dy, count, sums = values[size:]
    decoded, transposed = k.stack(F32, BLOCK_K * BLOCK_K), k.stack(F32, BLOCK_K * PANEL)
    with k.like(BLOCK_K**2 // LANES).times() as i:
        decoded.at(i * LANES, F32).write(k.constant(F32, 0))
    width = simd.minimum(weight.inputs - k, k.like(BLOCK_K))
    one, narrow, wide = map(k.like, (1, PANEL, BLOCK_K))
    with weight.outputs.ceil_div(BLOCK_K).times() as number:
        first = number * BLOCK_K
        depth = simd.minimum(weight.outputs - first, k.like(BLOCK_K))
        with depth.ceil_div(PANEL).times() as part:
            panel = matrix * weight.panels + number * _HALVES + part
            call_routine(decode, *weight, panel, k, decoded.at(part * PANEL, F32), wide)
        with width.ceil_div(PANEL).times() as half:
            source = decoded.at(half * (PANEL * BLOCK_K), F32)
            call_routine(transpose, source, wide, transposed, narrow, narrow, wide)
            with count.ceil_div(TILE_ROWS).times() as run:
                row = run * TILE_ROWS
                x = dy.pointer().at(row * weight.outputs + first, F32)
                for r in range(TILE_ROWS, 2 * TILE_ROWS):
                    for line in range(0, BLOCK_K, LANES):
                        simd.prefetch(x.at(weight.outputs * r + line, F32))
                out = sums.pointer().at((half * count + row) * PANEL, F32)
                operands = x, weight.outputs, one, transposed, narrow, out, narrow
                height = simd.minimum(count - row, k.like(TILE_ROWS))
                call_routine(matmul, *operands, height, depth, narrow)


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
    sums = aligned_zeros(count * BLOCK_K)
    own, decode, transpose, matmul = routines
    run_routine(own, (*view, decode, transpose, matmul, matrix, k, dy[first:], count, sums))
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
    routines = routine(_emit_item), decode, transposer(4), float_matmul()
    return _multiply(routines, tuple(weight), matrix, dy)
