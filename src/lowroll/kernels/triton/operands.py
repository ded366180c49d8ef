"""The operands of a matmul: weights, and activations in the same form.

A value is its code × a fine scale × a coarse scale. A fine scale is a byte for 16 or 32 inputs, and
its product with a code is exact in BF16. A coarse scale is fp32 and covers whole steps along K, so
it is applied to the sums. Nothing is rounded, then, that the format itself does not round.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import StackShape, Storage
from lowroll.kernels.triton import numerics, runtime
from lowroll.kernels.triton.numerics import E2M1, E4M3, FP32, PLAIN, bits_of, decode, float_of
from lowroll.kernels.triton.quantize import quantize
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64

BLOCK_K = tl.constexpr(128)
"""The inputs in a step along K."""


@dataclass(frozen=True)
class Operand:
    """A stack [E, N, K], contiguous, as kernels are given it.

    Attributes:
        memory: the tuple that kernels index. [0] is the values or codes, [1] the fine scales and
            [2] the coarse ones. [3] and [4] are the rows and columns that share a coarse scale,
            and [5] and [6] count those blocks down and across a matrix.
        element: how its values are stored.
        scale: how its finest scales are stored.
        shape: the shape of the values.
    """

    memory: tuple[Any, ...]
    element: int
    scale: int
    shape: torch.Size

    @classmethod
    def of(cls, stack: Tensor | QuantizedTensor) -> "Operand":
        """Describe a stack's memory without copying it."""
        if isinstance(stack, Tensor):
            return cls((stack, stack, stack, 1, 1, 1, 1), PLAIN.value, PLAIN.value, stack.shape)
        scheme, shape = stack.scheme, stack.shape
        layout = (*scheme.block_of(shape), *scheme.grid_shape(shape)[1:])
        if not scheme.is_grouped:
            memory = stack.codes, stack.scale, stack.scale, *layout
        else:
            coarse = stack.scale if stack.global_scale is None else stack.global_scale
            memory = stack.codes, stack.scale, coarse, *shape[1:], 1, 1
        return cls(memory, numerics.KINDS[scheme.element], numerics.KINDS[scheme.scale_type], shape)


@triton.jit
def load_values(
    operand: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    width: tl.constexpr,
    ELEMENT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Load [rows, STEP] from input k on, with 4-bit codes unpacked. Rows span the whole stack."""
    if ELEMENT == E2M1:
        pairs = k // 2 + tl.arange(0, STEP // 2)
        both = tl.load(operand[0] + rows[:, None] * (width // 2) + pairs, pairs < width // 2, 0)
        return tl.reshape(tl.join(both & 0xF, both >> 4), (rows.shape[0], STEP))
    else:
        columns = k + tl.arange(0, STEP)
        mask = (columns < width)[None, :]
        return tl.load(operand[0] + rows[:, None] * width + columns, mask, 0)


@triton.jit
def load_fine(
    operand: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    width: tl.constexpr,
    SCALE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Load each value's fine scale, in fp32. That of a group that held NaN or inf is NaN."""
    GROUP: tl.constexpr = 16 if SCALE == E4M3 else 32
    groups = k // GROUP + tl.arange(0, STEP // GROUP)
    pointers = operand[1] + rows[:, None] * (width // GROUP) + groups
    stored = tl.load(pointers, groups < width // GROUP, 0)
    is_nan = stored == (0x7F if SCALE == E4M3 else 0xFF)
    scales = float_of(tl.where(is_nan, 0x7FC00000, bits_of(decode(stored, SCALE))))
    spread = tl.broadcast_to(scales[:, :, None], (rows.shape[0], STEP // GROUP, GROUP))
    return tl.reshape(spread, (rows.shape[0], STEP))


@triton.jit
def load_coarse(operand: tl.tuple, matrices: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Load the coarse scales at input k, for rows that are counted within their matrices."""
    band = matrices * operand[5] + rows // operand[3]
    return tl.load(operand[2] + band * operand[6] + k // operand[4])


@triton.jit
def _decode(
    out: tl.tensor,
    operand: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    offsets = arange64(pid64(0) * ROWS, ROWS)
    k = tl.program_id(1) * BLOCK_K
    rows, columns = first + tl.minimum(offsets, count - 1), k + tl.arange(0, BLOCK_K)
    if SCALE == FP32:
        scales = load_coarse(operand, rows // height, rows % height, k)[:, None]
    else:
        scales = load_fine(operand, rows, k, width, SCALE, BLOCK_K)
        if SCALE == E4M3:
            scales *= load_coarse(operand, rows // height, rows % height, k)[:, None]
    values = decode(load_values(operand, rows, k, width, ELEMENT, BLOCK_K), ELEMENT) * scales
    if out.dtype.element_ty == tl.bfloat16:
        values = numerics.to_bf16(values)
    mask = (offsets < count)[:, None] & (columns < width)
    tl.store(out + offsets[:, None] * width + columns, values, mask)


def _decode_rows(
    operand: Operand, first: int, count: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Decode rows of a quantized stack, to fp32 or BF16."""
    _, height, width = operand.shape
    out = operand.memory[0].new_empty(count, width, dtype=dtype)
    grid = ceil_div(count, 32), ceil_div(width, BLOCK_K.value)
    kinds = operand.element, operand.scale
    runtime.launch(_decode, grid, out, operand.memory, first, count, height, width, *kinds, 32)
    return out


def _quantize_tokens(x: Tensor, scheme: Scheme, overall: float | None) -> Operand:
    """Quantize each token of [T, K] as a matrix of its own, with any static overall scale."""
    static = None if overall is None else x.new_full((len(x), 1), overall)
    return Operand.of(quantize(x[:, None], scheme, static))


def round_inputs(x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
    return _decode_rows(_quantize_tokens(x, scheme, overall), 0, len(x))


class DeviceWeight:
    """A stack as it is stored in a checkpoint, on whichever device was torch's default."""

    def __init__(
        self, shape: StackShape, storage: Storage, quantizer: ActivationQuantizer | None = None
    ) -> None:
        self.quantizer = quantizer
        self._stack: Tensor | QuantizedTensor
        if isinstance(storage, Scheme):
            codes = torch.empty(storage.codes_shape(shape), dtype=torch.uint8)
            scale = torch.empty(storage.scale_shape(shape), dtype=storage.scale_type.dtype)
            overall = torch.empty(shape[0], 1, dtype=torch.float32)
            has_global = storage.has_global_scale
            self._stack = QuantizedTensor(codes, scale, storage, overall if has_global else None)
            # Dialects store a global scale g or 1/g. Kernels get 1/(1/g), which is the same for
            # both, so theirs is a tensor of its own.
            for_kernels = torch.empty_like(overall) if has_global else None
            self.operand = Operand.of(replace(self._stack, global_scale=for_kernels))
        else:
            self._stack = torch.empty(shape, dtype=storage)
            self.operand = Operand.of(self._stack)

    @property
    def nbytes(self) -> int:
        return self._stack.nbytes

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        target = self._stack[first : first + source.shape[0]]
        if isinstance(target, Tensor):
            target.copy_(source)  # type: ignore[arg-type]
            return
        assert isinstance(source, QuantizedTensor)
        target.codes.copy_(source.codes)
        target.scale.copy_(source.scale)
        if target.global_scale is not None and source.global_scale is not None:
            divisor = source.global_scale if source.inverted else source.global_scale.reciprocal()
            self.operand.memory[2][first : first + len(divisor)] = divisor.reciprocal()
            multiplier = divisor.reciprocal() if source.inverted else source.global_scale
            target.global_scale.copy_(multiplier)

    def assign(self, other: "DeviceWeight") -> None:
        """Copy another weight's values into this one's memory."""
        self.write(0, other._stack)
        if self.operand.scale == E4M3.value:
            self.operand.memory[2].copy_(other.operand.memory[2])

    def read(self, index: int) -> Tensor | QuantizedTensor:
        return self._stack[index : index + 1]

    def decoded(self, index: int) -> Tensor:
        if isinstance(self._stack, Tensor):
            return self._stack[index].float()
        height = self._stack.shape[1]
        return _decode_rows(self.operand, index * height, height)

    def as_floats(self) -> Tensor:
        """Return the whole stack [E, N, K]: plain floats as they are held, and codes in BF16."""
        if isinstance(self._stack, Tensor):
            return self._stack
        count, height, _ = shape = self._stack.shape
        return _decode_rows(self.operand, 0, count * height, torch.bfloat16).view(shape)

    def rows(self, indices: Tensor) -> Tensor:
        assert isinstance(self._stack, Tensor)
        return self._stack[0].index_select(0, indices).float()

    def prepare_input(self, x: Tensor) -> Operand:
        """Quantize an input [T, K] for this weight, or else cast it to BF16 (fp32 for fp32)."""
        quantizer = self.quantizer
        if quantizer and not (quantizer.static and quantizer.static.observes(x)):
            return _quantize_tokens(x, quantizer.scheme, quantizer.static_scale)
        is_wide = self.operand.memory[0].dtype is torch.float32
        return Operand.of(x.to(torch.float32 if is_wide else torch.bfloat16).contiguous()[:, None])


allocate = DeviceWeight
