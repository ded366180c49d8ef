"""The operands of a matmul as kernels read them: weights, and activations in the same form.

A value is its code × a fine scale × a coarse scale. A fine scale is a byte for 16 or 32 inputs, and
its product with a code is exact in BF16. A coarse scale is fp32 or BF16 and covers whole steps
along K, so it is applied to the sums. Nothing is rounded, then, that the format itself does not
round. The scales of integers are all coarse, and a step is as short as their groups need.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.formats import QuantizedTensor
from lowroll.kernels.triton import numerics, runtime
from lowroll.kernels.triton.numerics import E4M3, PLAIN, bits_of, decode, float_of
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64

BLOCK_K = tl.constexpr(128)
"""The most inputs in a step along K, where there are scales."""

_NO_BLOCK = tl.constexpr(0)
_WHOLE = tl.constexpr(2**30)  # the side of a block that spans its matrix, however large that is


class Operand(NamedTuple):
    """A contiguous stack [E, N, K], as kernels are given it. The last five fields are constants.

    Attributes:
        data: floats, or codes in bytes.
        fine: the fine scales. Triton takes no None in a tuple, so `data` stands in if need be.
        coarse: the coarse scales, likewise.
        height: N.
        width: K.
        block_rows: the rows that share a coarse scale; 0 if there are none.
        block_columns: the columns that share one.
        element: how the values are stored.
        scale: how the fine scales are stored; PLAIN if there are none.
    """

    data: Any
    fine: Any
    coarse: Any
    height: Any
    width: Any
    block_rows: Any
    block_columns: Any
    element: Any
    scale: Any


def operand_of(stack: Tensor | QuantizedTensor) -> Operand:
    """Describe a stack's memory without copying it."""
    _, height, width = stack.shape
    sizes = height, tl.constexpr(width)
    if isinstance(stack, Tensor):
        return Operand(stack, stack, stack, *sizes, _NO_BLOCK, _NO_BLOCK, PLAIN, PLAIN)
    scheme, codes = stack.scheme, stack.codes
    element, scale = numerics.KINDS[scheme.element], numerics.KINDS[scheme.scale_type]
    if scheme.is_integer or not scheme.is_grouped:
        rows, columns = (tl.constexpr(side) if side else _WHOLE for side in scheme.block)
        return Operand(codes, codes, stack.scale, *sizes, rows, columns, element, PLAIN)
    if stack.global_scale is None:
        return Operand(codes, stack.scale, codes, *sizes, _NO_BLOCK, _NO_BLOCK, element, scale)
    return Operand(codes, stack.scale, stack.global_scale, *sizes, _WHOLE, _WHOLE, element, scale)


@triton.constexpr_function
def step_within(*block_columns: int) -> int:
    """Return the longest step along K that crosses the edge of no block of these widths."""
    return math.gcd(BLOCK_K.value, *block_columns)


@triton.jit
def load_rows(
    base: tl.tensor, rows: tl.tuple, first: tl.tensor, width: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Load COUNT columns of some rows from column `first` on, with zeros past the matrix's width.

    The rows are one number and their offsets from it. Those may be int32, to save registers.
    """
    columns = tl.arange(0, COUNT)[None, :]
    pointers = base + rows[0] * width + first + (rows[1][:, None] * width + columns)
    if width % COUNT == 0:
        return tl.load(pointers)
    else:
        return tl.load(pointers, columns < width - first, 0.0)


@triton.jit
def load_fine(
    operand: Operand, rows: tl.tuple, k: tl.tensor, STEP: tl.constexpr = BLOCK_K
) -> tl.tensor:
    """Load a step's fine scales [rows, groups] in fp32. A group that held NaN or inf has NaN."""
    GROUP: tl.constexpr = 16 if operand.scale == E4M3 else 32
    stored = load_rows(operand.fine, rows, k // GROUP, operand.width // GROUP, STEP // GROUP)
    is_nan = stored == (0x7F if operand.scale == E4M3 else 0xFF)
    return float_of(tl.where(is_nan, 0x7FC00000, bits_of(decode(stored, operand.scale))))


@triton.jit
def spread(scales: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Repeat each scale of [rows, groups] for its share of so many columns."""
    ROWS: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    repeated = tl.broadcast_to(scales[:, :, None], (ROWS, GROUPS, COLUMNS // GROUPS))
    return tl.reshape(repeated, (ROWS, COLUMNS))


@triton.jit
def load_coarse(operand: Operand, matrices: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Load the coarse scales at input k, for rows that are counted within their matrices."""
    ACROSS: tl.constexpr = (operand.width + operand.block_columns - 1) // operand.block_columns
    band = matrices * tl.cdiv(operand.height, operand.block_rows) + rows // operand.block_rows
    return numerics.widen(tl.load(operand.coarse + band * ACROSS + k // operand.block_columns))


@triton.jit
def load_stored(operand: Operand, rows: tl.tuple, k: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Load a step's codes [rows, STEP], one in each byte. Rows span the whole stack."""
    if numerics.element_of(operand.element).bits == 4:
        both = load_rows(operand.data, rows, k // 2, operand.width // 2, STEP // 2)
        return tl.reshape(tl.join(both & 0xF, both >> 4), (both.shape[0], STEP))
    else:
        return load_rows(operand.data, rows, k, operand.width, STEP)


@triton.jit
def load_codes(
    operand: Operand, rows: tl.tuple, k: tl.tensor, STEP: tl.constexpr = BLOCK_K
) -> tl.tensor:
    """Load a step's codes [rows, STEP] in fp32."""
    return decode(load_stored(operand, rows, k, STEP), operand.element)


@triton.jit(do_not_specialize=["first", "count"])
def _decode(
    out: tl.tensor, operand: Operand, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> None:
    offsets = arange64(pid64(0) * ROWS, ROWS)
    k = tl.program_id(1) * BLOCK_K
    rows, columns = first + tl.minimum(offsets, count - 1), k + tl.arange(0, BLOCK_K)
    scales = 1.0
    if operand.scale != PLAIN:
        scales = spread(load_fine(operand, (0, rows), k), BLOCK_K)
    STEP: tl.constexpr = step_within(operand.block_columns)
    if STEP < BLOCK_K:
        steps = tl.minimum(k + tl.arange(0, BLOCK_K // STEP) * STEP, operand.width - 1)
        matrices, within = rows[:, None] // operand.height, rows[:, None] % operand.height
        scales = spread(load_coarse(operand, matrices, within, steps), BLOCK_K)
    elif operand.block_rows > 0:
        scales *= load_coarse(operand, rows // operand.height, rows % operand.height, k)[:, None]
    values = numerics.narrow(load_codes(operand, (0, rows), k) * scales, out.dtype.element_ty)
    mask = (offsets < count)[:, None] & (columns < operand.width)
    tl.store(out + offsets[:, None] * operand.width + columns, values, mask)


def decode_rows(
    operand: Operand, first: int, count: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Decode rows of a quantized stack, to fp32 or BF16."""
    width = operand.width.value
    out = operand.data.new_empty(count, width, dtype=dtype)
    grid = ceil_div(count, 32), ceil_div(width, BLOCK_K.value)
    runtime.launch(_decode, grid, out, operand, first, count, 32)
    return out
