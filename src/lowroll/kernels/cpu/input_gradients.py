"""The gradient of a matmul's input: rows of dy times a packed matrix, summed over its outputs.

A square of weights is decoded and transposed in the cache, so no matrix is ever decoded whole. A
large matrix is multiplied in 16-bit integers, and any other in fp32.
"""

from typing import Any

import numpy as np

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, LANES, Value
from lowroll.kernels.cpu.float_matmul import aligned_zeros, float_matmul
from lowroll.kernels.cpu.jit import Array, helper, kernel, routine
from lowroll.kernels.cpu.pair_matmul import RECORD, add_products, write_record
from lowroll.kernels.cpu.panels import BLOCK_K, PANEL, WeightView
from lowroll.kernels.cpu.routines import call_routine, read_arguments, run_routine
from lowroll.kernels.cpu.threads import parallel_for
from lowroll.kernels.cpu.transpose import transposer

_MOST_ROWS = 512  # of a work item, whose sums stay in L2
_LEAST_SIDE = 384  # of a matrix that is worth rounding dy for
_HALVES = BLOCK_K // PANEL


def _emit_records(arguments: Value) -> None:
    """Emit the rounding of rows of up to BLOCK_K values each, into consecutive records."""
    source, pitch, rows, count, out = read_arguments(arguments, 5)
    with rows.times() as r:
        write_record(source.pointer().at(r * pitch, F32), count, out.pointer().at(r * RECORD, F32))


def _emit_item(in_records: bool, arguments: Value) -> None:
    """Emit sums[half, r, :] += dy[r] @ the half of the weights' inputs from k on, for each half.

    With `in_records`, dy is [blocks of outputs, `tokens`, RECORD], and `other` rounds weights
    alike. Otherwise it is [tokens, N], and `other` is the matmul.
    """
    size = len(WeightView._fields)
    values: Any = read_arguments(arguments, size + 9)
    weight: Any = WeightView(*values[:size])
    decode, transpose, other, matrix, k, dy, tokens, count, sums = values[size:]
    decoded, transposed = k.stack(F32, BLOCK_K * BLOCK_K), k.stack(F32, BLOCK_K * PANEL)
    records = k.stack(F32, PANEL * RECORD)
    with k.like(BLOCK_K**2 // LANES).times() as i:
        decoded.at(i * LANES, F32).write(k.constant(F32, 0))
    width = simd.minimum(weight.inputs - k, k.like(BLOCK_K))
    one, narrow, wide, record = map(k.like, (1, PANEL, BLOCK_K, RECORD))
    with weight.outputs.ceil_div(BLOCK_K).times() as block:
        depth = simd.minimum(weight.outputs - block * BLOCK_K, wide)
        with depth.ceil_div(PANEL).times() as part:
            panel = matrix * weight.panels + block * _HALVES + part
            call_routine(decode, *weight, panel, k, decoded.at(part * PANEL, F32), wide)
        with width.ceil_div(PANEL).times() as half:
            source = decoded.at(half * (PANEL * BLOCK_K), F32)
            out = sums.pointer().at(half * count * PANEL, F32)
            if in_records:
                call_routine(other, source, wide, narrow, depth, records)
                call_routine(transpose, records, record, transposed, narrow, narrow, record)
                add_products(dy.pointer().at(block * tokens * RECORD, F32), count, transposed, out)
            else:
                call_routine(transpose, source, wide, transposed, narrow, narrow, wide)
                rows = dy.pointer().at(block * BLOCK_K, F32), weight.outputs, one
                call_routine(other, *rows, transposed, narrow, out, narrow, count, depth, narrow)


@helper
def _item(
    item: int, routines: tuple[int, ...], view: tuple[int, ...], matrix: int, dy: Array, out: Array
) -> None:
    """Compute one block of inputs' gradients, for some rows."""
    tokens, inputs = out.shape
    slab, block = divmod(item, (inputs + BLOCK_K - 1) // BLOCK_K)
    slabs = (tokens + _MOST_ROWS - 1) // _MOST_ROWS
    first, end = slab * tokens // slabs, (slab + 1) * tokens // slabs
    k, count = block * BLOCK_K, end - first
    sums = aligned_zeros(count * BLOCK_K)
    own, decode, transpose, other = routines
    run_routine(own, (*view, decode, transpose, other, matrix, k, dy[first:], tokens, count, sums))
    for row in range(count):
        for c in range(0, min(BLOCK_K, inputs - k), LANES):
            total = simd.load(sums, (c // PANEL * count + row) * PANEL + c % PANEL, LANES)
            simd.store(out, (first + row) * inputs + k + c, total, inputs - k - c)


@helper
def _round_block(block: int, address: int, dy: Array, out: Array) -> None:
    tokens, outputs = dy.shape
    count = min(BLOCK_K, outputs - block * BLOCK_K)
    run_routine(address, (dy[0, block * BLOCK_K :], outputs, tokens, count, out[block * tokens :]))


@kernel
def _multiply(
    routines: tuple[int, ...], in_records: bool, view: tuple[int, ...], matrix: int, dy: Array
) -> Array:
    weight = WeightView(*view)
    out = np.empty((len(dy), weight.inputs), np.float32)
    given = dy
    if in_records:
        blocks = (weight.outputs + BLOCK_K - 1) // BLOCK_K
        given = np.empty((blocks * len(dy), RECORD), np.float32)
        parallel_for(_round_block, blocks, (routines[3], dy, given))
    items = (len(dy) + _MOST_ROWS - 1) // _MOST_ROWS * ((weight.inputs + BLOCK_K - 1) // BLOCK_K)
    parallel_for(_item, items, (routines, view, matrix, given, out))
    return out


def multiply_transposed(dy: Array, weight: WeightView, decode: int, matrix: int) -> Array:
    """Compute dy [T, N] @ one matrix [N, K] of a stack, whose blocks the routine `decode` reads."""
    assert dy.shape[1] == weight.outputs
    assert dy.dtype == np.float32
    in_records = min(weight.inputs, weight.outputs) >= _LEAST_SIDE
    other = routine(_emit_records) if in_records else float_matmul()
    routines = routine(_emit_item, in_records), decode, transposer(4), other
    return _multiply(routines, in_records, tuple(weight), matrix, dy)
