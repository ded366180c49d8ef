"""How vectors of fp32 are read from, and rounded to, each storage type."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lowroll.formats import E4M3_MAX
from lowroll.kernels.cpu.emit import F16, F32, I8, I16, I32, Value

FP32, BF16, FP16, E4M3 = range(4)
ENCODING_OF = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}

E4M3_DECODED = 256.0
"""E4M3 codes decode to their value divided by this; the caller folds it into the scale."""


def _decode_bf16(bits: Value) -> Value:
    return (bits.convert("zext", I32) << 16).convert("bitcast", F32)


def encode_bf16(values: Value) -> Value:
    bits = values.convert("bitcast", I32)
    nearest_even = bits + ((bits >> 16) & 1) + 0x7FFF
    return (values.equals(values).select(nearest_even, 0x7FC00000) >> 16).convert("trunc", I16)


def _decode_fp16(bits: Value) -> Value:
    triple, _, features = bits.context.codegen().magic_tuple()
    if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
        return bits.convert("bitcast", F16).convert("fpext", F32)
    # Elsewhere LLVM would call a runtime routine that Numba does not link.
    wide = bits.convert("sext", I32)
    magnitude = (wide & 0x7FFF) << 13
    finite = (magnitude.convert("bitcast", F32) * 2.0**112).convert("bitcast", I32)
    unsigned = (magnitude < 0x7C00 << 13).select(finite, magnitude | 0x7F800000)
    return (unsigned | (wide & -(2**31))).convert("bitcast", F32)


def e4m3_to_fp16(codes: Value) -> Value:
    # Moved to the same places in an fp16, a code's bits mean 1/256 of its value, subnormals too.
    return (codes.convert("sext", I16) << 7) & ~0x4000


def decode_e4m3(codes: Value) -> Value:
    return _decode_fp16(e4m3_to_fp16(codes))


def encode_e4m3(values: Value) -> Value:
    bits = values.convert("bitcast", I32)
    magnitude = (bits & 0x7FFFFFFF).convert("bitcast", F32)
    magnitude = (magnitude < E4M3_MAX).select(magnitude, E4M3_MAX)
    # Adding 2^20 times the value's own power of two leaves three fraction bits, rounded to
    # nearest even, at the bottom of the sum. Subnormals share the smallest normal power, 2^-6.
    lowest = (127 - 6) << 23
    power = magnitude.convert("bitcast", I32) & 0x7F800000
    power = (power > lowest).select(power, lowest)
    total = (magnitude + (power + (20 << 23)).convert("bitcast", F32)).convert("bitcast", I32)
    # The sum's exponent follows that power, and each step of it is worth eight codes.
    code = total + (total >> 20) - ((lowest >> 20) + 20 * 8)
    return (code | ((bits >> 24) & 0x80)).convert("trunc", I8)


@dataclass(frozen=True)
class Encoding:
    element: Any
    size: int
    decode: Callable[[Value], Value]


ENCODINGS = {
    FP32: Encoding(F32, 4, lambda values: values),
    BF16: Encoding(I16, 2, _decode_bf16),
    FP16: Encoding(I16, 2, _decode_fp16),
    E4M3: Encoding(I8, 1, decode_e4m3),
}
