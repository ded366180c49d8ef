"""Packed weights: the layout in which the CPU kernels read them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.formats import Element, QuantizedTensor, Scheme
from lowroll.kernels.cpu.activations import UNQUANTIZED, InputRecipe, input_recipe
from lowroll.kernels.cpu.emit import CACHE_LINE
from lowroll.kernels.cpu.encodings import CODED, E2M1_DECODED, E4M3_DECODED, PLAIN
from lowroll.kernels.cpu.gemm import WeightKind, WeightView, decode_block, gemm_routine
from lowroll.kernels.cpu.jit import Array, helper, parallel
from lowroll.kernels.cpu.scales import Recipe
from lowroll.kernels.cpu.tile import BLOCK_K, LEAD, PANEL
from lowroll.kernels.cpu.transpose import read_panels, write_panels
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import StackShape, Storage

_DECODED = {Element.E4M3: E4M3_DECODED, Element.E2M1: E2M1_DECODED}

Operand = tuple[Any, ...]
"""A `WeightView` and an `InputRecipe` as plain tuples, which Numba takes faster than named ones."""


@helper
def unpack(operand: Operand) -> tuple[WeightView, InputRecipe]:
    """Give an operand's fields their names again."""
    view, group, static, recipe = operand
    return WeightView(*view), InputRecipe(group, static, Recipe(*recipe))


@parallel
def _decode(block: int, routine: int, weight: WeightView, index: int, out: Array) -> None:
    """Decode one block of inputs of one matrix, transposed, into out[K, panels × PANEL]."""
    k = block * BLOCK_K
    width = out.shape[1]
    for part in range(weight.panels):
        panel = index * weight.panels + part
        decode_block(routine, weight, panel, k, out, k * width + part * PANEL, width)


def _zeros(layout: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate zeros from a cache line on, with room to read ahead. NumPy asks for huge pages."""
    size = math.prod(layout) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE + LEAD * PANEL, np.uint8)
    # The room is part of the tensor's storage, so that a copy has it too.
    data = torch.from_numpy(memory[-memory.ctypes.data % CACHE_LINE :])[:size]
    return data.view(dtype).view(layout) if size else torch.empty(0)


class PackedWeight:
    """A stack [E, N, K] in panels of PANEL outputs, so that a matmul streams through memory."""

    def __init__(
        self, shape: StackShape, storage: Storage, quantizer: ActivationQuantizer | None = None
    ) -> None:
        count, outputs, inputs = shape
        self.quantizer = quantizer
        self._storage = storage
        # The scales that `_factors` are made from.
        self._shared = torch.ones(count, 1, dtype=torch.float32)
        panels = -(-outputs // PANEL)
        scale_dtype = torch.uint8
        groups = 0  # unless each output has scales of its own
        if isinstance(storage, Scheme):
            kind = WeightKind(CODED[storage.element])
            dtype = torch.uint8
            length = storage.codes_shape(shape)[-1]
            if storage.block[0] == 1:
                group = storage.block[1] or BLOCK_K
                kind = WeightKind(kind.encoding, CODED[storage.scale_type], group)
                scale_dtype = storage.scale_type.dtype
                groups = storage.grid_shape(shape)[-1]
            else:
                self._shared = torch.ones(storage.scale_shape(shape), dtype=torch.float32)
        else:
            kind = WeightKind(PLAIN[storage])
            dtype = storage
            length = inputs
        self._kind = kind
        self._sizes = inputs, outputs, panels, count
        self._data = _zeros((count, panels, length, PANEL), dtype)
        self._scales = _zeros((count, panels, groups, PANEL), scale_dtype)
        self._factors = torch.ones(count, panels, -(-inputs // BLOCK_K), dtype=torch.float32)
        self._update_addresses()

    def _update_addresses(self) -> None:
        """Point `view` and `operand` at this object's own tensors."""
        addresses = self._data.data_ptr(), self._factors.data_ptr(), self._scales.data_ptr()
        kind = self._kind._replace(quantized_x=self.quantizer is not None)
        self.view = WeightView(gemm_routine(kind).address, *addresses, *self._sizes)
        is_static = self.quantizer and self.quantizer.static
        self._operand = None if is_static else self._make_operand()

    def __setstate__(self, state: dict[str, object]) -> None:
        """Restore a copy, whose tensors have other addresses."""
        vars(self).update(state)
        self._update_addresses()

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._scales.nbytes + self._factors.nbytes

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        matrices = slice(first, first + source.shape[0])
        if isinstance(source, QuantizedTensor):
            self._factors[matrices] = self._panel_scales(source) * _DECODED[source.scheme.element]
            if self._scales.numel():
                write_panels(self._scales[matrices], source.scale)
            else:
                self._shared[matrices] = source.scale
            if source.global_scale is not None:
                overall = source.global_scale
                self._shared[matrices] = 1 / overall if source.inverted else overall
            source = source.codes
        write_panels(self._data[matrices], source)

    def read(self, index: int) -> Tensor | QuantizedTensor:
        matrix = slice(index, index + 1)
        scheme = self._storage
        outputs = self.view.outputs
        values = read_panels(self._data[matrix], outputs)
        shared = self._shared[matrix]
        if not isinstance(scheme, Scheme):
            return values
        scale = read_panels(self._scales[matrix], outputs) if self._scales.numel() else shared
        return QuantizedTensor(values, scale, scheme, shared if scheme.has_global_scale else None)

    def decoded(self, index: int) -> Tensor:
        out = torch.empty(self.view.inputs, self.view.panels * PANEL, dtype=torch.float32)
        routine = gemm_routine(self._kind, decodes=True).address
        _decode(self._factors.shape[2], routine, self.view, index, out.numpy())
        return out[:, : self.view.outputs].T

    def _panel_scales(self, source: QuantizedTensor) -> Tensor:
        """Compute the scale that all outputs of a panel share, for each block of inputs."""
        if source.global_scale is not None:
            # Dialects store g or 1/g. Going by way of 1/g gives both the same bits.
            divisor = source.global_scale if source.inverted else 1 / source.global_scale
            return (E4M3_DECODED / divisor)[..., None]
        if self._scales.numel():
            return torch.ones((), dtype=torch.float32)
        rows, columns = source.scheme.block_of(source.shape)
        assert self.view.outputs <= rows or rows % PANEL == 0
        assert self.view.inputs <= columns or columns % BLOCK_K == 0
        bands = np.arange(0, self.view.outputs, PANEL) // rows
        blocks = np.arange(0, self.view.inputs, BLOCK_K) // columns
        return torch.from_numpy(source.block_scales().numpy().take(bands, 1).take(blocks, 2))

    def rows(self, indices: Tensor) -> Tensor:
        return self._data[0, indices // PANEL, :, indices % PANEL].float()

    def _make_operand(self) -> Operand:
        quantizer = self.quantizer
        view = self.view
        inputs = UNQUANTIZED
        if quantizer and quantizer.is_observing:
            view = view._replace(multiply=gemm_routine(self._kind).address)
        elif quantizer:
            inputs = input_recipe(quantizer.scheme, view.inputs, quantizer.static_scale)
            # A chain of codes has one scale.
            assert inputs.group >= view.inputs or inputs.group % self._kind.group == 0
        return tuple(view), inputs.group, inputs.static, tuple(inputs.recipe)

    @property
    def operand(self) -> Operand:
        """The weight as kernels take it. A static scale can change, so it is read each time."""
        return self._operand or self._make_operand()

    def observe(self, x: Array) -> None:
        """Let calibration see an input, if it is running."""
        if self.quantizer and self.quantizer.is_observing:
            self.quantizer(torch.from_numpy(x))


allocate = PackedWeight
