"""What a matrix product multiplies: weights, and activations in the same form.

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

from lowroll.formats import Element, QuantizedTensor, Scheme
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import Storage
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numbers import (
    E2M1,
    E4M3,
    FP32,
    KINDS,
    PLAIN,
    bits_of,
    decode,
    float_of,
    lanes,
    program,
)
from lowroll.kernels.triton.quantize import quantize
from lowroll.kernels.triton.runtime import ceil_div

DEPTH = tl.constexpr(128)
"""The inputs in a step along K."""


@dataclass(frozen=True)
class Operand:
    """A stack [E, N, K], contiguous, as kernels are given it.

    Attributes:
        memory: its values or codes; fine scales; coarse ones; the coarse scales' block, as rows and
            columns; and their grid, down and across.
        element: how its values are stored.
        scale: how its finest scales are.
        shape: that of the values.
    """

    memory: tuple[Any, ...]
    element: int
    scale: int
    shape: torch.Size

    @classmethod
    def of(cls, stack: Tensor | QuantizedTensor) -> "Operand":
        if isinstance(stack, Tensor):
            return cls((stack, stack, stack, 1, 1, 1, 1), PLAIN.value, PLAIN.value, stack.shape)
        scheme, shape = stack.scheme, stack.shape
        layout = (*scheme.block_of(shape), *scheme.grid_shape(shape)[1:])
        if scheme.scale_type is Element.FP32:
            memory = stack.codes, stack.scale, stack.scale, *layout
        else:
            coarse = stack.scale if stack.global_scale is None else stack.global_scale
            memory = stack.codes, stack.scale, coarse, *shape[1:], 1, 1
        return cls(memory, KINDS[scheme.element], KINDS[scheme.scale_type], shape)


@triton.jit
def load_values(
    operand: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    width: tl.constexpr,
    ELEMENT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[rows, STEP] from input k on, as stored but a code to each place. Rows span the stack."""
    if ELEMENT == E2M1:
        pairs = k // 2 + tl.arange(0, STEP // 2)
        both = tl.load(operand[0] + rows[:, None] * (width // 2) + pairs, pairs < width // 2, 0)
        return tl.reshape(tl.join(both & 0xF, both >> 4), (rows.shape[0], STEP))
    else:
        columns = k + tl.arange(0, STEP)
        inside = (columns < width)[None, :]
        return tl.load(operand[0] + rows[:, None] * width + columns, inside, 0)


@triton.jit
def load_fine(
    operand: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    width: tl.constexpr,
    SCALE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Each of those values' fine scale, in fp32. That of a block that held NaN or inf is NaN."""
    GROUP: tl.constexpr = 16 if SCALE == E4M3 else 32
    groups = k // GROUP + tl.arange(0, STEP // GROUP)
    stored = tl.load(
        operand[1] + rows[:, None] * (width // GROUP) + groups, groups < width // GROUP, 0
    )
    broken = stored == (0x7F if SCALE == E4M3 else 0xFF)
    scales = float_of(tl.where(broken, 0x7FC00000, bits_of(decode(stored, SCALE))))
    spread = tl.broadcast_to(scales[:, :, None], (rows.shape[0], STEP // GROUP, GROUP))
    return tl.reshape(spread, (rows.shape[0], STEP))


@triton.jit
def load_coarse(operand: tl.tuple, matrices: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    """For rows that are counted within their matrices."""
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
    places, k = lanes(program(0) * ROWS, ROWS), tl.program_id(1) * DEPTH
    rows, columns = first + tl.minimum(places, count - 1), k + tl.arange(0, DEPTH)
    if SCALE == FP32:
        scales = load_coarse(operand, rows // height, rows % height, k)[:, None]
    else:
        scales = load_fine(operand, rows, k, width, SCALE, DEPTH)
        if SCALE == E4M3:
            scales *= load_coarse(operand, rows // height, rows % height, k)[:, None]
    values = decode(load_values(operand, rows, k, width, ELEMENT, DEPTH), ELEMENT) * scales
    inside = (places < count)[:, None] & (columns < width)
    tl.store(out + places[:, None] * width + columns, values, inside)


def _decoded(operand: Operand, first: int, count: int) -> Tensor:
    """Rows of a quantized stack, in fp32."""
    _, height, width = operand.shape
    out = operand.memory[0].new_empty(count, width, dtype=torch.float32)
    grid = ceil_div(count, 32), ceil_div(width, DEPTH.value)
    kinds = operand.element, operand.scale
    runtime.launch(_decode, grid, out, operand.memory, first, count, height, width, *kinds, 32)
    return out


def _quantized_tokens(x: Tensor, scheme: Scheme, overall: float | None) -> Operand:
    static = None if overall is None else x.new_full((len(x), 1), overall)
    return Operand.of(quantize(x[:, None], scheme, static))


def round_inputs(x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
    return _decoded(_quantized_tokens(x, scheme, overall), 0, len(x))


class DeviceWeight:
    """A stack as it is stored in a checkpoint, on whichever device was torch's default."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        storage: Storage,
        rounding: ActivationQuantizer | None = None,
    ) -> None:
        self.rounding = rounding
        self._stack: Tensor | QuantizedTensor
        if isinstance(storage, Scheme):
            codes = torch.empty(storage.codes_shape(shape), dtype=torch.uint8)
            scale = torch.empty(storage.scale_shape(shape), dtype=storage.scale_type.dtype)
            overall = (
                torch.empty(shape[0], 1, dtype=torch.float32) if storage.has_global_scale else None
            )
            self._stack = QuantizedTensor(codes, scale, storage, overall)
        else:
            self._stack = torch.empty(shape, dtype=storage)
        # Dialects store a global scale g or 1/g. Kernels get 1/(1/g), which is the same for both.
        multiplied = self._stack
        if isinstance(self._stack, QuantizedTensor) and self._stack.global_scale is not None:
            multiplied = replace(
                self._stack, global_scale=torch.empty(shape[0], 1, dtype=torch.float32)
            )
        self.operand = Operand.of(multiplied)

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
            target.global_scale.copy_(
                divisor.reciprocal() if source.inverted else source.global_scale
            )

    def assign(self, other: "DeviceWeight") -> None:
        """Take another's values into this one's memory."""
        self.write(0, other._stack)
        if self.operand.scale == E4M3.value:
            self.operand.memory[2].copy_(other.operand.memory[2])

    def read(self, index: int) -> Tensor | QuantizedTensor:
        return self._stack[index : index + 1]

    def decoded(self, index: int) -> Tensor:
        if isinstance(self._stack, Tensor):
            return self._stack[index].float()
        height = self._stack.shape[1]
        return _decoded(self.operand, index * height, height)

    def rows(self, indices: Tensor) -> Tensor:
        assert isinstance(self._stack, Tensor)
        return self._stack[0].index_select(0, indices).float()

    def prepared(self, x: Tensor) -> Operand:
        """[T, K] as this weight multiplies it: quantized, or else in BF16, unless it is fp32."""
        rounding = self.rounding
        if rounding and not (rounding.static and rounding.static.observes(x)):
            static = rounding.static.value if rounding.static else None
            return _quantized_tokens(x, rounding.scheme, static)
        is_wide = self.operand.memory[0].dtype is torch.float32
        return Operand.of(x.to(torch.float32 if is_wide else torch.bfloat16).contiguous()[:, None])


allocate = DeviceWeight
