"""Packed weights: the layout in which the CPU kernels read them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowroll.formats import E4M3, QuantizedTensor, Scheme
from lowroll.kernels.cpu.activations import InputRecipe, input_recipe
from lowroll.kernels.cpu.adapters import AdapterView, adapter_view
from lowroll.kernels.cpu.encodings import CODED, DECODED, PLAIN
from lowroll.kernels.cpu.gemm import decode_block, emit_decoding, emit_matmul
from lowroll.kernels.cpu.input_gradients import multiply_transposed
from lowroll.kernels.cpu.integer_dot import WORD
from lowroll.kernels.cpu.jit import Array, array, parallel, routine
from lowroll.kernels.cpu.linear import project
from lowroll.kernels.cpu.operands import Operand
from lowroll.kernels.cpu.panels import BLOCK_K, LONGEST_RECORD, PANEL, WeightKind, WeightView
from lowroll.kernels.cpu.quantize import is_transposed, quantize, quantize_into
from lowroll.kernels.cpu.transpose import read_panels, write_panels
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import LowRank, StackShape, Storage
from lowroll.utils.memory import host_zeros

ROOM = LONGEST_RECORD * PANEL
"""The bytes that may be read past a weight's end: the rest of a record, or a tile's `LEAD`."""


@parallel
def _decode(block: int, address: int, weight: WeightView, index: int, out: Array) -> None:
    """Decode one block of inputs of one matrix, transposed, into out[K, panels × PANEL]."""
    k = block * BLOCK_K
    width = out.shape[1]
    for part in range(weight.panels):
        panel = index * weight.panels + part
        decode_block(address, weight, panel, k, out, k * width + part * PANEL, width)


def _kind_of(storage: Storage, quantizer: ActivationQuantizer | None) -> WeightKind:
    if not isinstance(storage, Scheme):
        return WeightKind(PLAIN[storage])
    inputs = quantizer.scheme if quantizer else None
    if storage.block[0] != 1:
        return WeightKind(CODED[storage.element], inputs=inputs)
    encodings = CODED[storage.element], CODED[storage.scale_type]
    in_words = inputs is not None and not inputs.is_fp8
    return WeightKind(*encodings, storage.block[1], inputs, in_words)


class PackedWeight:
    """A stack [E, N, K] in panels of PANEL outputs, so that a matmul streams through memory."""

    def __init__(
        self, shape: StackShape, storage: Storage, quantizer: ActivationQuantizer | None = None
    ) -> None:
        count, outputs, inputs = shape
        self.shape = shape
        self.quantizer = quantizer
        self._adapter: LowRank | None = None
        self._storage = storage
        self._kind = _kind_of(storage, quantizer)
        # The scales that `_factors` are made from.
        self._shared = torch.ones(count, 1, dtype=torch.float32)
        panels = -(-outputs // PANEL)
        scale_dtype = torch.uint8
        groups = 0  # unless each output has scales of its own
        if isinstance(storage, Scheme):
            dtype = torch.int32 if self._kind.in_words else torch.uint8
            length = -(-storage.codes_shape(shape)[-1] // dtype.itemsize)
            if self._kind.scale_type is None:
                self._shared = torch.ones(storage.scale_shape(shape), dtype=torch.float32)
            else:
                scale_dtype = storage.scale_type.dtype
                groups = storage.grid_shape(shape)[-1]
        else:
            dtype = storage
            length = inputs
        self._sizes = inputs, outputs, panels, count
        self._data = host_zeros((count, panels, length, PANEL), dtype, ROOM)
        self._scales = host_zeros((count, panels, groups, PANEL), scale_dtype, ROOM)
        self._factors = torch.ones(count, panels, -(-inputs // BLOCK_K), dtype=torch.float32)
        self._update_addresses()

    def _update_addresses(self) -> None:
        """Point `view` and `operand` at this object's own tensors."""
        addresses = self._data.data_ptr(), self._factors.data_ptr(), self._scales.data_ptr()
        self.view = WeightView(routine(emit_matmul, self._kind), *addresses, *self._sizes)
        is_static = self.quantizer and self.quantizer.static
        self._operand = None if is_static else self._make_operand()

    def adapted(self, adapter: LowRank) -> "PackedWeight":
        inputs, outputs, _, count = self._sizes
        rank = adapter.a.shape[1]
        for factor, width in ((adapter.a, inputs), (adapter.b, outputs)):
            assert factor.shape == (count, rank, width)
            assert factor.dtype == torch.float32
            assert factor.stride(2) == 1 or width == 1
        other = object.__new__(PackedWeight)
        vars(other).update(vars(self), _adapter=adapter)
        other._operand = self._operand and other._with_adapter(*self._operand[:2])
        return other

    def __setstate__(self, state: dict[str, object]) -> None:
        """Restore a copy, whose tensors have other addresses."""
        vars(self).update(state)
        self._update_addresses()

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._scales.nbytes + self._factors.nbytes

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        matrices = slice(first, first + source.shape[0])
        if isinstance(source, Tensor):
            write_panels(self._data[matrices], source.to(self._data.dtype))
            return
        codes = source.codes
        if self._kind.in_words:
            codes = F.pad(codes, (0, rest)) if (rest := -codes.shape[-1] % WORD) else codes
        write_panels(self._data[matrices], codes)
        if self._scales.numel():
            write_panels(self._scales[matrices], source.scale)
        self._set_factors(matrices, source.scale, source.global_scale, source.inverted)

    def quantize_from(self, first: int, source: Tensor, overall: Tensor | None) -> Tensor:
        scheme = self._storage
        assert isinstance(scheme, Scheme)
        if is_transposed(source) or self._data.shape[2] * self._data.itemsize != self._row_bytes:
            self.write(first, quantized := quantize(source, scheme, overall))
            return quantized.scale
        matrices = slice(first, first + len(source))
        own_scales = self._scales[matrices] if self._scales.numel() else None
        scales = quantize_into(source, scheme, overall, self._data[matrices], own_scales)
        self._set_factors(matrices, scales, overall if scheme.has_global_scale else None, False)
        return scales

    @property
    def _row_bytes(self) -> int:
        """The bytes of one output's codes, without the padding to a whole word."""
        return self.view.inputs * self._kind.bits // 8

    def _set_factors(
        self, matrices: slice, scales: Tensor, global_scale: Tensor | None, inverted: bool
    ) -> None:
        """Compute the scale that all outputs of a panel share, for each block of inputs."""
        scheme = self._storage
        assert isinstance(scheme, Scheme)
        factors: Tensor | float = 1.0
        if global_scale is not None:
            self._shared[matrices] = 1 / global_scale if inverted else global_scale
            # Dialects store g or 1/g. Going by way of 1/g gives both the same bits.
            divisor = global_scale if inverted else 1 / global_scale
            factors = (DECODED[E4M3] / divisor)[..., None]
        elif not self._scales.numel():
            self._shared[matrices] = scales
            inputs, outputs, *_ = self._sizes
            rows, columns = scheme.block_of((outputs, inputs))
            assert outputs <= rows or rows % PANEL == 0
            assert inputs <= columns or columns % BLOCK_K == 0
            grid = scales.numpy().reshape(scheme.grid_shape((len(scales), outputs, inputs)))
            bands = np.arange(0, outputs, PANEL) // rows
            blocks = np.arange(0, inputs, BLOCK_K) // columns
            factors = torch.from_numpy(grid.take(bands, 1).take(blocks, 2))
        self._factors[matrices] = factors * DECODED[scheme.element]

    def read(self, index: int) -> Tensor | QuantizedTensor:
        matrix = slice(index, index + 1)
        scheme = self._storage
        outputs = self.view.outputs
        values = read_panels(self._data[matrix], outputs)
        shared = self._shared[matrix]
        if not isinstance(scheme, Scheme):
            return values
        codes = values.view(torch.uint8)[..., : self._row_bytes]
        scale = read_panels(self._scales[matrix], outputs) if self._scales.numel() else shared
        return QuantizedTensor(codes, scale, scheme, shared if scheme.has_global_scale else None)

    def decoded(self, index: int) -> Tensor:
        out = torch.empty(self.view.inputs, self.view.panels * PANEL, dtype=torch.float32)
        _decode(self._factors.shape[2], self._decoder, self.view, index, out.numpy())
        return out[:, : self.view.outputs].T

    @property
    def _decoder(self) -> int:
        return routine(emit_decoding, self._kind._replace(inputs=None))

    def multiply_transposed(self, dy: Tensor, index: int) -> Tensor:
        return torch.from_numpy(multiply_transposed(array(dy), self.view, self._decoder, index))

    def multiply(self, x: Tensor, index: int) -> Tensor:
        own, inputs, adapter = self.operand
        view = WeightView(*own)
        tensors = {"data": self._data, "factors": self._factors, "scales": self._scales}
        offsets = {key: index * x.stride(0) * x.itemsize for key, x in tensors.items()}
        view = view._replace(matrices=1, **{k: getattr(view, k) + n for k, n in offsets.items()})
        assert x.shape[1] == view.inputs
        assert x.dtype == torch.float32
        operand = tuple(view), inputs, tuple(AdapterView(*adapter).of_matrix(index))
        return torch.from_numpy(project(array(x), operand))

    def rows(self, indices: Tensor) -> Tensor:
        panels, lanes = np.divmod(indices.numpy(), PANEL)
        at = 0, panels, slice(None), lanes
        if not isinstance(self._storage, Scheme):
            return self._data[at].float()
        assert self._storage.is_int8
        assert self._kind.side
        scales = self._scales[at].float()
        codes = np.ascontiguousarray(self._data.numpy()[at]).view(np.int8)
        values = codes.reshape(*scales.shape, self._kind.side) * scales.numpy()[..., None]
        return torch.from_numpy(values.reshape(codes.shape))

    def _make_operand(self) -> Operand:
        quantizer, kind, view = self.quantizer, self._kind, self.view
        inputs = InputRecipe()
        if quantizer and quantizer.is_observing:
            view = view._replace(multiply=routine(emit_matmul, kind._replace(inputs=None)))
        elif quantizer:
            side = quantizer.scheme.block[1] or view.inputs
            assert side >= view.inputs or side % kind.group == 0  # a sum has one scale
            inputs = input_recipe(quantizer.scheme, kind, view.inputs, quantizer.static_scale)
        return self._with_adapter(tuple(view), tuple(inputs))

    def _with_adapter(self, view: tuple[int, ...], inputs: tuple[int, ...]) -> Operand:
        """Complete an operand. An adapter reads its input whole, before that is quantized."""
        if not self._adapter:
            return view, inputs, tuple(AdapterView())
        inputs = tuple(InputRecipe(*inputs)._replace(panel_words=0))
        return view, inputs, tuple(adapter_view(self._adapter))

    @property
    def operand(self) -> Operand:
        """The weight as kernels take it. A static scale can change, so it is read each time."""
        return self._operand or self._make_operand()

    def observe(self, x: Array) -> None:
        """Let calibration see an input, if it is running."""
        if self.quantizer and self.quantizer.is_observing:
            self.quantizer(torch.from_numpy(x))


allocate = PackedWeight
