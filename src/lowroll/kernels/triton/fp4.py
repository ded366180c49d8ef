"""4-bit weights for the tensor cores, decoded two at a time in BF16, where they lie in registers.

Sixteen bits hold the codes of inputs 4j to 4j + 3, and a register holds those of j and j + 1. The
same nibble of both halves becomes one pair of BF16s, so a step comes out as four planes: plane i
has the inputs 4j + i. A sum does not care, as long as the activations are put in the same order.
"""

import triton
import triton.language as tl

from lowroll.kernels.triton import numerics
from lowroll.kernels.triton.numerics import E2M1, E4M3
from lowroll.kernels.triton.operands import BLOCK_K, Operand, load_fine, load_rows, spread
from lowroll.kernels.triton.runtime import INTERPRETED

NVFP4_FACTOR = tl.constexpr(2.0**8)
"""What the sums of NVFP4 weights are to be multiplied by, as they are decoded that much smaller."""

# A multiplication puts a code both at a BF16's sign and at the bottom of its exponent. Masked,
# those bits mean the code's value × 2⁻¹²⁶, and the subnormal 0.5 is no exception.
_PLANES = tl.constexpr(
    "{ .reg .b32 high, zero; shr.u32 high, $4, 8; mov.b32 zero, 0x80008000; "
    + "".join(
        f"and.b32 ${plane}, {word}, {0x000F000F << shift}; "
        f"mul.lo.u32 ${plane}, ${plane}, {0x1040 >> shift}; "
        f"and.b32 ${plane}, ${plane}, 0x81C081C0; "
        f"fma.rn.bf16x2 ${plane}, ${plane}, $5, zero; "
        for plane, (word, shift) in enumerate([("$4", 0), ("$4", 4), ("high", 0), ("high", 4)])
    )
    + "}"
)


@triton.jit
def _planes(words: tl.tensor, factors: tl.tensor) -> tl.tuple:
    """Decode each nibble of int16s to BF16, as its value × 2⁻¹²⁶ × its factor."""
    if INTERPRETED:  # which cannot run PTX
        scales = numerics.widen(factors) * 2.0**-126
        planes = [numerics.decode(words >> shift, E2M1) * scales for shift in (0, 4, 8, 12)]
        return [numerics.narrow(plane, tl.bfloat16) for plane in planes]
    else:
        return tl.inline_asm_elementwise(
            _PLANES,
            constraints="=&r,=&r,=&r,=&r,r,r",
            args=[words, factors],
            dtype=(tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=2,
        )


@triton.jit
def load_step(weight: Operand, rows: tl.tuple, k: tl.tensor) -> tl.tensor:
    """Load a step [rows, BLOCK_K] of 4-bit weights in BF16, plane after plane, with fine scales."""
    WORDS: tl.constexpr = BLOCK_K // 4
    base = weight.data.to(tl.pointer_type(tl.int16))
    words = load_rows(base, rows, k // 4, weight.width // 4, WORDS)
    fine = load_fine(weight, rows, k)
    if weight.scale == E4M3:  # 448 × 2¹²⁶ would overflow
        factors = numerics.to_bf16(fine * (2.0**126 / NVFP4_FACTOR))
        a, b, c, d = _planes(words, spread(factors, WORDS))
    else:
        a, b, c, d = _planes(words, numerics.to_bf16(tl.full(words.shape, 2.0**126, tl.float32)))
        scales = spread(numerics.to_bf16(fine), WORDS)
        a, b = numerics.times(a, scales), numerics.times(b, scales)
        c, d = numerics.times(c, scales), numerics.times(d, scales)
    planes = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 2, 3, 1))
    return tl.reshape(planes, (words.shape[0], BLOCK_K))


@triton.jit
def in_planes(values: tl.tensor) -> tl.tensor:
    """Put a step [rows, BLOCK_K] of activations in the order in which `load_step` gives weights."""
    quads = tl.reshape(values, (values.shape[0], BLOCK_K // 4, 4))
    return tl.reshape(tl.permute(quads, (0, 2, 1)), values.shape)
