"""The search among each group's neighbouring scales. `reference/quantize.py` defines the choice.

Sixteen groups are tried at once, one to a lane, so that no error is summed across lanes.
"""

import math

from lowroll.formats import Element, Scheme
from lowroll.formats.scheme import SEARCH_CAP, SEARCH_GRID, SEARCH_STEPS
from lowroll.kernels.cpu import encodings, simd
from lowroll.kernels.cpu.emit import F32, I8, I32, I64, LANES, Value
from lowroll.kernels.cpu.encodings import CODED, DECODED, ENCODINGS, FP32
from lowroll.kernels.cpu.scales import stored_scales, to_divisors


def _transposed_magnitudes(encoding: int, groups: Value, side: int) -> Value:
    """Set [j, g] of a new array to the magnitude of value j of group g, for LANES groups."""
    out = groups.stack(F32, side * LANES)
    for left in range(0, side, LANES):
        rows = [simd.load_as(encoding, groups, side * g + left) for g in range(LANES)]
        for j, column in enumerate(simd.transposed(rows)):
            out.at((left + j) * LANES, F32).write(simd.larger_magnitude(column.like(0), column))
    return out


def _neighbours(scales: Value, step: Value, scheme: Scheme) -> Value:
    """Return the scales whose codes are `step` away from those of `scales`."""
    least, most = (0, 254) if scheme.is_mx else (1, 126)
    codes = stored_scales(scales, scheme).convert("zext", I32) + step.broadcast()
    clamped = simd.minimum(simd.maximum(codes, codes.like(least)), codes.like(most))
    decoded = ENCODINGS[CODED[scheme.scale_type]].decode(clamped.convert("trunc", I8))
    return decoded * DECODED.get(scheme.scale_type, 1)


def _squared_error(columns: Value, side: int, divisors: Value) -> Value:
    """Sum each group's squared rounding error under these divisors, in units of its scale."""
    total = divisors.like(0).variable()
    with columns.wrap(I64(side)).times() as j:
        ratio = simd.load_as(FP32, columns, j * LANES) / divisors
        ratio = (ratio < SEARCH_CAP).select(ratio, SEARCH_CAP)
        miss = ratio - encodings.nearest_magnitude(ratio, Element.E2M1)
        total.set(total.get() + (miss * miss + SEARCH_GRID - SEARCH_GRID))
    return total.get()


def search_scales(
    scheme: Scheme, encoding: int, groups: Value, usual: Value, overall: Value
) -> Value:
    """Find the best scales of the LANES groups at this address, which have these usual ones."""
    side = scheme.block_of((1, 1))[1]
    columns = _transposed_magnitudes(encoding, groups, side)
    listed = SEARCH_STEPS[scheme.scale_type]
    steps = groups.stack(I32, len(listed))
    for i, step in enumerate(listed):
        steps.at(i, I32).write(steps.wrap(I32(step)))
    best, least = usual.variable(), usual.like(math.inf).variable()
    with steps.wrap(I64(len(listed))).times() as turn:
        tried = _neighbours(usual, steps.at(turn, I32).read(I32), scheme)
        growth = tried / usual
        error = _squared_error(columns, side, to_divisors(tried, scheme, overall)) * growth * growth
        is_better = error < least.get()
        best.set(is_better.select(tried, best.get()))
        least.set(is_better.select(error, least.get()))
    return best.get()
