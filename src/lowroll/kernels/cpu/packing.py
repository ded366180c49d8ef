"""The layout that the CPU kernels read weights in."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import prange, types
from torch import Tensor

from lowroll.formats import Element, QuantizedTensor, Scheme
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I8, I16, I32, LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import CODED, E2M1_DECODED, E4M3, E4M3_DECODED, E8M0, FP32, PLAIN
from lowroll.kernels.cpu.jit import Array, helper, kernel, threads
from lowroll.kernels.cpu.rounding import UNROUNDED, Inputs, inputs_for
from lowroll.kernels.cpu.tile import CACHE_LINE, DEPTH, STRIP
from lowroll.kernels.inputs import Rounding
from lowroll.kernels.interface import Storage

_NO_SCALES = -1
_DECODED = {Element.E4M3: E4M3_DECODED, Element.E2M1: E2M1_DECODED}


class Strips(NamedTuple):
    """A packed weight as a kernel sees it. A weight is its code × its factor × its own scale.

    Attributes:
        data: the bytes of [E, strips, K, STRIP]; for 4-bit codes [E, strips, K/2, STRIP], two
            inputs in a byte. Outputs past N are zero.
        encoding: how `data` is stored.
        factors: fp32 [E × strips, blocks of DEPTH inputs], which a strip's outputs share.
        scales: the bytes of [E, strips, groups, STRIP], where each output has scales of its own.
        scale_type: how `scales` is stored, if there are any.
        group: the inputs within a block that share a scale.
        strips: those of one matrix.
        inputs: K.
    """

    data: Array
    encoding: int
    factors: Array
    scales: Array
    scale_type: int
    group: int
    strips: int
    inputs: int


@operation(VECTOR)
def _load_scales(kind: Value, scales: Value, index: Value) -> Value:
    result = scales.constant(F32, 1).variable()
    for candidate in (FP32, E4M3, E8M0):
        with kind.equals(candidate).when():
            result.set(simd.load_as(candidate, scales, index))
    return result.get()


@helper
def unpack_scales(weight: Strips, strip: int, k: int, depth: int, out: Array) -> None:
    """out[group, output] = all that multiplies the decoded codes, for one block of one strip."""
    factor, group = simd.splat(weight.factors[strip, k // DEPTH]), weight.group
    first, groups = strip, 1
    if group < DEPTH:
        first, groups = (strip * weight.inputs + k) // group, depth // group
    for i in range(0, groups * STRIP, LANES):
        own = _load_scales(weight.scale_type, weight.scales, first * STRIP + i)
        simd.store(out, i, own * factor, LANES)


def _zeros(layout: tuple[int, ...], dtype: torch.dtype) -> tuple[Array, Tensor]:
    """Memory that begins on a cache line: as bytes, and as a tensor."""
    size = math.prod(layout) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    data = memory[-memory.ctypes.data % CACHE_LINE :][:size]
    return data, torch.from_numpy(data).view(dtype).view(layout) if size else torch.empty(0)


@operation(types.none)
def _turn_square(
    size: Value, source: Value, at: Value, stride: Value, target: Value, to: Value
) -> None:
    """LANES rows of LANES elements of `size` bytes become columns of a strip."""
    for element in (I8, I16, I32):
        with size.equals(element.width // 8).when():
            vector = ir.VectorType(element, LANES)
            rows = [source.at(at + stride * r, element).read(vector) for r in range(LANES)]
            for k, column in enumerate(simd.transposed(rows)):
                target.at(to + k * STRIP, element).write(column)


@kernel(parallel=True)
def _turn_squares(source: Array, shape: tuple[int, int, int], size: int, target: Array) -> None:
    (count, rows, columns), strips = shape, (shape[1] + STRIP - 1) // STRIP
    for item in prange(count * strips):
        matrix, strip = divmod(np.int64(item), strips)
        for k in range(0, columns - LANES + 1, LANES):
            for r in range(0, min(STRIP, rows - strip * STRIP) - LANES + 1, LANES):
                at = (matrix * rows + strip * STRIP + r) * columns + k
                to = ((matrix * strips + strip) * columns + k) * STRIP + r
                _turn_square(size, source, at, columns, target, to)


def _write_strips(target: Tensor, source: Tensor) -> None:
    """[count, N, K] into [count, strips, K, STRIP]: whole squares by a kernel, then the edges."""
    source, (count, rows, columns) = source.to(target.dtype).contiguous(), source.shape
    threads()
    raw = [each.view(-1).view(torch.uint8).numpy() for each in (source, target)]
    _turn_squares(raw[0], (count, rows, columns), source.itemsize, raw[1])
    if rest := columns % LANES:
        edge = F.pad(source[..., -rest:], (0, 0, 0, -rows % STRIP))
        target[:, :, -rest:] = edge.unflatten(1, (-1, STRIP)).mT
    if rest := rows % LANES:
        left = (rows - rest) % STRIP
        target[:, -1, :, left : left + rest] = source[:, -rest:].mT


class PackedWeight:
    """[E, N, K] with STRIP outputs side by side, so that a product streams through memory."""

    def __init__(
        self, shape: tuple[int, int, int], storage: Storage, rounding: Rounding | None = None
    ) -> None:
        self.count, self.outputs, inputs = shape
        self.rounding = rounding
        self._dynamic = inputs_for(rounding.scheme, inputs, None) if rounding else UNROUNDED
        strips = -(-self.outputs // STRIP)
        scale_type, scale_dtype, groups, group = _NO_SCALES, torch.uint8, 0, DEPTH
        if isinstance(storage, Scheme):
            encoding, dtype = CODED[storage.element], torch.uint8
            length = storage.codes_shape(shape)[-1]
            if storage.block[0] == 1:
                scale_type, scale_dtype = CODED[storage.scale_type], storage.scale_type.dtype
                groups, group = storage.grid_shape(shape)[-1], storage.block[1] or DEPTH
        else:
            encoding, dtype, length = PLAIN[storage], storage, inputs
        data, self._data = _zeros((self.count, strips, length, STRIP), dtype)
        scales, self._scales = _zeros((self.count, strips, groups, STRIP), scale_dtype)
        self._factors = torch.ones(self.count, strips, -(-inputs // DEPTH))
        factors = self._factors.flatten(0, 1).numpy()
        self.strips = Strips(data, encoding, factors, scales, scale_type, group, strips, inputs)

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._scales.nbytes + self._factors.nbytes

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        matrices = slice(first, first + source.shape[0])
        if isinstance(source, QuantizedTensor):
            self._factors[matrices] = self._shared_scales(source) * _DECODED[source.scheme.element]
            if self._scales.numel():
                _write_strips(self._scales[matrices], source.scale)
            source = source.codes
        _write_strips(self._data[matrices], source)

    def _shared_scales(self, source: QuantizedTensor) -> Tensor:
        if source.global_scale is not None:
            # Dialects store g or 1/g. Going by way of 1/g gives both the same bits.
            divisor = source.global_scale if source.inverted else 1 / source.global_scale
            return (E4M3_DECODED / divisor)[..., None]
        if self._scales.numel():
            return torch.ones(())
        rows, columns = source.scheme.block_of(source.shape)
        assert self.outputs <= rows or rows % STRIP == 0
        assert self.strips.inputs <= columns or columns % DEPTH == 0
        bands = torch.arange(0, self.outputs, STRIP) // rows
        blocks = torch.arange(0, self.strips.inputs, DEPTH) // columns
        return source.block_scales()[:, bands[:, None], blocks]

    def rows(self, indices: Tensor) -> Tensor:
        return self._data[0, indices // STRIP, :, indices % STRIP].float()

    @property
    def inputs(self) -> Inputs:
        """How a kernel is to round what this weight multiplies."""
        rounding = self.rounding
        if rounding is None or rounding.static is None:
            return self._dynamic
        return (
            UNROUNDED
            if rounding.is_observing
            else inputs_for(rounding.scheme, self.strips.inputs, rounding.static.value)
        )

    def show(self, x: Array) -> None:
        """Let calibration see an input, if it is running."""
        if self.rounding and self.rounding.is_observing:
            self.rounding(torch.from_numpy(x))


allocate = PackedWeight
