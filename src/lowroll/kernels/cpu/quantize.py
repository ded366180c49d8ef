"""Block FP8 of weights and of activations."""

from dataclasses import replace

import numpy as np
import torch
from numba import prange, types
from torch import Tensor

from lowroll.formats import ACTIVATIONS, E4M3_MAX, QuantizedTensor, Scheme
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import ENCODING_OF
from lowroll.kernels.cpu.jit import Array, helper, kernel, threads

GROUP = ACTIVATIONS.block[1]
# A thread takes neighbouring blocks of about this many columns together, row by row. That reads
# memory in long runs, and what the first sweep fetched is still in cache for the second.
_SWEEP = 512


@helper
def _scale_for(amax: float, power_of_two: bool) -> np.float32:
    scale = np.float32(amax) / np.float32(E4M3_MAX)
    if scale == 0:
        return np.float32(1)
    if power_of_two and np.isfinite(scale):
        bits = np.float32(scale).view(np.int32)
        return np.int32((bits + 0x7FFFFF) & 0x7F800000).view(np.float32)
    return scale


@operation(VECTOR)
def _run_maximum(
    encoding: Value, data: Value, index: Value, count: Value, stride: Value, so_far: Value
) -> Value:
    largest = so_far.variable()

    def visit(x: Value, offset: Value, left: Value) -> None:
        largest.set(simd.larger_magnitude(largest.get(), x))

    simd.sweep(encoding, data, index, count, stride, visit)
    return largest.get()


@operation(types.none)
def _encode_run(
    encoding: Value,
    data: Value,
    index: Value,
    count: Value,
    stride: Value,
    scale: Value,
    codes: Value,
    target: Value,
) -> None:
    def visit(x: Value, offset: Value, left: Value) -> None:
        simd.store_e4m3(codes, target + offset, x / scale.broadcast(), left)

    simd.sweep(encoding, data, index, count, stride, visit)


@kernel(parallel=True)
def _quantize(
    data: Array,
    encoding: int,
    origins: Array,
    strides: tuple[int, int],
    block: tuple[int, int],
    power_of_two: bool,
    codes: Array,
    scales: Array,
) -> None:
    _, rows, columns = codes.shape
    matrices, bands, blocks = scales.shape
    together = max(1, _SWEEP // block[1])
    sweeps = (blocks + together - 1) // together
    for item in prange(matrices * bands * sweeps):
        rest, sweep = divmod(np.int64(item), sweeps)
        matrix, band = divmod(rest, bands)
        top, bottom = band * block[0], min(rows, (band + 1) * block[0])
        first, last = sweep * together, min(blocks, (sweep + 1) * together)
        largest = np.zeros(together * LANES, np.float32)

        for row in range(top, bottom):
            for b in range(first, last):
                left, count = b * block[1], min(block[1], columns - b * block[1])
                at = origins[matrix] + row * strides[0] + left * strides[1]
                amax = simd.load(largest, (b - first) * LANES, LANES)
                amax = _run_maximum(encoding, data, at, count, strides[1], amax)
                simd.store(largest, (b - first) * LANES, amax, LANES)

        for b in range(first, last):
            amax = simd.load(largest, (b - first) * LANES, LANES)
            scales[matrix, band, b] = _scale_for(simd.max_magnitude(amax), power_of_two)

        for row in range(top, bottom):
            for b in range(first, last):
                left, count = b * block[1], min(block[1], columns - b * block[1])
                at = origins[matrix] + row * strides[0] + left * strides[1]
                scale, target = scales[matrix, band, b], (matrix * rows + row) * columns + left
                _encode_run(encoding, data, at, count, strides[1], scale, codes, target)


def _origins(tensor: Tensor) -> Array:
    """Where each matrix of a stack begins, in elements after the first."""
    origins = np.zeros(1, np.int64)
    for size, stride in zip(tensor.shape[:-2], tensor.stride(), strict=False):
        origins = (origins[:, None] + np.arange(size) * stride).ravel()
    return origins


def quantize(tensor: Tensor, scheme: Scheme) -> QuantizedTensor:
    if tensor.stride(-2) == 1 < tensor.stride(-1):
        # A transposed view is read along its memory, and only the codes are turned around.
        turned = quantize(tensor.mT, replace(scheme, block=scheme.block[::-1]))
        return QuantizedTensor(turned.codes.mT.contiguous(), turned.scale.mT.contiguous(), scheme)
    # NumPy asks for huge pages, which makes fresh memory several times cheaper to touch.
    codes = np.empty(tensor.shape, np.uint8)
    scales = np.empty(scheme.scale_shape(tensor.shape), np.float32)
    if tensor.numel():
        # The kernel follows the strides itself, so all that it needs is the first element.
        data = tensor.as_strided([1], [1]).view(torch.uint8).numpy()
        threads()
        _quantize(
            data,
            ENCODING_OF[tensor.dtype],
            _origins(tensor),
            tensor.stride()[-2:],
            scheme.block,
            scheme.scale_rule == "ue8m0",
            codes.reshape(-1, *codes.shape[-2:]),
            scales.reshape(-1, *scales.shape[-2:]),
        )
    return QuantizedTensor(torch.from_numpy(codes), torch.from_numpy(scales), scheme)


@helper
def round_group(source: Array, target: Array, start: int, end: int) -> None:
    """Quantize activations that share a scale, and write the values that their codes stand for."""
    amax = simd.splat(0.0)
    for i in range(start, end, LANES):
        amax = simd.larger_magnitude(amax, simd.load(source, i, end - i))
    scale = simd.splat(_scale_for(simd.max_magnitude(amax), False))
    for i in range(start, end, LANES):
        rounded = simd.round_to_e4m3(simd.load(source, i, end - i) / scale)
        simd.store(target, i, rounded * scale, end - i)


@kernel(parallel=True)
def _round_rows(x: Array, out: Array) -> None:
    rows, width = x.shape
    for row in prange(rows):
        origin = np.int64(row) * width
        for start in range(0, width, GROUP):
            round_group(x, out, origin + start, origin + min(width, start + GROUP))


def round_activations(x: Array) -> Array:
    """[T, K] after dynamic quantization. It stays in fp32, which is what the CPU multiplies."""
    out = np.empty_like(x)
    _round_rows(x, out)
    return out
