"""Quantizing weights. The input is read where it lies, in its own type and with its own strides."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from torch import Tensor

from lowroll.formats import Element, QuantizedTensor, Scheme
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I8, LANES, Value, call_apart, operation
from lowroll.kernels.cpu.encodings import E2M1, ENCODINGS, PLAIN, encode
from lowroll.kernels.cpu.jit import Array, array, kernel, threads
from lowroll.kernels.cpu.scaling import (
    Recipe,
    divisor_of,
    find_scales,
    group_maxima,
    recipe_for,
    store_scale_bytes,
)

# A thread takes neighbouring blocks of about this many columns together, row by row. That reads
# memory in long runs, and what the first sweep fetched is still in cache for the second.
_SWEEP = 4096
# The rows that a thread takes at a time where the format does not say.
_BAND = 16


class _Source(NamedTuple):
    """A stack of matrices: its first byte, and where each matrix begins, in elements after that."""

    data: Array
    encoding: int
    origins: Array
    row_stride: int
    column_stride: int
    rows: int
    columns: int


def _source(tensor: Tensor) -> _Source:
    origins = np.zeros(1, np.int64)
    for size, stride in zip(tensor.shape[:-2], tensor.stride(), strict=False):
        origins = (origins[:, None] + np.arange(size) * stride).ravel()
    data = tensor.as_strided([1], [1]).view(torch.uint8).numpy()
    return _Source(data, PLAIN[tensor.dtype], origins, *tensor.stride()[-2:], *tensor.shape[-2:])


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
            encoded = encode(kind.decode(raw) / scale, Element.E4M3)
            simd.scatter(codes, left + offset, encoded, lanes, lanes.like(1))

        start = row.at(left * stride, kind.element)
        simd.sweep(start, simd.minimum(side, count - left), stride, visit)


def _emit_widening(encoding: int, row: Value, count: Value, stride: Value, out: Value) -> None:
    def visit(raw: Value, offset: Value, lanes: Value) -> None:
        simd.store(out, offset, ENCODINGS[encoding].decode(raw), lanes)

    simd.sweep(row, count, stride, visit)


def _call_for(
    encoding: Value, emit: Callable[..., None], data: Value, at: Value, *rest: Value
) -> None:
    for candidate in PLAIN.values():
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
    for candidate in PLAIN.values():
        with encoding.equals(candidate).when():
            vector.set(simd.load_as(candidate, largest.at(block * LANES, F32), block.like(0)))
    return simd.max_magnitude(vector.get())


@operation(types.none)
def _widen_row(
    encoding: Value, data: Value, at: Value, count: Value, stride: Value, out: Value
) -> None:
    _call_for(encoding, _emit_widening, data, at, count, stride, out)


@operation(types.none)
def _store_codes(codes: Value, index: Value, values: Value, element: Value) -> None:
    """A whole vector's codes, at the place of value number `index`."""
    with codes.builder.if_else(element.equals(E2M1).ir) as (pairs, singles):
        with pairs:
            codes.at(index >> 1, I8).write(encode(values, Element.E2M1))
        with singles:
            codes.at(index, I8).write(encode(values, Element.E4M3))


@kernel(parallel=True)
def _band_maxima(source: _Source, maxima: Array) -> None:
    data, encoding, origins, row_stride, stride, rows, columns = source
    matrices, bands = maxima.shape
    for item in prange(matrices * bands):
        matrix, band = divmod(np.int64(item), bands)
        largest = np.zeros(LANES, np.float32)
        for row in range(band * _BAND, min(rows, (band + 1) * _BAND)):
            at = origins[matrix] + row * row_stride
            _row_maxima(encoding, data, at, columns, stride, columns, largest)
        maxima[matrix, band] = _block_maximum(encoding, largest, 0)


@kernel(parallel=True)
def _quantize_blocks(
    source: _Source,
    block: tuple[int, int],
    recipe: Recipe,
    overall: Array,
    codes: Array,
    scales: Array,
) -> None:
    """FP8 with fp32 scales, in blocks of any size."""
    data, encoding, origins, row_stride, stride, rows, columns = source
    matrices, bands, blocks = scales.shape
    (height, side), together = block, max(1, _SWEEP // block[1])
    sweeps = (blocks + together - 1) // together
    for item in prange(matrices * sweeps * bands):
        rest, band = divmod(np.int64(item), bands)
        matrix, sweep = divmod(rest, sweeps)
        top, bottom = band * height, min(rows, (band + 1) * height)
        left = sweep * together * side
        count, origin = min(together * side, columns - left), origins[matrix] + left * stride
        own = scales[matrix, band, sweep * together : (sweep + 1) * together]

        largest = np.zeros(len(own) * LANES, np.float32)
        for row in range(top, bottom):
            _row_maxima(encoding, data, origin + row * row_stride, count, stride, side, largest)
        for b in range(len(own)):
            own[b] = _block_maximum(encoding, largest, b)
        find_scales(own, len(own), recipe, overall[matrix])
        for row in range(top, bottom):
            at, target = origin + row * row_stride, codes[matrix, row, left:]
            _row_codes(encoding, data, at, count, stride, side, own, target, height * row_stride)


@kernel(parallel=True)
def _quantize_groups(
    source: _Source, side: int, recipe: Recipe, overall: Array, codes: Array, stored: Array
) -> None:
    """Short groups within a row, of whole vectors, with scales of one byte."""
    data, encoding, origins, row_stride, stride, rows, columns = source
    bands, groups = (rows + _BAND - 1) // _BAND, columns // side
    for item in prange(len(origins) * bands):
        matrix, band = divmod(int(np.int64(item)), bands)
        values, scales = np.empty(columns, np.float32), np.empty(groups, np.float32)
        for row in range(band * _BAND, min(rows, (band + 1) * _BAND)):
            _widen_row(encoding, data, origins[matrix] + row * row_stride, columns, stride, values)
            group_maxima(values, 0, columns, side, scales)
            find_scales(scales, groups, recipe, overall[matrix])
            number = matrix * rows + row
            for g in range(0, groups, LANES):
                some = simd.load(scales, g, groups - g)
                store_scale_bytes(stored, number * groups + g, some, groups - g, recipe.scale_type)
            for g in range(groups):
                divisor = simd.splat(divisor_of(scales[g], recipe, overall[matrix]))
                for i in range(g * side, (g + 1) * side, LANES):
                    scaled = simd.load(values, i, LANES) / divisor
                    _store_codes(codes, number * columns + i, scaled, recipe.element)


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.stride(-2) == 1 < tensor.stride(-1)


def amax(tensor: Tensor) -> Tensor:
    tensor = tensor.mT if _is_transposed(tensor) else tensor
    if not tensor.numel():
        return torch.zeros(*tensor.shape[:-2], 1)
    threads()
    maxima = np.empty((*tensor.shape[:-2], -(-tensor.shape[-2] // _BAND)), np.float32)
    _band_maxima(_source(tensor), maxima.reshape(-1, maxima.shape[-1]))
    return torch.from_numpy(maxima.max(-1, keepdims=True))


def quantize(tensor: Tensor, scheme: Scheme, overall: Tensor | None = None) -> QuantizedTensor:
    if scheme.has_overall_scale and overall is None:
        overall = scheme.overall_scale(amax(tensor))
    grouped, shape = scheme.scale_type is not Element.FP32, tensor.shape
    if _is_transposed(tensor) and not grouped:
        # A transposed view is read along its memory, and only the codes are turned around.
        turned = quantize(tensor.mT, replace(scheme, block=scheme.block[::-1]), overall)
        scale = turned.scale if scheme.has_overall_scale else turned.scale.mT.contiguous()
        return QuantizedTensor(turned.codes.mT.contiguous(), scale, scheme)

    # One scale for a whole matrix is handed to each band of rows, so that threads can share it.
    cut = replace(scheme, block=(_BAND, None)) if scheme.block == (None, None) else scheme
    # NumPy asks for huge pages, which makes fresh memory several times cheaper to touch.
    codes = np.empty(scheme.codes_shape(shape), np.uint8)
    scales = np.ones(cut.grid_shape(shape), np.uint8 if grouped else np.float32)
    if tensor.numel():
        threads()
        source, block, recipe = _source(tensor), cut.block_of(shape), recipe_for(scheme)
        given = torch.zeros(len(source.origins)) if overall is None else overall.flatten()
        arrays = array(given), *(each.reshape(-1, *each.shape[-2:]) for each in (codes, scales))
        if grouped:
            assert shape[-1] % block[1] == 0
            _quantize_groups(source, block[1], recipe, *arrays)
        else:
            _quantize_blocks(source, block, recipe, *arrays)
    if cut is not scheme:
        scales = scales.max(-2) if shape[-2] else np.ones(scheme.scale_shape(shape), np.float32)
    global_scale = overall if scheme.has_global_scale else None
    return QuantizedTensor(torch.from_numpy(codes), torch.from_numpy(scales), scheme, global_scale)
