"""Rows of input times one strip of a packed weight: compiled once for each way to store one."""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import CACHE_LINE, F32, I8, I16, I64, LANES, Value, operation
from lowroll.kernels.cpu.encodings import ENCODINGS
from lowroll.kernels.cpu.jit import routine
from lowroll.kernels.cpu.tile import DEPTH, LEAD, SPAN, STRIP, Block, Rows, multiply_block

ROWS = 48
"""The most rows multiplied at once: their inputs stay in L2, and their sums in L1."""


class Kind(NamedTuple):
    """How weights are stored. A weight is its code × its factor × its own scale, if it has one.

    Attributes:
        encoding: that of the codes.
        scale_type: that of the scales, if each output has its own.
        group: the inputs within a block that share a scale.
        is_coded: whether the input is rounded, and so comes as codes and scales.
    """

    encoding: int
    scale_type: int | None = None
    group: int = DEPTH
    is_coded: bool = False


class Strips(NamedTuple):
    """A packed weight as a kernel sees it. Strips are numbered through the whole stack.

    Attributes:
        multiply: the address of the routine for its `Kind`.
        data: that of [E, strips, K, STRIP]; for 4-bit codes [E, strips, K/2, STRIP], two inputs in
            a byte. Outputs past N are zero.
        factors: that of fp32 [E × strips, blocks of DEPTH inputs], which a strip's outputs share.
        scales: that of [E, strips, groups, STRIP].
        inputs: K.
        outputs: N.
        strips: those of one matrix.
        matrices: E.
    """

    multiply: int
    data: int
    factors: int
    scales: int
    inputs: int
    outputs: int
    strips: int
    matrices: int


def _fields(weight: Value) -> Any:
    return Strips(*weight.parts())  # type: ignore[arg-type]


def _codes_at(kind: Kind, weight: Any, strip: Value, k: Value) -> Value:
    pitch = STRIP * ENCODINGS[kind.encoding].bits // 8
    return weight.data.pointer().at((strip * weight.inputs + k) * pitch, I8)


def _scales_at(kind: Kind, weight: Any, strip: Value, k: Value) -> Value:
    assert kind.scale_type is not None
    first = strip if kind.group == DEPTH else (strip * weight.inputs + k) / kind.group
    return weight.scales.pointer().at(first * STRIP, ENCODINGS[kind.scale_type].element)


def _block(kind: Kind, weight: Any, strip: Value, k: Value) -> Block:
    """The one that begins at input k, with all that multiplies its decoded codes."""
    depth = simd.minimum(weight.inputs - k, k.like(DEPTH))
    blocks = (weight.inputs + (DEPTH - 1)) / DEPTH
    factor = simd.splat_at(weight.factors.pointer(), strip * blocks + k / DEPTH)
    scales = k.stack(F32, DEPTH // kind.group * STRIP)
    with ((depth + (kind.group - 1)) / kind.group).times() as g:
        for left in range(0, STRIP, LANES):
            at, scale = g * STRIP + left, factor
            if kind.scale_type is not None:
                scale *= simd.load_as(kind.scale_type, _scales_at(kind, weight, strip, k), at)
            scales.at(at, F32).write(scale)
    halves = k.stack(I16, (DEPTH + LEAD * ENCODINGS[kind.encoding].together) * STRIP)
    return Block(_codes_at(kind, weight, strip, k), depth, scales, halves)


def _read(arguments: Value, count: int) -> tuple[Any, list[Value]]:
    """A weight's fields, and so many more numbers."""
    size = len(Strips._fields)
    values: Any = [arguments.at(i, I64).read(I64) for i in range(size + count)]
    return Strips(*values[:size]), values[size:]


def _call(address: Value, weight: Value, *rest: Value) -> None:
    values = [*_fields(weight), *(value.address() for value in rest)]
    arguments = weight.stack(I64, len(values))
    for i, value in enumerate(values):
        arguments.at(i, I64).write(value)
    address.call_there(arguments)


def _emit_product(kind: Kind, arguments: Value) -> None:
    weight, (strip, following, x, numbers, count, sums) = _read(arguments, 6)
    x, numbers, sums = x.pointer(), numbers.pointer(), sums.pointer()
    blocks = (weight.inputs + (DEPTH - 1)) / DEPTH
    span, pitch = (SPAN, blocks * SPAN) if kind.is_coded else (DEPTH, weight.inputs)
    with (count * (STRIP // LANES)).times() as i:
        sums.at(i * LANES, F32).write(i.constant(F32, 0))
    with blocks.times() as number:
        k = number * DEPTH
        goes_on = k + DEPTH < weight.inputs
        coming = goes_on.select(strip, following), goes_on.select(k + DEPTH, 0)
        if kind.scale_type is not None:
            size = DEPTH // kind.group * STRIP * ENCODINGS[kind.scale_type].bits // 8
            for line in range(0, size, CACHE_LINE):
                simd.prefetch(_scales_at(kind, weight, *coming).at(line, I8))
        block, ahead = _block(kind, weight, strip, k), _codes_at(kind, weight, *coming)
        rows = Rows(x.at(number * span, F32), pitch, numbers, count)
        multiply_block(kind.encoding, kind.group, kind.is_coded, block, rows, sums, ahead)


def _emit_decoding(kind: Kind, arguments: Value) -> None:
    weight, (strip, k, out, stride) = _read(arguments, 4)
    block, encoding = _block(kind, weight, strip, k), ENCODINGS[kind.encoding]
    with (block.depth / encoding.together).times() as step:
        for left in range(0, STRIP, LANES):
            at = block.weights.at(step * STRIP + left, encoding.element)
            stored = at.read(ir.VectorType(encoding.element, LANES))
            for j, codes in enumerate(encoding.decode_all(stored)):
                row = step * encoding.together + j
                scale = simd.load(block.scales, row / kind.group * STRIP + left, k.like(LANES))
                out.pointer().at(row * stride + left, F32).write(codes * scale)


@functools.cache
def routine_for(kind: Kind, decodes: bool = False) -> Any:
    """What `multiply_strip` calls, or `decode_block`."""
    emit = _emit_decoding if decodes else _emit_product

    @operation(types.none)
    def special(arguments: Value) -> None:
        emit(kind, arguments)

    return routine(special, "_".join([emit.__name__, *map(str, kind)]))


@operation(types.none)
def multiply_strip(
    weight: Value,
    strip: Value,
    following: Value,
    x: Value,
    rows: Value,
    count: Value,
    sums: Value,
) -> None:
    """sums[r, :STRIP] = x[rows[r]] @ one strip, for r below `count`.

    Towards the end, the `following` strip is prefetched.
    """
    _call(_fields(weight).multiply, weight, strip, following, x, rows, count, sums)


@operation(types.none)
def decode_block(
    address: Value, weight: Value, strip: Value, k: Value, out: Value, at: Value, stride: Value
) -> None:
    """Write the values of the block that begins at input k, as rows `stride` apart from `at`."""
    _call(address, weight, strip, k, out.at(at, F32), stride)


@operation(types.CPointer(types.float32))
def room_for_sums(anchor: Value) -> Value:
    """[ROWS, STRIP] on the stack. Any number will do for an argument."""
    return anchor.stack(F32, ROWS * STRIP)
