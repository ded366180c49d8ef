"""The layout that the CPU kernels read weights in."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.formats import Element, QuantizedTensor, Scheme
from lowroll.kernels.cpu.emit import CACHE_LINE
from lowroll.kernels.cpu.encodings import CODED, E2M1_DECODED, E4M3_DECODED, PLAIN
from lowroll.kernels.cpu.jit import Array, helper, parallel
from lowroll.kernels.cpu.rounding import UNROUNDED, Inputs, inputs_for
from lowroll.kernels.cpu.scaling import Recipe
from lowroll.kernels.cpu.strips import Kind, Strips, decode_block, routine_for
from lowroll.kernels.cpu.tile import DEPTH, LEAD, STRIP
from lowroll.kernels.cpu.turning import read_strips, write_strips
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import Storage

_DECODED = {Element.E4M3: E4M3_DECODED, Element.E2M1: E2M1_DECODED}

Operand = tuple[Any, ...]
"""A weight's `Strips` and `Inputs` as plain tuples, which Numba takes much faster than named."""


@helper
def opened(operand: Operand) -> tuple[Strips, Inputs]:
    strips, group, static, recipe = operand
    return Strips(*strips), Inputs(group, static, Recipe(*recipe))


@parallel
def _decode(block: int, routine: int, weight: Strips, index: int, out: Array) -> None:
    """out[K, strips × STRIP] = one matrix, transposed."""
    k, width = block * DEPTH, out.shape[1]
    for part in range(weight.strips):
        strip = index * weight.strips + part
        decode_block(routine, weight, strip, k, out, k * width + part * STRIP, width)


def _zeros(layout: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """From a cache line, with room to read ahead. NumPy asks for huge pages."""
    size = math.prod(layout) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE + LEAD * STRIP, np.uint8)
    # The room is part of the tensor's storage, so that a copy has it too.
    data = torch.from_numpy(memory[-memory.ctypes.data % CACHE_LINE :])[:size]
    return data.view(dtype).view(layout) if size else torch.empty(0)


class PackedWeight:
    """[E, N, K] with STRIP outputs side by side, so that a product streams through memory."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        storage: Storage,
        rounding: ActivationQuantizer | None = None,
    ) -> None:
        count, outputs, inputs = shape
        self.rounding, self._storage = rounding, storage
        # The scales that `_factors` are made from.
        self._shared = torch.ones(count, 1, dtype=torch.float32)
        strips, scale_dtype, groups = -(-outputs // STRIP), torch.uint8, 0
        if isinstance(storage, Scheme):
            kind, dtype = Kind(CODED[storage.element]), torch.uint8
            length = storage.codes_shape(shape)[-1]
            if storage.block[0] == 1:
                kind = Kind(kind.encoding, CODED[storage.scale_type], storage.block[1] or DEPTH)
                scale_dtype, groups = storage.scale_type.dtype, storage.grid_shape(shape)[-1]
            else:
                self._shared = torch.ones(storage.scale_shape(shape), dtype=torch.float32)
        else:
            kind, dtype, length = Kind(PLAIN[storage]), storage, inputs
        self._kind, self._sizes = kind, (inputs, outputs, strips, count)
        self._data = _zeros((count, strips, length, STRIP), dtype)
        self._scales = _zeros((count, strips, groups, STRIP), scale_dtype)
        self._factors = torch.ones(count, strips, -(-inputs // DEPTH), dtype=torch.float32)
        self._locate()

    def _locate(self) -> None:
        addresses = self._data.data_ptr(), self._factors.data_ptr(), self._scales.data_ptr()
        kind = self._kind._replace(is_coded=self.rounding is not None)
        self.strips = Strips(routine_for(kind).address, *addresses, *self._sizes)
        is_static = self.rounding and self.rounding.static
        self._operand = None if is_static else self._described()

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copy lies elsewhere."""
        vars(self).update(state)
        self._locate()

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._scales.nbytes + self._factors.nbytes

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        matrices = slice(first, first + source.shape[0])
        if isinstance(source, QuantizedTensor):
            self._factors[matrices] = self._shared_scales(source) * _DECODED[source.scheme.element]
            if self._scales.numel():
                write_strips(self._scales[matrices], source.scale)
            else:
                self._shared[matrices] = source.scale
            if source.global_scale is not None:
                overall = source.global_scale
                self._shared[matrices] = 1 / overall if source.inverted else overall
            source = source.codes
        write_strips(self._data[matrices], source)

    def read(self, index: int) -> Tensor | QuantizedTensor:
        matrix, scheme = slice(index, index + 1), self._storage
        outputs = self.strips.outputs
        values, shared = read_strips(self._data[matrix], outputs), self._shared[matrix]
        if not isinstance(scheme, Scheme):
            return values
        scale = read_strips(self._scales[matrix], outputs) if self._scales.numel() else shared
        return QuantizedTensor(values, scale, scheme, shared if scheme.has_global_scale else None)

    def decoded(self, index: int) -> Tensor:
        out = torch.empty(self.strips.inputs, self.strips.strips * STRIP, dtype=torch.float32)
        routine = routine_for(self._kind, decodes=True).address
        _decode(self._factors.shape[2], routine, self.strips, index, out.numpy())
        return out[:, : self.strips.outputs].T

    def _shared_scales(self, source: QuantizedTensor) -> Tensor:
        if source.global_scale is not None:
            # Dialects store g or 1/g. Going by way of 1/g gives both the same bits.
            divisor = source.global_scale if source.inverted else 1 / source.global_scale
            return (E4M3_DECODED / divisor)[..., None]
        if self._scales.numel():
            return torch.ones((), dtype=torch.float32)
        rows, columns = source.scheme.block_of(source.shape)
        assert self.strips.outputs <= rows or rows % STRIP == 0
        assert self.strips.inputs <= columns or columns % DEPTH == 0
        bands = np.arange(0, self.strips.outputs, STRIP) // rows
        blocks = np.arange(0, self.strips.inputs, DEPTH) // columns
        return torch.from_numpy(source.block_scales().numpy().take(bands, 1).take(blocks, 2))

    def rows(self, indices: Tensor) -> Tensor:
        return self._data[0, indices // STRIP, :, indices % STRIP].float()

    def _described(self) -> Operand:
        rounding, strips, inputs = self.rounding, self.strips, UNROUNDED
        if rounding and rounding.is_observing:
            strips = strips._replace(multiply=routine_for(self._kind).address)
        elif rounding:
            static = rounding.static.value if rounding.static else None
            inputs = inputs_for(rounding.scheme, strips.inputs, static)
            # A chain of codes has one scale.
            assert inputs.group >= strips.inputs or inputs.group % self._kind.group == 0
        return tuple(strips), inputs.group, inputs.static, tuple(inputs.recipe)

    @property
    def operand(self) -> Operand:
        return self._operand or self._described()

    def show(self, x: Array) -> None:
        """Let calibration see an input, if it is running."""
        if self.rounding and self.rounding.is_observing:
            self.rounding(torch.from_numpy(x))


allocate = PackedWeight
