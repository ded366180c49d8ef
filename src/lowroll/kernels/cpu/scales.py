"""Computing scales from the largest magnitudes of blocks, for weights and activations alike."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import types

from lowroll.formats import Element, Scheme
from lowroll.kernels.cpu import encodings, simd
from lowroll.kernels.cpu.emit import I8, I32, LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import CODED, E4M3, E8M0, ENCODINGS
from lowroll.kernels.cpu.jit import Array, helper

_FRACTION = 2**23 - 1


class Recipe(NamedTuple):
    """A scheme as a kernel sees it.

    A scale begins as its block's largest magnitude over `divisor`. Where it is a power of two,
    `round_up` is added to its fraction before that is dropped, and `lower` is taken from its
    exponent.
    """

    element: int
    scale_type: int
    divisor: float
    power_of_two: bool
    round_up: int
    lower: int


@functools.cache
def recipe_for(scheme: Scheme) -> Recipe:
    element, rule = scheme.element, scheme.scale_rule
    kinds = CODED[element], CODED[scheme.scale_type]
    if scheme.is_mx and rule != "rceil":
        half_step = 0 if rule == "floor" else 2 ** (22 - element.fraction_bits)
        return Recipe(*kinds, 1.0, True, half_step, int(math.log2(element.largest)))
    return Recipe(*kinds, element.largest, rule in ("ue8m0", "rceil"), _FRACTION, 0)


@operation(VECTOR)
def _one_for_zero(scale: Value) -> Value:
    return scale.equals(0).select(scale.like(1), scale)


@operation(VECTOR)
def _power_of_two(scale: Value, round_up: Value, lower: Value) -> Value:
    up, down = (number.convert("trunc", I32).broadcast() for number in (round_up, lower))
    exponent = ((scale.convert("bitcast", I32) + up) >> 23) - down
    return ENCODINGS[E8M0].decode(simd.maximum(exponent, exponent.like(0)).convert("trunc", I8))


@operation(VECTOR)
def _nearest_e4m3(scale: Value) -> Value:
    return encodings.nearest(simd.maximum(scale, scale.like(2.0**-9)), Element.E4M3)


@operation(VECTOR)
def _nan_unless_finite(scale: Value, maxima: Value) -> Value:
    return (maxima < math.inf).select(scale, math.nan)


@helper
def find_scales(scales: Array, count: int, recipe: Recipe, overall: np.float32) -> None:
    """Turn the first `count` largest magnitudes into scales; NaN where they are not finite.

    `overall` is the global scale, or the scale itself if a whole matrix has one, or else 0.
    """
    for i in range(0, count, LANES):
        maxima = simd.load(scales, i, count - i)
        if recipe.scale_type == E4M3:
            divisor = simd.splat(recipe.divisor) * simd.splat(overall)
            scale = _nearest_e4m3(_one_for_zero(maxima / divisor))
        else:
            scale = simd.splat(overall) if overall else maxima / simd.splat(recipe.divisor)
            if recipe.scale_type != E8M0:
                scale = _one_for_zero(scale)
            if recipe.power_of_two:
                scale = _power_of_two(scale, recipe.round_up, recipe.lower)
        simd.store(scales, i, _nan_unless_finite(scale, maxima), count - i)


@helper
def to_divisors(scales: Array, count: int, recipe: Recipe, overall: np.float32) -> None:
    """Turn scales into what each block's values are divided by.

    Where that underflows, the values are all but zero too, and are divided by 1.
    """
    factor = simd.splat(overall if recipe.scale_type == E4M3 else 1.0)
    for i in range(0, count, LANES):
        simd.store(scales, i, _one_for_zero(simd.load(scales, i, count - i) * factor), count - i)


@operation(types.none)
def store_scales(array: Value, index: Value, scales: Value, count: Value, kind: Value) -> None:
    """Store up to LANES scales as bytes of E4M3 or E8M0."""
    e4m3 = scales.equals(scales).select(encodings.encode(scales, Element.E4M3), 0x7F)
    e8m0 = (scales.convert("bitcast", I32) >> 23).convert("trunc", I8)
    simd.scatter(array, index, kind.equals(E4M3).select(e4m3, e8m0), count, count.like(1))
