"""Computing scales from the largest magnitudes of blocks, for weights and activations alike."""

import math

from lowroll.formats import Element, Scheme
from lowroll.kernels.cpu import encodings, simd
from lowroll.kernels.cpu.emit import I8, I32, Value
from lowroll.kernels.cpu.encodings import E8M0, ENCODINGS

_UPWARDS = 2**23 - 1


def one_for_zero(scale: Value) -> Value:
    return scale.equals(0).select(scale.like(1), scale)


def _power_of_two(scale: Value, round_up: int, lower: int = 0) -> Value:
    """Add `round_up` to the fraction before it is dropped, and take `lower` from the exponent."""
    exponent = ((scale.convert("bitcast", I32) + round_up) >> 23) - lower
    return ENCODINGS[E8M0].decode(simd.maximum(exponent, exponent.like(0)).convert("trunc", I8))


def _finite_scales(maxima: Value, scheme: Scheme, overall: Value) -> Value:
    element, rule = scheme.element, scheme.scale_rule
    if scheme.is_mx and rule == "rceil":
        return _power_of_two(maxima / element.largest, _UPWARDS)
    if scheme.is_mx:
        half_step = 0 if rule == "floor" else 2 ** (22 - element.fraction_bits)
        return _power_of_two(maxima, half_step, int(math.log2(element.largest)))
    if scheme.has_global_scale:
        scale = one_for_zero(maxima / (overall * element.largest))
        return encodings.nearest(simd.maximum(scale, scale.like(2.0**-9)), Element.E4M3)
    scale = maxima / element.largest
    if scheme.is_per_tensor:
        scale = overall.equals(0).select(scale, overall)
    if scheme.scale_type is Element.BF16:
        scale = encodings.nearest_bf16(scale)
    scale = one_for_zero(scale)
    return _power_of_two(scale, _UPWARDS) if rule == "ue8m0" else scale


def find_scales(maxima: Value, scheme: Scheme, overall: Value) -> Value:
    """Turn a vector of largest magnitudes into scales; NaN where they are not finite.

    `overall` is the global scale, or the scale itself if a whole matrix has one, or else 0.
    """
    return (maxima < math.inf).select(_finite_scales(maxima, scheme, overall), math.nan)


def to_divisors(scales: Value, scheme: Scheme, overall: Value) -> Value:
    """Turn scales into what each block's values are divided by.

    Where that underflows, the values are all but zero too, and are divided by 1.
    """
    return one_for_zero(scales * overall) if scheme.has_global_scale else scales


def stored_scales(scales: Value, scheme: Scheme) -> Value:
    """Encode scales in their own type."""
    if scheme.is_mx:
        return (scales.convert("bitcast", I32) >> 23).convert("trunc", I8)
    if scheme.has_global_scale:
        return scales.equals(scales).select(encodings.encode(scales, Element.E4M3), 0x7F)
    return encodings.encode_bf16(scales) if scheme.scale_type is Element.BF16 else scales
