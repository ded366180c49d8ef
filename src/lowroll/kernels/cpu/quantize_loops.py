"""The quantizers' inner loops, each over one row of the input in any of its encodings."""

import inspect
from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba import types

from lowroll.formats import Element
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I8, LANES, Value, call_outlined, int16_lanes, operation
from lowroll.kernels.cpu.encodings import ENCODINGS, PLAIN, encode

# How many values further on a row of groups fetches while it is read.
_AHEAD = 2048


def _row_operation(emit: Callable[..., None]) -> Callable[..., None]:
    """Make an operation of a loop over a row, which is emitted once for each plain encoding.

    Kernels pass the encoding at run time, and the row as an array and an index into it. So
    `emit(encoding, row, ...)` is called as `(encoding, data, at, ...)`.
    """

    def dispatch(encoding: Value, data: Value, at: Value, *rest: Value) -> None:
        for candidate in PLAIN.values():
            with encoding.equals(candidate).when():
                row = data.at(at, ENCODINGS[candidate].element)
                call_outlined(f"{emit.__name__}.{candidate}", partial(emit, candidate), row, *rest)

    # Numba takes no *rest, so it is shown the loop's own parameters.
    first, row, *rest = inspect.signature(emit).parameters.values()
    vars(dispatch)["__signature__"] = inspect.Signature([first, row, row.replace(name="at"), *rest])
    return operation(types.none)(dispatch)


@_row_operation
def row_maxima(
    encoding: int, row: Value, count: Value, stride: Value, side: Value, largest: Value
) -> None:
    """Fold one row into a running vector of maxima for each block, without decoding it."""
    element = ENCODINGS[encoding].element
    with ((count + side - 1) / side).times() as block:
        slot = largest.at(block * LANES, F32)
        running = slot.read(ir.VectorType(element, LANES)).variable()

        def visit(raw: Value, offset: Value, lanes: Value) -> None:
            running.set(simd.larger_magnitude(running.get(), raw))

        left = block * side
        simd.sweep(row.at(left * stride, element), simd.minimum(side, count - left), stride, visit)
        slot.write(running.get())


@_row_operation
def row_codes(
    encoding: int,
    row: Value,
    count: Value,
    stride: Value,
    side: Value,
    scales: Value,
    codes: Value,
    ahead: Value,
) -> None:
    """Encode one row, and meanwhile fetch the one that lies `ahead` elements further on."""
    kind = ENCODINGS[encoding]
    with ((count + side - 1) / side).times() as block:
        left = block * side
        scale = simd.splat_at(scales, block)

        def visit(raw: Value, offset: Value, lanes: Value) -> None:
            simd.prefetch(row.at(ahead + left + offset, kind.element))
            encoded = encode(raw, Element.E4M3, encoding, scale.shuffle([0] * raw.lanes))
            simd.scatter(codes, left + offset, encoded, lanes, lanes.like(1))

        start = row.at(left * stride, kind.element)
        simd.sweep(start, simd.minimum(side, count - left), stride, visit, int16_lanes(row))


@_row_operation
def group_maxima(
    encoding: int, row: Value, count: Value, stride: Value, side: Value, copy: Value, maxima: Value
) -> None:
    """Copy one row, padded, and find the maxima of its groups of one or two vectors."""
    kind = ENCODINGS[encoding]
    vector = ir.VectorType(kind.element, LANES)

    def visit(raw: Value, offset: Value, lanes: Value) -> None:
        simd.prefetch(row.at(offset + _AHEAD, kind.element))
        copy.at(offset, kind.element).write(raw)

    simd.sweep(row, count, stride, visit)
    with ((count / side + (LANES - 1)) / LANES).times() as i:
        groups = []
        for group in range(LANES):
            start = (i * LANES + group) * side
            a, b = (copy.at(at, kind.element).read(vector) for at in (start, start + side - LANES))
            groups.append(simd.larger_magnitude(simd.larger_magnitude(a.like(0), a), b))
        maxima.at(i * LANES, F32).write(kind.decode(simd.max_magnitudes(groups)))


@_row_operation
def group_codes(
    encoding: int, row: Value, count: Value, side: Value, divisors: Value, bits: Value, codes: Value
) -> None:
    """Encode a row that `group_maxima` copied, to codes of so many `bits`."""
    kind = ENCODINGS[encoding]
    shift = side / LANES - 1

    def write(element: Element, first: Value, run: int) -> None:
        raw = row.at(first * LANES, kind.element).read(ir.VectorType(kind.element, run))
        low, high = (simd.splat_at(divisors, first + v >> shift) for v in (0, run // LANES - 1))
        divisor = low.shuffle([lane // LANES * LANES for lane in range(0, run, 2)] * 2, high)
        target = codes.at(first * (LANES * element.bits // 8), I8)
        target.write(encode(raw, element, encoding, divisor))

    run = int16_lanes(row)
    for element in (Element.E4M3, Element.E2M1):
        with bits.equals(element.bits).when():
            with (count / run).times() as i:
                write(element, i * (run // LANES), run)
            with (count > count / run * run).when():
                write(element, count / LANES - 1, LANES)


@operation(types.float32)
def block_maximum(encoding: Value, largest: Value, block: Value) -> Value:
    """Reduce one block's vector of maxima from `row_maxima` to a number."""
    vector = largest.constant(F32, 0).variable()
    for candidate in PLAIN.values():
        with encoding.equals(candidate).when():
            vector.set(simd.load_as(candidate, largest.at(block * LANES, F32), block.like(0)))
    return simd.max_magnitude(vector.get())
