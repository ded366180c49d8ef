"""The search among each group's neighbouring scales. `reference/quantize.py` defines the choice.

Sixteen groups are tried at once, one to a lane, so that no error is summed across lanes.
"""

import numpy as np
from numba import types

from lowroll.formats import Element
from lowroll.formats.scheme import SEARCH_CAP, SEARCH_GRID
from lowroll.kernels.cpu import encodings, simd
from lowroll.kernels.cpu.emit import F32, I8, I32, LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import E4M3, E4M3_DECODED, E8M0, ENCODINGS, FP32, PLAIN
from lowroll.kernels.cpu.jit import Array, helper


@operation(types.none)
def _transpose_groups(encoding: Value, row: Value, at: Value, side: Value, out: Value) -> None:
    """Set out[j, g] to the magnitude of value j of group g, for LANES groups from `at` on."""
    for candidate in PLAIN.values():
        with encoding.equals(candidate).when():
            groups = [simd.load_as(candidate, row, at + side * g) for g in range(LANES)]
            for j, column in enumerate(simd.transposed(groups)):
                out.at(j * LANES, F32).write(simd.larger_magnitude(column.like(0), column))


@operation(VECTOR)
def _neighbours(scales: Value, step: Value, kind: Value) -> Value:
    """Return the scales whose codes are `step` away from those of `scales`."""

    def moved(codes: Value, least: int, most: int) -> Value:
        codes = codes + step.convert("trunc", I32).broadcast()
        clamped = simd.minimum(simd.maximum(codes, codes.like(least)), codes.like(most))
        return clamped.convert("trunc", I8)

    e4m3 = moved(encodings.encode(scales, Element.E4M3).convert("zext", I32), 1, 126)
    e8m0 = moved(scales.convert("bitcast", I32) >> 23, 0, 254)
    is_e4m3 = kind.equals(E4M3)
    return is_e4m3.select(ENCODINGS[E4M3].decode(e4m3) * E4M3_DECODED, ENCODINGS[E8M0].decode(e8m0))


@operation(VECTOR)
def _squared_error(columns: Value, side: Value, divisors: Value) -> Value:
    """Sum each group's squared rounding error under these divisors, in units of its scale."""
    divisors = divisors.equals(0).select(divisors.like(1), divisors)
    total = divisors.like(0).variable()
    with (side / LANES).times() as part:
        for j in range(LANES):
            ratio = simd.load_as(FP32, columns, (part * LANES + j) * LANES) / divisors
            ratio = (ratio < SEARCH_CAP).select(ratio, SEARCH_CAP)
            miss = ratio - encodings.nearest_magnitude(ratio, Element.E2M1)
            total.set(total.get() + (miss * miss + SEARCH_GRID - SEARCH_GRID))
    return total.get()


@operation(VECTOR)
def _if_less(a: Value, b: Value, chosen: Value, otherwise: Value) -> Value:
    return (a < b).select(chosen, otherwise)


@helper
def search_scales(
    encoding: int,
    row: Array,
    side: int,
    scales: Array,
    count: int,
    kind: int,
    overall: np.float32,
    steps: Array,
    columns: Array,
) -> None:
    """Give a padded row's groups their best scales. `columns` is room for LANES groups."""
    factor = simd.splat(overall if kind == E4M3 else 1.0)
    for first in range(0, count, LANES):
        for left in range(0, side, LANES):
            _transpose_groups(encoding, row, first * side + left, side, columns[left * LANES :])
        usual = best = simd.load(scales, first, count - first)
        least = simd.splat(np.inf)
        for step in steps:
            tried = _neighbours(usual, step, kind)
            growth = tried / usual
            error = _squared_error(columns, side, tried * factor) * growth * growth
            best, least = _if_less(error, least, tried, best), _if_less(error, least, error, least)
        simd.store(scales, first, best, count - first)
