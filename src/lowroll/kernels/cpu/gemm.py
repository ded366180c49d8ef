"""The matmul of rows with one panel of a packed weight, compiled once for each `WeightKind`."""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from lowroll.kernels.cpu import simd, tile
from lowroll.kernels.cpu.emit import CACHE_LINE, F32, I8, I16, I64, LANES, Value, operation
from lowroll.kernels.cpu.encodings import ENCODINGS
from lowroll.kernels.cpu.jit import routine
from lowroll.kernels.cpu.tile import BLOCK_K, LEAD, PANEL, SPAN, InputRows, WeightBlock

MAX_ROWS = 48
"""The most rows multiplied at once: their inputs stay in L2, and their sums in L1."""


class WeightKind(NamedTuple):
    """A way to store weights. A weight is its code × its factor × its own scale, if it has one.

    Attributes:
        encoding: the codes' encoding.
        scale_type: the scales' encoding, if each output has its own.
        group: the inputs within a block that share a scale.
        quantized_x: whether the input is quantized, and so comes as codes and scales.
    """

    encoding: int
    scale_type: int | None = None
    group: int = BLOCK_K
    quantized_x: bool = False


class WeightView(NamedTuple):
    """A packed weight as a kernel sees it. Panels are numbered through the whole stack.

    Attributes:
        multiply: the address of the routine for its `WeightKind`. It must come first.
        data: the address of [E, panels, K, PANEL]. 4-bit codes are [E, panels, K/2, PANEL], with
            two inputs in a byte. Outputs past N are zero.
        factors: the address of fp32 [E × panels, K / BLOCK_K], which a panel's outputs share.
        scales: the address of [E, panels, groups, PANEL].
        inputs: K.
        outputs: N.
        panels: the number of panels in one matrix.
        matrices: E.
    """

    multiply: int
    data: int
    factors: int
    scales: int
    inputs: int
    outputs: int
    panels: int
    matrices: int


def _codes_at(kind: WeightKind, weight: Any, panel: Value, k: Value) -> Value:
    pitch = PANEL * ENCODINGS[kind.encoding].bits // 8
    return weight.data.pointer().at((panel * weight.inputs + k) * pitch, I8)


def _scales_at(kind: WeightKind, weight: Any, panel: Value, k: Value) -> Value:
    assert kind.scale_type is not None
    first = panel if kind.group == BLOCK_K else (panel * weight.inputs + k) / kind.group
    return weight.scales.pointer().at(first * PANEL, ENCODINGS[kind.scale_type].element)


def _block(kind: WeightKind, weight: Any, panel: Value, k: Value) -> WeightBlock:
    """Locate the block that begins at input k, and compute all that multiplies its codes."""
    depth = simd.minimum(weight.inputs - k, k.like(BLOCK_K))
    blocks = (weight.inputs + (BLOCK_K - 1)) / BLOCK_K
    factor = simd.splat_at(weight.factors.pointer(), panel * blocks + k / BLOCK_K)
    scales = k.stack(F32, BLOCK_K // kind.group * PANEL)
    with ((depth + (kind.group - 1)) / kind.group).times() as g:
        for left in range(0, PANEL, LANES):
            at = g * PANEL + left
            scale = factor
            if kind.scale_type is not None:
                scale *= simd.load_as(kind.scale_type, _scales_at(kind, weight, panel, k), at)
            scales.at(at, F32).write(scale)
    halves = k.stack(I16, (BLOCK_K + LEAD * ENCODINGS[kind.encoding].per_element) * PANEL)
    return WeightBlock(_codes_at(kind, weight, panel, k), depth, scales, halves)


def _read_arguments(arguments: Value, count: int) -> tuple[Any, list[Value]]:
    """Read a weight's fields from a routine's arguments, and `count` more numbers."""
    size = len(WeightView._fields)
    values: Any = [arguments.at(i, I64).read(I64) for i in range(size + count)]
    return WeightView(*values[:size]), values[size:]


def _call(address: Value, weight: Value, *rest: Value) -> None:
    """Call a routine, with its arguments in an array of int64."""
    values = [*weight.parts(), *(value.address() for value in rest)]
    arguments = weight.stack(I64, len(values))
    for i, value in enumerate(values):
        arguments.at(i, I64).write(value)
    address.call_address(arguments)


def _emit_matmul(kind: WeightKind, arguments: Value) -> None:
    """Emit the routine behind `multiply_panel`."""
    weight, (panel, next_panel, x, indices, count, sums) = _read_arguments(arguments, 6)
    x, indices, sums = x.pointer(), indices.pointer(), sums.pointer()
    blocks = (weight.inputs + (BLOCK_K - 1)) / BLOCK_K
    span, pitch = (SPAN, blocks * SPAN) if kind.quantized_x else (BLOCK_K, weight.inputs)
    with (count * (PANEL // LANES)).times() as i:
        sums.at(i * LANES, F32).write(i.constant(F32, 0))
    with blocks.times() as number:
        k = number * BLOCK_K
        has_more = k + BLOCK_K < weight.inputs
        upcoming = has_more.select(panel, next_panel), has_more.select(k + BLOCK_K, 0)
        if kind.scale_type is not None:
            size = BLOCK_K // kind.group * PANEL * ENCODINGS[kind.scale_type].bits // 8
            for line in range(0, size, CACHE_LINE):
                simd.prefetch(_scales_at(kind, weight, *upcoming).at(line, I8))
        block = _block(kind, weight, panel, k)
        ahead = _codes_at(kind, weight, *upcoming)
        rows = InputRows(x.at(number * span, F32), pitch, indices, count)
        tile.multiply_block(kind.encoding, kind.group, kind.quantized_x, block, rows, sums, ahead)


def _emit_decoding(kind: WeightKind, arguments: Value) -> None:
    """Emit the routine behind `decode_block`."""
    weight, (panel, k, out, stride) = _read_arguments(arguments, 4)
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


@functools.cache
def gemm_routine(kind: WeightKind, decodes: bool = False) -> Any:
    """Compile the routine that `multiply_panel` calls, or the one that `decode_block` does."""
    emit = _emit_decoding if decodes else _emit_matmul

    @operation(types.none)
    def specialized(arguments: Value) -> None:
        emit(kind, arguments)

    return routine(specialized, "_".join([emit.__name__, *map(str, kind)]))


@operation(types.none)
def multiply_panel(
    weight: Value, panel: Value, next_panel: Value, x: Value, rows: Value, count: Value, sums: Value
) -> None:
    """Compute sums[r, :PANEL] = x[rows[r]] @ one panel, for r below `count`.

    Towards the end, `next_panel` is prefetched.
    """
    _call(weight.parts()[0], weight, panel, next_panel, x, rows, count, sums)


@operation(types.none)
def decode_block(
    address: Value, weight: Value, panel: Value, k: Value, out: Value, at: Value, stride: Value
) -> None:
    """Write the values of the block that begins at input k, as rows `stride` apart from `at`."""
    _call(address, weight, panel, k, out.at(at, F32), stride)


@operation(types.CPointer(types.float32))
def alloc_sums(anchor: Value) -> Value:
    """Allocate [MAX_ROWS, PANEL] on the stack. Any number will do for an argument."""
    return anchor.stack(F32, MAX_ROWS * PANEL)
