"""Rounding fp32 to the type of an operand or of a parameter."""

import triton
import triton.language as tl

from lowroll.kernels.triton.numerics import to_bf16
from lowroll.kernels.triton.runtime import INTERPRETED


@triton.jit
def narrow(values: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Round to the nearest even value of the type that `target` points to."""
    if INTERPRETED and target.dtype.element_ty == tl.bfloat16:  # its own cast would truncate
        return to_bf16(values)
    else:
        return values.to(target.dtype.element_ty)
