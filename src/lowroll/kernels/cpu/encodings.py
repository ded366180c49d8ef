"""Decoding each storage type to vectors of fp32, and encoding those vectors to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from lowroll.formats import Element
from lowroll.kernels.cpu.emit import F16, F32, I8, I16, I32, Value

FP32, BF16, FP16, E4M3, E2M1, E8M0, INT8, INT4 = range(8)
PLAIN = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
CODED = {Element.FP32: FP32, Element.E4M3: E4M3, Element.E2M1: E2M1, Element.E8M0: E8M0}
CODED |= {Element.BF16: BF16, Element.INT8: INT8, Element.INT4: INT4}

# Moved to the same places in an fp16, a code's bits mean a fixed fraction of its value, subnormals
# too. So codes decode to their value divided by these, which callers fold into a scale.
# Shifting the bits straight into an fp32 would skip a conversion, but subnormal codes would become
# fp32 denormals, which Intel CPUs multiply slowly. Every nonzero fp16 converts to a normal fp32.
DECODED = {
    Element.E4M3: 2.0**8,
    Element.E2M1: 2.0**14,
    Element.INT8: 2.0**24,
    Element.INT4: 2.0**24,
}

_LOWEST_EXPONENT = {Element.E4M3: -6, Element.E2M1: 0}
_LARGEST_CODE = {Element.E4M3: 0x7E, Element.E2M1: 7}


def decoded_values(element: Element) -> list[float]:
    """List what each code decodes to: the same bits, moved into an fp16."""
    codes = np.arange(2**element.bits, dtype=np.uint16)
    sign = 2 ** (element.bits - 1)
    bits = codes // sign << 15 | codes % sign << 10 - element.fraction_bits
    return bits.view(np.float16).tolist()


def _decode_bf16(bits: Value) -> Value:
    return (bits.convert("zext", I32) << 16).convert("bitcast", F32)


def bf16_evens_then_odds(pairs: Value) -> Value:
    """Decode 32-bit pairs of BF16, the even ones first. That order takes no shuffle."""
    lanes = list(range(2 * pairs.lanes))
    return (pairs << 16).shuffle(lanes, pairs & -(2**16)).convert("bitcast", F32)


def encode_bf16(values: Value) -> Value:
    """Round to the nearest even BF16."""
    bits = values.convert("bitcast", I32)
    nearest_even = bits + ((bits >> 16) & 1) + 0x7FFF
    return (values.equals(values).select(nearest_even, 0x7FC00000) >> 16).convert("trunc", I16)


def nearest_bf16(values: Value) -> Value:
    """Return the values that `encode_bf16`'s bits stand for."""
    return _decode_bf16(encode_bf16(values))


def decode_fp16(bits: Value) -> Value:
    triple, _, features = bits.context.codegen().magic_tuple()
    if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
        return bits.convert("bitcast", F16).convert("fpext", F32)
    # Elsewhere LLVM would call a runtime routine that Numba does not link.
    wide = bits.convert("sext", I32)
    magnitude = (wide & 0x7FFF) << 13
    finite = (magnitude.convert("bitcast", F32) * 2.0**112).convert("bitcast", I32)
    unsigned = (magnitude < 0x7C00 << 13).select(finite, magnitude | 0x7F800000)
    return (unsigned | (wide & -(2**31))).convert("bitcast", F32)


def _e4m3_to_fp16(codes: Value) -> list[Value]:
    return [(codes.convert("sext", I16) << 7) & ~0x4000]


def e2m1_by_table(pairs: Value) -> list[Value]:
    """Decode as `decode_all` does, in half the instructions, by a table in an AVX-512 register."""
    table = pairs.constant(F32, decoded_values(Element.E2M1))
    wide = pairs.convert("zext", I32)
    look_up = partial(table.call, "llvm.x86.avx512.permvar.sf.512", table.ir.type)
    return [look_up(wide.ir), look_up((wide >> 4).ir)]


def _e2m1_to_fp16(pairs: Value) -> list[Value]:
    wide = pairs.convert("sext", I16)
    sign_and_magnitude = 0x8E00 - 2**16
    return [(wide << 12 >> 3) & sign_and_magnitude, (wide << 5) & sign_and_magnitude]


def _integers_to_fp16(values: Value) -> Value:
    """Make a sign and a magnitude of integers in 16 bits. Those are a subnormal fp16."""
    return (values < 0).select(values.like(-(2**15)) - values, values)


def _int8_to_fp16(codes: Value) -> list[Value]:
    return [_integers_to_fp16(codes.convert("sext", I16))]


def _int4_to_fp16(pairs: Value) -> list[Value]:
    wide = pairs.convert("zext", I16)
    return [_integers_to_fp16(nibbles - 8) for nibbles in (wide & 15, wide >> 4)]


def _decode_e8m0(exponents: Value) -> Value:
    bits = exponents.convert("zext", I32) << 23
    return (bits > 0).select(bits, 1 << 22).convert("bitcast", F32)


def _lifted(magnitudes: Value, element: Element) -> tuple[Value, Value]:
    """Return each magnitude plus a multiple of its own power of two, and that power.

    The multiple is so large that the sum keeps only the element's fraction bits, rounded to nearest
    even, at its very bottom. Subnormals share the power of the smallest normal value.
    """
    lowest = (127 + _LOWEST_EXPONENT[element]) << 23
    own = magnitudes.convert("bitcast", I32) & 0x7F800000
    power = (own > lowest).select(own, lowest).convert("bitcast", F32)
    return power.fma(2.0 ** (23 - element.fraction_bits), magnitudes), power


def _magnitudes(values: Value) -> Value:
    return (values.convert("bitcast", I32) & 0x7FFFFFFF).convert("bitcast", F32)


def _evens_then_odds(values: Value) -> Value:
    return values.shuffle([*range(0, values.lanes, 2), *range(1, values.lanes, 2)])


def _magnitudes_by_parity(stored: Value, encoding: int) -> Value:
    """Decode magnitudes to fp32, the even lanes first. BF16 then needs no shuffle in or out."""
    if encoding == BF16:
        return bf16_evens_then_odds((stored & 0x7FFF).reinterpret(I32))
    return _evens_then_odds(_magnitudes(ENCODINGS[encoding].decode(stored)))


def _low_halves(bits: Value) -> Value:
    """Keep 16 bits of each lane, and put the even lanes and the odd ones back in turn."""
    half = bits.lanes // 2
    even, odd = (bits.shuffle(list(range(at, at + half))) for at in (0, half))
    return ((even & 0xFFFF) | (odd << 16)).reinterpret(I16)


def _float_codes(magnitudes: Value, signs: Value, element: Element) -> Value:
    fraction = element.fraction_bits
    total, _ = _lifted(magnitudes, element)
    # The sum's exponent follows the value's, and each step of it is worth a fraction's codes.
    bits = total.convert("bitcast", I32)
    first = (127 + _LOWEST_EXPONENT[element] + 23 - fraction) << fraction
    codes = _low_halves(bits + (bits >> (23 - fraction))) - first
    largest = _LARGEST_CODE[element]
    sign_bits = (signs >> (16 - element.bits)) & 1 << (element.bits - 1)
    return (codes < largest).select(codes, largest) | sign_bits


def _integer_codes(magnitudes: Value, signs: Value, element: Element) -> Value:
    clamped = _at_most(magnitudes, element)
    if element is Element.INT4:  # Kimi divides in BF16
        clamped = nearest_bf16(clamped)
    codes = _low_halves((clamped + 2.0**23).convert("bitcast", I32))
    return (signs < 0).select(codes.like(0) - codes, codes) + 8 * (element is Element.INT4)


def encode(
    stored: Value, element: Element, encoding: int = FP32, divisor: Value | None = None
) -> Value:
    """Encode values as codes, two of 4 bits to a byte. Any `divisor` is positive."""
    magnitudes = _magnitudes_by_parity(stored, encoding)
    if divisor is not None:
        magnitudes /= _evens_then_odds(divisor)
    if encoding == FP32:
        stored = (stored.convert("bitcast", I32) >> 16).convert("trunc", I16)
    codes = (_integer_codes if element.is_integer else _float_codes)(magnitudes, stored, element)
    if element.bits == 4:
        codes = codes.reinterpret(I32) | (codes.reinterpret(I32) >> 12)
    return codes.convert("trunc", I8)


def _at_most(magnitudes: Value, element: Element) -> Value:
    """Clamp magnitudes to the element's largest, which NaN becomes too."""
    return (magnitudes < element.largest).select(magnitudes, element.largest)


def nearest_magnitude(magnitudes: Value, element: Element) -> Value:
    """Round magnitudes to the nearest of a float type, clamped to its largest."""
    total, power = _lifted(_at_most(magnitudes, element), element)
    return power.fma(-(2.0 ** (23 - element.fraction_bits)), total)


def nearest(values: Value, element: Element) -> Value:
    """Return the values that `encode`'s codes stand for. No input is quantized to INT4."""
    if element is Element.INT8:
        values = _at_most(values, element)
        clamped = (values > -element.largest).select(values, -element.largest)
        return clamped + 1.5 * 2**23 - 1.5 * 2**23
    rounded = nearest_magnitude(_magnitudes(values), element).convert("bitcast", I32)
    return (rounded | (values.convert("bitcast", I32) & -(2**31))).convert("bitcast", F32)


@dataclass(frozen=True)
class Encoding:
    """A storage type: its LLVM element, the bits of one value, and how to decode it.

    `to_fp16` gives each value of a stored element. `decode` is for elements that hold only one.
    """

    element: Any
    bits: int
    decode: Callable[[Value], Value] = lambda values: values
    to_fp16: Callable[[Value], list[Value]] | None = None

    @property
    def per_element(self) -> int:
        """The number of values in a stored element."""
        return math.ceil(8 / self.bits)

    def decode_all(self, stored: Value) -> list[Value]:
        """Decode stored elements to one vector for each of the values that an element holds."""
        if self.to_fp16 is None:
            return [self.decode(stored)]
        return [decode_fp16(bits) for bits in self.to_fp16(stored)]


ENCODINGS = {
    FP32: Encoding(F32, 32),
    BF16: Encoding(I16, 16, _decode_bf16),
    FP16: Encoding(I16, 16, decode_fp16),
    E4M3: Encoding(I8, 8, lambda codes: decode_fp16(*_e4m3_to_fp16(codes)), _e4m3_to_fp16),
    E2M1: Encoding(I8, 4, to_fp16=_e2m1_to_fp16),
    E8M0: Encoding(I8, 8, _decode_e8m0),
    INT8: Encoding(I8, 8, to_fp16=_int8_to_fp16),
    INT4: Encoding(I8, 4, to_fp16=_int4_to_fp16),
}
