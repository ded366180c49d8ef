"""The vector operations that kernels are written in.

Memory is addressed by an array and a flat index into its data, counted in elements. Nothing here
checks bounds. Vectors also take `+`, `-`, `*` and `/`.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types

from lowroll.kernels.cpu.emit import F32, I8, I32, LANES, VECTOR, Value, operation, vector_operator
from lowroll.kernels.cpu.encodings import ENCODINGS
from lowroll.kernels.interface import GELU_CUBIC, GELU_LINEAR

for _operator in (operator.add, operator.sub, operator.mul, operator.truediv):
    vector_operator(_operator)


def _gather(start: Value, element: Any, count: Value, stride: Value) -> Value:
    """Read up to LANES elements, `stride` apart, and pad them with zeros."""
    result = start.constant(element, 0).variable()
    whole = (count >= LANES) & stride.equals(1)
    with start.builder.if_else(whole.ir, likely=True) as (at_once, one_by_one):
        with at_once:
            result.set(start.read(ir.VectorType(element, LANES)))
        with one_by_one, minimum(count, count.like(LANES)).times() as lane:
            item = start.at(lane * stride, element).read(element)
            result.set(item.wrap(item.builder.insert_element(result.get().ir, item.ir, lane.ir)))
    return result.get()


def scatter(array: Value, index: Value, vector: Value, count: Value, stride: Value) -> None:
    """Write up to `count` of a vector's elements, `stride` apart."""
    start = array.at(index, vector.element)
    whole = (count >= vector.lanes) & stride.equals(1)
    with start.builder.if_else(whole.ir, likely=True) as (at_once, one_by_one):
        with at_once:
            start.write(vector)
        with one_by_one, minimum(count, count.like(vector.lanes)).times() as lane:
            item = vector.wrap(vector.builder.extract_element(vector.ir, lane.ir))
            start.at(lane * stride, vector.element).write(item)


def load_as(encoding: int, array: Value, index: Value | int) -> Value:
    """Read a whole vector in this encoding, and decode it to fp32."""
    kind = ENCODINGS[encoding]
    return kind.decode(array.at(index, kind.element).read(ir.VectorType(kind.element, LANES)))


@operation(VECTOR)
def load(array: Value, index: Value, count: Value) -> Value:
    """Read fp32 values. If `count` is below LANES only that many are read, and the rest are 0."""
    return _gather(array.at(index, F32), F32, count, count.like(1))


def sweep(
    start: Value,
    count: Value,
    stride: Value,
    visit: Callable[[Value, Value, Value], None],
    run: int = LANES,
) -> None:
    """Emit a loop over `count` elements, `stride` apart, with no test inside its fast part.

    `visit` gets each vector undecoded, its offset, and how many of its lanes count. In the fast
    part, a vector has `run` lanes.
    """
    element = start.ir.type.pointee
    whole = stride.equals(1).select(count / run, 0)
    with whole.times() as i:
        raw = start.at(i * run, element).read(ir.VectorType(element, run))
        visit(raw, i * run, count.like(run))
    with ((count - whole * run + (LANES - 1)) / LANES).times() as i:
        offset = whole * run + i * LANES
        raw = _gather(start.at(offset * stride, element), element, count - offset, stride)
        visit(raw, offset, count - offset)


def tiles(count: Value, side: int) -> Iterator[list[Value]]:
    """Emit a loop over `count` indices, `side` at a time. The last tile repeats the last index."""
    with count.ceil_div(side).times() as tile:
        yield [minimum(tile * side + i, count - 1) for i in range(side)]


def prefetch(address: Value, level: int = 2) -> None:
    """Ask for a cache line in L2 or L1. Any address will do: a wrong one is ignored."""
    address.at(0, I8).call("llvm.prefetch.p0", ir.VoidType(), I32(0), I32(4 - level), I32(1))


@operation(types.none)
def store(array: Value, index: Value, vector: Value, count: Value) -> None:
    """Write the vector, or only its first `count` lanes."""
    scatter(array, index, vector, count, count.like(1))


@operation(VECTOR)
def splat(scalar: Value) -> Value:
    return scalar.broadcast()


@operation(VECTOR)
def splat_at(array: Value, index: Value | int) -> Value:
    return array.at(index, F32).read(F32).broadcast()


@operation(VECTOR)
def fma(a: Value, b: Value, c: Value) -> Value:
    """Compute a × b + c, rounded once, also on a CPU with no such instruction."""
    return a.fma(b, c)


def minimum(a: Value, b: Value) -> Value:
    return (a < b).select(a, b)


@operation(VECTOR)
def maximum(a: Value, b: Value) -> Value:
    return (a > b).select(a, b)


@operation(VECTOR)
def larger_magnitude(a: Value, b: Value) -> Value:
    """Compute max(a, |b|) for a ≥ 0, by bits. So NaN is the largest, and any encoding will do."""
    integer = I32 if a.element == F32 else a.element
    magnitude = b.convert("bitcast", integer) & (2 ** (integer.width - 1) - 1)
    return maximum(a.convert("bitcast", integer), magnitude).convert("bitcast", a.element)


@operation(VECTOR)
def keep_lanes(vector: Value, first: Value, end: Value, filler: Value) -> Value:
    """Keep the lanes from `first` up to `end`, and put `filler` in the others."""
    lanes = vector.wrap(ir.Constant(ir.VectorType(I32, LANES), list(range(LANES))))
    low, high = (bound.convert("trunc", I32).broadcast() for bound in (first, end))
    return ((lanes >= low) & (lanes < high)).select(vector, filler.broadcast())


@operation(VECTOR)
def keep_at_least(vector: Value, keys: Value, threshold: Value) -> Value:
    """Zero the lanes whose key is below the threshold. A NaN key is not."""
    return (keys < threshold).select(vector.like(0), vector)


def _fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce the lanes by halving: one fixed order."""
    half = LANES // 2
    while half:
        vector = combine(vector, vector.shuffle([lane ^ half for lane in range(LANES)]))
        half //= 2
    return vector.lane(0)


@operation(types.float32)
def sum_lanes(vector: Value) -> Value:
    return _fold(vector, operator.add)


@operation(types.float32)
def max_lane(vector: Value) -> Value:
    return _fold(vector, maximum)


@operation(types.float32)
def max_magnitude(vector: Value) -> Value:
    return _fold(vector, larger_magnitude)


def group_maxima(encoding: int, starts: list[Value], side: int) -> Value:
    """Find the largest magnitudes of the LANES groups of `side` values at these addresses."""
    kind = ENCODINGS[encoding]
    vectors = []
    for start in starts:
        largest = start.constant(kind.element, 0)
        for at in range(0, side, LANES):
            largest = larger_magnitude(largest, start.at(at, kind.element).read(largest.ir.type))
        vectors.append(largest)
    while half := len(vectors) // 2:
        low = [lane + (LANES - half) * bool(lane & half) for lane in range(LANES)]
        high = [lane + half for lane in low]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [larger_magnitude(a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
    return kind.decode(vectors[0])


def transposed(vectors: list[Value]) -> list[Value]:
    """Transpose the square that LANES vectors hold, or each of several that lie side by side."""
    half = LANES // 2
    width = vectors[0].lanes
    zipped = [i - i % LANES + i % LANES // 2 + width * (i % 2) for i in range(width)]
    masks = zipped, [lane + half for lane in zipped]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(mask, b) for a, b in pairs for mask in masks]
    return vectors


@operation(VECTOR)
def exp(x: Value) -> Value:
    """Compute e^x to about one ulp. It is exactly 0 below -87, and capped at e^88."""
    clamped = (x > 88.0).select(x.like(88.0), (x < -87.0).select(x.like(-87.0), x))
    # Adding 1.5 × 2^23 rounds to a whole number n, which is left in the low bits.
    shifted = fma(clamped, 1 / math.log(2), 1.5 * 2**23)
    n = shifted - 1.5 * 2**23
    coarse_ln2 = 355 / 512  # few enough bits that its product with n is exact
    rest = fma(n, coarse_ln2 - math.log(2), fma(n, -coarse_ln2, clamped))
    series = x.like(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = fma(series, rest, 1 / math.factorial(power))
    two_to_n = ((shifted.convert("bitcast", I32) + 127) << 23).convert("bitcast", F32)
    return (x < -87.0).select(x.like(0), series * two_to_n)


@operation(VECTOR)
def silu(x: Value, alpha: Value) -> Value:
    """Compute x × sigmoid(alpha × x)."""
    return x / (exp(x.like(0) - x * alpha) + 1.0)


@operation(VECTOR)
def gelu_tanh(x: Value) -> Value:
    return silu(x, fma(x * x, GELU_CUBIC, GELU_LINEAR))


@operation(VECTOR)
def tanh(x: Value) -> Value:
    """Compute tanh. Near 0, where e^2x - 1 would cancel, it is Lambert's continued fraction."""
    square = x * x
    fraction = fma(square + 105.0, square, 945.0) / fma(fma(square, 15.0, 420.0), square, 945.0)
    return (square < 0.5).select(x * fraction, x.like(1) - x.like(2) / (exp(x + x) + 1.0))


@operation(VECTOR)
def clamp(x: Value, low: Value, high: Value) -> Value:
    """Clamp each lane. NaN stays NaN."""
    return maximum(low.broadcast(), minimum(high.broadcast(), x))
