"""The matmul of rows with one panel of a packed weight, compiled once for each `WeightKind`."""

from typing import Any

from llvmlite import ir
from numba import types

from lowroll.kernels.cpu import integer_tile, simd, tile
from lowroll.kernels.cpu.emit import CACHE_LINE, F32, I8, I16, I64, LANES, Value, operation
from lowroll.kernels.cpu.encodings import ENCODINGS
from lowroll.kernels.cpu.integer_dot import WORD
from lowroll.kernels.cpu.panels import (
    BLOCK_K,
    PANEL,
    WeightKind,
    WeightView,
    codes_at,
    factor_at,
    scales_at,
)
from lowroll.kernels.cpu.routines import call_routine, read_arguments
from lowroll.kernels.cpu.tile import LEAD, SPAN, InputRows, WeightBlock

MAX_ROWS = 48
"""The most rows multiplied at once: their inputs stay in L2, and their sums in L1."""


def row_words(kind: WeightKind, width: Any) -> Any:
    """Count the words in a row of input, as this kind of weight takes it."""
    if kind.inputs is None:
        return width
    side, words = (BLOCK_K, SPAN)
    if kind.has_integer_sums:
        side, words = kind.record, integer_tile.record_words(kind)
    return (width + (side - 1)) // side * words


def _out_of_words(kind: WeightKind, words: Value, depth: Value) -> Value:
    """Copy a block to the stack, with a byte for each output in turn, as floats are multiplied."""
    block = depth.stack(I8, (BLOCK_K + LEAD) * PANEL)
    with (depth * kind.bits).ceil_div(8 * WORD).times() as step:
        for left in range(0, PANEL, LANES):
            stored = words.at((step * PANEL + left) * WORD, I8).read(
                ir.VectorType(I8, WORD * LANES)
            )
            for byte in range(WORD):
                row = stored.shuffle(list(range(byte, stored.lanes, WORD)))
                block.at((step * WORD + byte) * PANEL + left, I8).write(row)
    return block


def _block(kind: WeightKind, weight: Any, panel: Value, k: Value) -> WeightBlock:
    """Locate the block that begins at input k, and compute all that multiplies its codes."""
    depth = simd.minimum(weight.inputs - k, k.like(BLOCK_K))
    factor = factor_at(weight, panel, k).read(F32).broadcast()
    scales = k.stack(F32, BLOCK_K // kind.group * PANEL)
    with depth.ceil_div(kind.group).times() as g:
        for left in range(0, PANEL, LANES):
            scale = factor
            if kind.scale_type is not None:
                own = scales_at(kind, weight, panel, k + g * kind.group)
                scale *= simd.load_as(kind.scale_type, own, left)
            scales.at(g * PANEL + left, F32).write(scale)
    halves = k.stack(I16, (BLOCK_K + LEAD * ENCODINGS[kind.encoding].per_element) * PANEL)
    codes = codes_at(kind, weight, panel, k)
    codes = _out_of_words(kind, codes, depth) if kind.in_words else codes
    return WeightBlock(codes, depth, scales, halves)


def _read_weight(arguments: Value, count: int) -> tuple[Any, list[Value]]:
    """Read a weight's fields from a routine's arguments, and `count` more numbers."""
    size = len(WeightView._fields)
    values: Any = read_arguments(arguments, size + count)
    return WeightView(*values[:size]), values[size:]


def emit_matmul(kind: WeightKind, arguments: Value) -> None:
    """Emit the routine behind `multiply_panel`."""
    weight, (panel, next_panel, x, indices, count, sums) = _read_weight(arguments, 6)
    x, indices, sums = x.pointer(), indices.pointer(), sums.pointer()
    rows = InputRows(x, row_words(kind, weight.inputs), indices, count)
    with (count * (PANEL // LANES)).times() as i:
        sums.at(i * LANES, F32).write(i.constant(F32, 0))
    if kind.has_integer_sums:
        starts = x.stack(I64, MAX_ROWS)
        with count.times() as r:
            starts.at(r, I64).write(rows.start(r).address())
        integer_tile.multiply_panel(kind, weight, (panel, next_panel), starts, count, sums)
        return
    quantized_x = kind.inputs is not None
    with weight.inputs.ceil_div(BLOCK_K).times() as number:
        k = number * BLOCK_K
        has_more = k + BLOCK_K < weight.inputs
        upcoming = has_more.select(panel, next_panel), has_more.select(k + BLOCK_K, 0)
        if kind.scale_type is not None:
            size = BLOCK_K // kind.group * PANEL * ENCODINGS[kind.scale_type].bits // 8
            for line in range(0, size, CACHE_LINE):
                simd.prefetch(scales_at(kind, weight, *upcoming).at(line, I8))
        block = _block(kind, weight, panel, k)
        ahead = codes_at(kind, weight, *upcoming)
        inputs = rows._replace(x=x.at(number * (SPAN if quantized_x else BLOCK_K), F32))
        tile.multiply_block(kind.encoding, kind.group, quantized_x, block, inputs, sums, ahead)


def emit_decoding(kind: WeightKind, arguments: Value) -> None:
    """Emit the routine behind `decode_block`."""
    weight, (panel, k, out, stride) = _read_weight(arguments, 4)
    block = _block(kind, weight, panel, k)
    encoding = ENCODINGS[kind.encoding]
    with (block.depth / encoding.per_element).times() as step:
        for left in range(0, PANEL, LANES):
            at = block.weights.at(step * PANEL + left, encoding.element)
            stored = at.read(ir.VectorType(encoding.element, LANES))
            for j, codes in enumerate(encoding.decode_all(stored)):
                row = step * encoding.per_element + j
                scale = simd.load(block.scales, row / kind.group * PANEL + left, k.like(LANES))
                out.pointer().at(row * stride + left, F32).write(codes * scale)


@operation(types.none)
def multiply_panel(
    weight: Value, panel: Value, next_panel: Value, x: Value, rows: Value, count: Value, sums: Value
) -> None:
    """Compute sums[r, :PANEL] = x[rows[r]] @ one panel, for r below `count`.

    Towards the end, `next_panel` is prefetched.
    """
    call_routine(weight.parts()[0], *weight.parts(), panel, next_panel, x, rows, count, sums)


@operation(types.none)
def decode_block(
    address: Value, weight: Value, panel: Value, k: Value, out: Value, at: Value, stride: Value
) -> None:
    """Write the values of the block that begins at input k, as rows `stride` apart from `at`."""
    call_routine(address, *weight.parts(), panel, k, out.at(at, F32), stride)


@operation(types.CPointer(types.float32))
def alloc_sums(anchor: Value) -> Value:
    """Allocate [MAX_ROWS, PANEL] on the stack. Any number will do for an argument."""
    return anchor.stack(F32, MAX_ROWS * PANEL)
