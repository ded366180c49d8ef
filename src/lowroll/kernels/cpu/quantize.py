"""Block FP8 of weights and of activations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from torch import Tensor

from lowroll.formats import ACTIVATIONS, E4M3_MAX, QuantizedTensor, Scheme
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, LANES, Value, call_apart, operation
from lowroll.kernels.cpu.encodings import ENCODING_OF, ENCODINGS
from lowroll.kernels.cpu.jit import Array, helper, kernel, threads

GROUP = ACTIVATIONS.block[1]
# A thread takes neighbouring blocks of about this many columns together, row by row. That reads
# memory in long runs, and what the first sweep fetched is still in cache for the second.
_SWEEP = 4096


@helper
def _scale_for(amax: float, power_of_two: bool) -> np.float32:
    scale = np.float32(amax) / np.float32(E4M3_MAX)
    if scale == 0:
        return np.float32(1)
    if power_of_two and np.isfinite(scale):
        bits = np.float32(scale).view(np.int32)
        return np.int32((bits + 0x7FFFFF) & 0x7F800000).view(np.float32)
    return scale


def _emit_maxima(
    encoding: int, row: Value, count: Value, stride: Value, side: Value, largest: Value
) -> None:
    """Fold one row into a running vector of maxima for each block, without decoding it."""
    element = ENCODINGS[encoding].element
    with ((count + side - 1) / side).times() as block:
        slot = largest.at(block * LANES, F32)
        running = slot.read(ir.VectorType(element, LANES)).variable()

        def visit(raw: Value, offset: Value, lanes: Value) -> None:
            running.set(simd.larger_magnitude(running.get(), raw))

        left = block * side
        simd.sweep(row.at(left * stride, element), simd.minimum(side, count - left), stride, visit)
        slot.write(running.get())


def _emit_codes(
    encoding: int,
    row: Value,
    count: Value,
    stride: Value,
    side: Value,
    scales: Value,
    codes: Value,
    ahead: Value,
) -> None:
    """Encode one row, and meanwhile fetch the one that lies `ahead` elements further on."""
    kind = ENCODINGS[encoding]
    with ((count + side - 1) / side).times() as block:
        left, scale = block * side, simd.splat_at(scales, block)

        def visit(raw: Value, offset: Value, lanes: Value) -> None:
            simd.prefetch(row.at(ahead + left + offset, kind.element))
            simd.store_e4m3(codes, left + offset, kind.decode(raw) / scale, lanes)

        start = row.at(left * stride, kind.element)
        simd.sweep(start, simd.minimum(side, count - left), stride, visit)


def _call_for(
    encoding: Value, emit: Callable[..., None], data: Value, at: Value, *rest: Value
) -> None:
    for candidate in ENCODING_OF.values():
        with encoding.equals(candidate).when():
            row = data.at(at, ENCODINGS[candidate].element)
            call_apart(f"{emit.__name__}.{candidate}", partial(emit, candidate), row, *rest)


@operation(types.none)
def _row_maxima(
    encoding: Value,
    data: Value,
    at: Value,
    count: Value,
    stride: Value,
    side: Value,
    largest: Value,
) -> None:
    _call_for(encoding, _emit_maxima, data, at, count, stride, side, largest)


@operation(types.none)
def _row_codes(
    encoding: Value,
    data: Value,
    at: Value,
    count: Value,
    stride: Value,
    side: Value,
    scales: Value,
    codes: Value,
    ahead: Value,
) -> None:
    _call_for(encoding, _emit_codes, data, at, count, stride, side, scales, codes, ahead)


@operation(types.float32)
def _block_maximum(encoding: Value, largest: Value, block: Value) -> Value:
    vector = largest.constant(F32, 0).variable()
    for candidate in ENCODING_OF.values():
        with encoding.equals(candidate).when():
            vector.set(simd.load_as(candidate, largest.at(block * LANES, F32), block.like(0)))
    return simd.max_magnitude(vector.get())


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
    (height, side), together = block, max(1, _SWEEP // block[1])
    sweeps = (blocks + together - 1) // together
    for item in prange(matrices * sweeps * bands):
        rest, band = divmod(np.int64(item), bands)
        matrix, sweep = divmod(rest, sweeps)
        top, bottom = band * height, min(rows, (band + 1) * height)
        left = sweep * together * side
        count, origin = min(together * side, columns - left), origins[matrix] + left * strides[1]
        own = scales[matrix, band, sweep * together : (sweep + 1) * together]

        largest = np.zeros(len(own) * LANES, np.float32)
        for row in range(top, bottom):
            _row_maxima(encoding, data, origin + row * strides[0], count, strides[1], side, largest)
        for b in range(len(own)):
            own[b] = _scale_for(_block_maximum(encoding, largest, b), power_of_two)
        for row in range(top, bottom):
            at, target = origin + row * strides[0], codes[matrix, row, left:]
            _row_codes(
                encoding, data, at, count, strides[1], side, own, target, height * strides[0]
            )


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
            (tensor.stride(-2), tensor.stride(-1)),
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
