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

FP32, BF16, FP16, E4M3, E2M1, E8M0 = range(6)
PLAIN = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
CODED = {Element.FP32: FP32, Element.E4M3: E4M3, Element.E2M1: E2M1, Element.E8M0: E8M0}

# Moved to the same places in an fp16, a code's bits mean a fixed fraction of its value, subnormals
# too. So codes decode to their value divided by these, which callers fold into a scale.
# Shifting the bits straight into an fp32 would skip a conversion, but subnormal codes would become
# fp32 denormals, which Intel CPUs multiply slowly. Every nonzero fp16 converts to a normal fp32.
E4M3_DECODED, E2M1_DECODED = 2.0**8, 2.0**14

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


def _evens_then_odds(stored: Value, encoding: int) -> Value:
    """Decode magnitudes to fp32, the even lanes first. BF16 then needs no shuffle in or out."""
    if encoding == BF16:
        return bf16_evens_then_odds((stored & 0x7FFF).reinterpret(I32))
    order = [*range(0, stored.lanes, 2), *range(1, stored.lanes, 2)]
    return _magnitudes(ENCODINGS[encoding].decode(stored)).shuffle(order)


def encode(
    stored: Value, element: Element, encoding: int = FP32, divisor: Value | None = None
) -> Value:
    """Encode values as E4M3 codes, or as half as many bytes of E2M1 pairs.

    They are first divided by any `divisor`, which is positive and lists the even lanes and then the
    odd ones.
    """
    magnitudes = _evens_then_odds(stored, encoding)
    fraction = element.fraction_bits
    total, _ = _lifted(magnitudes if divisor is None else magnitudes / divisor, element)
    # The sum's exponent follows the value's, and each step of it is worth a fraction's codes.
    bits = total.convert("bitcast", I32)
    bits += bits >> (23 - fraction)
    half = stored.lanes // 2
    even, odd = (bits.shuffle(list(range(at, at + half))) for at in (0, half))
    first = (127 + _LOWEST_EXPONENT[element] + 23 - fraction) << fraction
    codes = ((even & 0xFFFF) | (odd << 16)).reinterpret(I16) - first
    largest = _LARGEST_CODE[element]
    if encoding == FP32:
        stored = (stored.convert("bitcast", I32) >> 16).convert("trunc", I16)
    signs = (stored >> (16 - element.bits)) & 1 << (element.bits - 1)
    codes = (codes < largest).select(codes, largest) | signs
    if element.bits == 4:
        codes = codes.reinterpret(I32) | (codes.reinterpret(I32) >> 12)
    return codes.convert("trunc", I8)


def nearest_magnitude(magnitudes: Value, element: Element) -> Value:
    """Round magnitudes to the element's nearest, clamped to its largest."""
    clamped = (magnitudes < element.largest).select(magnitudes, element.largest)
    total, power = _lifted(clamped, element)
    return power.fma(-(2.0 ** (23 - element.fraction_bits)), total)


def nearest(values: Value, element: Element) -> Value:
    """Return the values that `encode`'s codes stand for."""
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
}
