"""Low-precision numbers and shared arithmetic within a kernel.

The interpreter's casts to FP8 and BF16 round wrongly, and sm_80 has none to FP8. There, and for 4
bits, integer arithmetic gives the reference's bytes.
"""

import math

import triton
import triton.language as tl

from lowroll.formats import Element
from lowroll.kernels import interface
from lowroll.kernels.triton.runtime import INTERPRETED

PLAIN, FP32, E4M3, E2M1, E8M0, INT4, INT8, BF16 = map(tl.constexpr, range(8))
"""How values or scales are stored. PLAIN values are floats, and have no scales."""
KINDS = {Element.FP32: FP32, Element.E4M3: E4M3, Element.E2M1: E2M1, Element.E8M0: E8M0}
KINDS |= {Element.INT4: INT4, Element.INT8: INT8, Element.BF16: BF16}
_ELEMENTS = {kind.value: element for element, kind in KINDS.items()}
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(math.log2(math.e))
GELU_LINEAR, GELU_CUBIC = tl.constexpr(interface.GELU_LINEAR), tl.constexpr(interface.GELU_CUBIC)
LOWEST = tl.constexpr(-1e30)
"""A softmax's largest score before it has seen any. -inf would give NaN."""
SIGN = tl.constexpr(-(2**31))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a small number plus this has its integer in the lowest bits


@triton.constexpr_function
def element_of(kind: int) -> Element:
    """Return the type that a kind stands for, whose `bits` and `largest` a kernel may then read."""
    return _ELEMENTS[kind]


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Return the bits of |values|. They order NaN above inf, so a maximum loses neither."""
    return bits_of(values) & 0x7FFFFFFF


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Convert to fp32."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        return float_of(values.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    elif values.dtype == tl.float8e4nv:
        return decode(values.to(tl.uint8, bitcast=True), E4M3)
    else:
        return values.to(tl.float32)


@triton.jit
def to_bf16(values: tl.tensor) -> tl.tensor:
    """Round to the nearest even BF16."""
    if INTERPRETED:
        bits = bits_of(values)
        nearest_even = tl.where(values == values, bits + ((bits >> 16) & 1) + 0x7FFF, 0x7FC00000)
        return (nearest_even >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(tl.bfloat16)


@triton.jit
def narrow(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest even value of a type of floats."""
    if values.dtype == TYPE:
        return values
    elif tl.bfloat16 == TYPE:
        return to_bf16(values)
    else:
        return values.to(TYPE)


@triton.jit
def halves(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split fp32 into two BF16s whose sum keeps 16 bits of it, for a product in three matmuls."""
    high = to_bf16(values)
    return high, to_bf16(values - widen(high))


@triton.jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply in BF16."""
    if INTERPRETED:
        return to_bf16(widen(a) * widen(b))
    else:
        return a * b


@triton.jit
def wait_for(total: tl.tensor) -> tl.tensor:
    """Return a matmul's result, once the tensor cores are done with its operands' registers.

    Left to run on, Triton 3.6 would write the next step's operand into registers that Hopper's
    wgmmas still read. Any use of the result prevents that, and this one costs no instruction.
    """
    if INTERPRETED:
        return total
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)


@triton.jit
def encode(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Encode fp32 as codes in int32, clamped and rounded to nearest even.

    Adding a large enough multiple of a value's own power of two leaves just the code's fraction
    bits, rounded, at the bottom of the sum. Subnormals share the smallest normal value's power.
    """
    FRACTION: tl.constexpr = 3 if ELEMENT == E4M3 else 1
    LEAST: tl.constexpr = 121 if ELEMENT == E4M3 else 127
    magnitude = tl.minimum(magnitude_bits(values), 0x43E00000 if ELEMENT == E4M3 else 0x40C00000)
    exponent = tl.maximum(magnitude >> 23, LEAST)
    lift = (exponent + (23 - FRACTION)) << 23
    steps = bits_of(float_of(magnitude) + float_of(lift)) - lift
    sign = (bits_of(values) >> 31) & (0x80 if ELEMENT == E4M3 else 0x8)
    return (((exponent - LEAST) << FRACTION) + steps) | sign


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """Encode as `encode` does, in bytes that are only to be stored, by the hardware's cast.

    Bytes that a kernel decodes again need `encode`. With this cast for NVFP4's scales, Triton 3.6
    compiled a quantizer that gave wrong bytes for transposed fp32 stacks.
    """
    if not INTERPRETED and tl.target_info.cuda_capability_geq(8, 9):
        clamped = tl.minimum(magnitude_bits(values), 0x43E00000) | (bits_of(values) & SIGN)
        return float_of(clamped).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        return encode(values, E4M3).to(tl.uint8)


@triton.jit
def to_codes(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Encode fp32 as any type of codes that are only to be stored, one in each integer."""
    if ELEMENT == E4M3:
        return to_e4m3(values)
    elif ELEMENT == E2M1:
        return encode(values, E2M1)
    else:
        top = bits_of(tl.full(values.shape, element_of(ELEMENT).largest, tl.float32))
        clamped = float_of(tl.minimum(magnitude_bits(values), top) | (bits_of(values) & SIGN))
        if ELEMENT == INT4:  # Kimi divides in BF16
            return (bits_of(widen(to_bf16(clamped)) + _ROUNDER) + 8) & 0xF
        else:
            return bits_of(clamped + _ROUNDER).to(tl.uint8)


@triton.jit
def integers(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Decode codes, one in each byte, to int8. Those of E2M1 come out doubled."""
    if ELEMENT == INT8:
        return codes.to(tl.int8, bitcast=True)
    elif ELEMENT == INT4:
        return codes.to(tl.int8, bitcast=True) - 8
    else:
        table = tl.full(codes.shape, 0xC8643210, tl.uint32)  # a nibble for each magnitude
        magnitudes = ((table >> (codes.to(tl.uint32) & 7) * 4) & 0xF).to(tl.int8)
        return tl.where(codes < 8, magnitudes, -magnitudes)


@triton.jit
def decode(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Decode codes to fp32.

    In an fp16, a code's bits mean a fixed fraction of its value, subnormals too.
    """
    wide = codes.to(tl.int32)
    if element_of(ELEMENT).is_integer:
        return integers(codes, ELEMENT).to(tl.float32)
    elif ELEMENT == E8M0:
        return float_of(tl.maximum(wide << 23, 1 << 22))
    elif ELEMENT == E4M3:
        half = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
        return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        half = ((wide & 0x8) << 12) | ((wide & 0x7) << 9)
        return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Compute total + a @ b on tensor cores. fp32 takes three TF32 matmuls, which loses little.

    The products of int8 are summed exactly, in int32.
    """
    if a.dtype == tl.int8:
        return tl.dot(a, b, total, out_dtype=tl.int32)
    elif INTERPRETED:  # NumPy orders a sum by the shape of a tile, which float64 keeps from showing
        wide = tl.dot(widen(a).to(tl.float64), widen(b).to(tl.float64), out_dtype=tl.float64)
        return (wide + total.to(tl.float64)).to(tl.float32)
    elif a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Compute a @ b in fp32, which holds any sum of up to 1,024 products of int8 exactly."""
    TYPE: tl.constexpr = tl.int32 if a.dtype == tl.int8 else tl.float32
    return dot(a, b, tl.zeros((a.shape[0], b.shape[1]), TYPE)).to(tl.float32)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def gelu_share(x: tl.tensor) -> tl.tensor:
    """Compute what gelu_tanh multiplies x by."""
    return sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh. Near 0, where e^2x - 1 would cancel, it is Lambert's continued fraction."""
    square = tl.minimum(x * x, 1.0)
    fraction = ((square + 105.0) * square + 945.0) / ((square * 15.0 + 420.0) * square + 945.0)
    return tl.where(square < 0.5, x * fraction, 2.0 * sigmoid(x + x) - 1.0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Compute softplus in float64, where log(1 + y) keeps fp32's digits until y is all of it."""
    small = tl.exp(tl.minimum(x, 40.0))
    return tl.where(x > 40.0, x, tl.where(x < -18.0, small, tl.log(1.0 + small)))
