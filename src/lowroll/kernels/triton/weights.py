"""Weights on a device, and their inputs in the form that the tensor cores multiply them in."""

import copy
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels import cases
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import LowRank, StackShape, Storage
from lowroll.kernels.triton import fp4, numerics, operands, runtime
from lowroll.kernels.triton.numerics import E2M1, INT8, PLAIN
from lowroll.kernels.triton.operands import BLOCK_K, Operand, decode_rows, operand_of
from lowroll.kernels.triton.quantize import quantize
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64
from lowroll.kernels.triton.selftest import checked

_ROWS = 16


def _quantize_tokens(x: Tensor, scheme: Scheme, overall: float | None) -> Operand:
    """Quantize each token of [T, K] as a matrix of its own, with any static overall scale."""
    static = None if overall is None else x.new_full((len(x), 1), overall)
    return operand_of(quantize(x[:, None], scheme, static))


@checked(cases.round_inputs_case, lambda x, scheme, overall: (scheme, x.shape[1]))
def round_inputs(x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
    return decode_rows(_quantize_tokens(x, scheme, overall), 0, len(x))


@checked(cases.rows_case, lambda indices, stack: (stack.scheme, stack.shape[2]))
def _look_up(indices: Tensor, stack: QuantizedTensor) -> Tensor:
    """Decode some rows of a stack's first matrix, whose rows share no scale."""
    codes, scale = (x[0].index_select(0, indices)[:, None] for x in (stack.codes, stack.scale))
    return decode_rows(operand_of(QuantizedTensor(codes, scale, stack.scheme)), 0, len(indices))


@triton.jit(do_not_specialize=["count"])
def _to_bf16(
    out: tl.tensor, x: Operand, count: tl.tensor, IN_PLANES: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Write a step of some tokens in BF16, without their coarse scales. Rows are whole steps."""
    rows = tl.minimum(arange64(pid64(0) * ROWS, ROWS), count - 1)
    k = tl.program_id(1) * BLOCK_K
    if x.element == PLAIN:
        values = numerics.widen(operands.load_rows(x.data, (0, rows), k, x.width, BLOCK_K))
    else:
        values = operands.load_codes(x, (0, rows), k)
    if x.scale != PLAIN:
        values *= operands.spread(operands.load_fine(x, (0, rows), k), BLOCK_K)
    values = numerics.narrow(values, tl.bfloat16)
    if IN_PLANES:
        values = fp4.in_planes(values)
    PITCH: tl.constexpr = (x.width + BLOCK_K - 1) // BLOCK_K * BLOCK_K
    tl.store(out + rows[:, None] * PITCH + k + tl.arange(0, BLOCK_K), values)


class DeviceWeight:
    """A stack as it is stored in a checkpoint, on whichever device was torch's default."""

    adapter: LowRank | None = None

    def __init__(
        self, shape: StackShape, storage: Storage, quantizer: ActivationQuantizer | None = None
    ) -> None:
        self.shape = shape
        self.storage = storage
        self.quantizer = quantizer
        self._stack: Tensor | QuantizedTensor
        if isinstance(storage, Scheme):
            if storage.is_integer and (group := storage.block[1] or 0) % 32:
                raise LowrollError(
                    f"The backend triton takes integers in groups that are multiples of 32, not "
                    f"{group}. Convert the checkpoint to another format first."
                )
            codes = torch.empty(storage.codes_shape(shape), dtype=torch.uint8)
            scale = torch.empty(storage.scale_shape(shape), dtype=storage.scale_type.dtype)
            overall = torch.empty(shape[0], 1, dtype=torch.float32)
            has_global = storage.has_global_scale
            self._stack = QuantizedTensor(codes, scale, storage, overall if has_global else None)
            # Dialects store a global scale g or 1/g. Kernels get 1/(1/g), which is the same for
            # both, so theirs is a tensor of its own.
            for_kernels = torch.empty_like(overall) if has_global else None
            self.operand = operand_of(replace(self._stack, global_scale=for_kernels))
        else:
            self._stack = torch.empty(shape, dtype=storage)
            self.operand = operand_of(self._stack)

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
            self.operand.coarse[first : first + len(divisor)].copy_(divisor.reciprocal())
            multiplier = divisor.reciprocal() if source.inverted else source.global_scale
            target.global_scale.copy_(multiplier)

    def assign(self, other: "DeviceWeight") -> None:
        """Copy another weight's values into this one's memory."""
        self.write(0, other._stack)
        if isinstance(self.storage, Scheme) and self.storage.has_global_scale:
            self.operand.coarse.copy_(other.operand.coarse)

    def read(self, index: int) -> Tensor | QuantizedTensor:
        return self._stack[index : index + 1]

    def decoded(self, index: int) -> Tensor:
        if isinstance(self._stack, Tensor):
            return self._stack[index].float()
        return decode_rows(self.operand, index * self.shape[1], self.shape[1])

    def adapted(self, adapter: LowRank) -> "DeviceWeight":
        other = copy.copy(self)
        other.adapter = adapter
        return other

    @property
    def rank(self) -> int:
        """The rank of its adapter, or 0 if it has none."""
        return self.adapter.a.shape[1] if self.adapter else 0

    def as_floats(self) -> Tensor:
        """Return the whole stack [E, N, K]: plain floats as they are held, and codes in BF16."""
        if isinstance(self._stack, Tensor):
            return self._stack
        count, height, _ = self.shape
        return decode_rows(self.operand, 0, count * height, torch.bfloat16).view(self.shape)

    def rows(self, indices: Tensor) -> Tensor:
        if isinstance(self._stack, Tensor):
            return self._stack[0].index_select(0, indices).float()
        return _look_up(indices, self._stack)

    @property
    def held(self) -> cases.Held:
        """How it and its inputs are held. While calibration runs, those are not quantized."""
        if not self.quantizer or self.quantizer.is_observing:
            return cases.Held(self.storage, rank=self.rank)
        is_static = self.quantizer.static is not None
        return cases.Held(self.storage, self.quantizer.scheme, is_static, self.rank)

    @property
    def input_dtype(self) -> torch.dtype:
        """The narrowest floats that an input can be handed over in with no change of result."""
        is_wide = self.quantizer or self.adapter or self.storage is torch.float32
        return torch.float32 if is_wide else torch.bfloat16

    def reads_like(self, other: "DeviceWeight") -> bool:
        """Say whether two weights are held alike, and `prepare_input` gives both the same."""
        ours, theirs = self.quantizer, other.quantizer
        if ours and theirs:
            is_alike = ours.scheme == theirs.scheme and ours.static is theirs.static
        else:
            is_alike = ours is theirs
        return is_alike and self.storage == other.storage

    def prepare_input(self, x: Tensor) -> Operand:
        """Quantize an input [T, K] if this weight's are, and lay it out for the tensor cores.

        They take INT8 codes, FP8 codes if they can, and fp32 for fp32 weights. All else they take
        in BF16, in rows that are padded with zeros to whole steps.
        """
        quantizer = self.quantizer
        if quantizer and not (quantizer.static and quantizer.static.observes(x)):
            tokens = _quantize_tokens(x, quantizer.scheme, quantizer.static_scale)
            if tokens.element is INT8:
                return tokens._replace(data=tokens.data.view(torch.int8))
            if tokens.scale is PLAIN and runtime.has_fp8(x.device):
                return tokens._replace(data=tokens.data.view(torch.float8_e4m3fn))
        else:
            tokens = operand_of(x.contiguous()[:, None])
        in_planes = self.operand.element is E2M1
        steps = ceil_div(x.shape[1], BLOCK_K.value)
        is_ready = x.dtype is torch.bfloat16 and not (x.shape[1] % BLOCK_K.value or in_planes)
        if is_ready or self.storage is torch.float32:
            return tokens
        out = x.new_empty(len(x), steps * BLOCK_K.value, dtype=torch.bfloat16)
        grid = ceil_div(len(x), _ROWS), steps
        runtime.launch(_to_bf16, grid, out, tokens, len(x), in_planes, _ROWS)
        width = tl.constexpr(out.shape[1])
        return tokens._replace(data=out, width=width, element=PLAIN, scale=PLAIN)


allocate = DeviceWeight
