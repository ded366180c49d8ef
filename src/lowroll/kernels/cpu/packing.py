"""The layout that the CPU kernels read weights in."""

import math
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange
from torch import Tensor

from lowroll.formats import Element, QuantizedTensor, Scheme
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I8, LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import (
    BF16,
    CODED,
    E2M1,
    E2M1_DECODED,
    E4M3,
    E4M3_DECODED,
    E8M0,
    ENCODINGS,
    FP32,
    PLAIN,
)
from lowroll.kernels.cpu.jit import Array, helper, kernel, threads
from lowroll.kernels.cpu.rounding import UNROUNDED, Inputs, inputs_for
from lowroll.kernels.cpu.tile import CACHE_LINE, DEPTH, STRIP
from lowroll.kernels.cpu.turning import read_strips, write_strips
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
        pitch: the bytes that one input takes in a strip.
    """

    data: Array
    encoding: int
    factors: Array
    scales: Array
    scale_type: int
    group: int
    strips: int
    inputs: int
    pitch: int


@operation(VECTOR)
def _load_scales(kind: Value, scales: Value, index: Value) -> Value:
    result = scales.constant(F32, 1).variable()
    for candidate in (FP32, E4M3, E8M0):
        with kind.equals(candidate).when():
            result.set(simd.load_as(candidate, scales, index))
    return result.get()


@helper
def address_of(weight: Strips, strip: int, k: int) -> int:
    """Where input k of a strip lies in memory, or would lie."""
    return int(np.int64(weight.data.ctypes.data)) + (strip * weight.inputs + k) * weight.pitch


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


@operation(VECTOR)
def _load_codes(encoding: Value, data: Value, k: Value, left: Value) -> Value:
    """The decoded codes of outputs from `left` on, for input k, counted through all strips."""
    result = data.constant(F32, 0).variable()
    for candidate in (FP32, BF16, E4M3):
        with encoding.equals(candidate).when():
            result.set(simd.load_as(candidate, data, k * STRIP + left))
    with encoding.equals(E2M1).when():
        pairs = data.at((k >> 1) * STRIP + left, I8).read(ir.VectorType(I8, LANES))
        even, odd = ENCODINGS[E2M1].decode_all(pairs)
        result.set((k & 1).equals(0).select(even, odd))
    return result.get()


@kernel(parallel=True)
def _decode(weight: Strips, index: int, out: Array) -> None:
    """out[K, strips × STRIP] = one matrix, transposed."""
    inputs, width = out.shape
    for block in prange((inputs + DEPTH - 1) // DEPTH):
        top, scales = int(np.int64(block)) * DEPTH, np.empty(DEPTH // LANES * STRIP, np.float32)
        depth = min(DEPTH, inputs - top)
        for part in range(weight.strips):
            strip = index * weight.strips + part
            unpack_scales(weight, strip, top, depth, scales)
            for k in range(depth):
                for c in range(0, STRIP, LANES):
                    codes = _load_codes(weight.encoding, weight.data, strip * inputs + top + k, c)
                    values = codes * simd.load(scales, k // weight.group * STRIP + c, LANES)
                    simd.store(out, (top + k) * width + part * STRIP + c, values, LANES)


def _zeros(layout: tuple[int, ...], dtype: torch.dtype) -> tuple[Array, Tensor]:
    """Memory that begins on a cache line, after at least one spare byte: as bytes and a tensor."""
    size = math.prod(layout) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    data = memory[CACHE_LINE - memory.ctypes.data % CACHE_LINE :][:size]
    return data, torch.from_numpy(data).view(dtype).view(layout) if size else torch.empty(0)


class PackedWeight:
    """[E, N, K] with STRIP outputs side by side, so that a product streams through memory."""

    def __init__(
        self, shape: tuple[int, int, int], storage: Storage, rounding: Rounding | None = None
    ) -> None:
        self.count, self.outputs, inputs = shape
        self.rounding, self._storage = rounding, storage
        # The scales that `_factors` are made from.
        self._shared = torch.ones(self.count, 1, dtype=torch.float32)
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
                self._shared = torch.ones(storage.scale_shape(shape), dtype=torch.float32)
        else:
            encoding, dtype, length = PLAIN[storage], storage, inputs
        data, self._data = _zeros((self.count, strips, length, STRIP), dtype)
        scales, self._scales = _zeros((self.count, strips, groups, STRIP), scale_dtype)
        self._factors = torch.ones(self.count, strips, -(-inputs // DEPTH), dtype=torch.float32)
        factors = self._factors.flatten(0, 1).numpy()
        pitch = STRIP * ENCODINGS[encoding].bits // 8
        self.strips = Strips(
            data, encoding, factors, scales, scale_type, group, strips, inputs, pitch
        )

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
        values, shared = read_strips(self._data[matrix], self.outputs), self._shared[matrix]
        if not isinstance(scheme, Scheme):
            return values
        scale = read_strips(self._scales[matrix], self.outputs) if self._scales.numel() else shared
        return QuantizedTensor(values, scale, scheme, shared if scheme.has_global_scale else None)

    def decoded(self, index: int) -> Tensor:
        threads()
        out = torch.empty(self.strips.inputs, self.strips.strips * STRIP, dtype=torch.float32)
        _decode(self.strips, index, out.numpy())
        return out[:, : self.outputs].T

    def _shared_scales(self, source: QuantizedTensor) -> Tensor:
        if source.global_scale is not None:
            # Dialects store g or 1/g. Going by way of 1/g gives both the same bits.
            divisor = source.global_scale if source.inverted else 1 / source.global_scale
            return (E4M3_DECODED / divisor)[..., None]
        if self._scales.numel():
            return torch.ones((), dtype=torch.float32)
        rows, columns = source.scheme.block_of(source.shape)
        assert self.outputs <= rows or rows % STRIP == 0
        assert self.strips.inputs <= columns or columns % DEPTH == 0
        bands = np.arange(0, self.outputs, STRIP) // rows
        blocks = np.arange(0, self.strips.inputs, DEPTH) // columns
        return torch.from_numpy(source.block_scales().numpy().take(bands, 1).take(blocks, 2))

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
