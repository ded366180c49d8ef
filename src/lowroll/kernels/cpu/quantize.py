"""Quantizing weights. The input is read where it lies, in its own type and with its own strides."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowroll.formats import Element, QuantizedTensor, Scheme
from lowroll.formats.scheme import SEARCH_STEPS
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.encodings import E2M1, PLAIN
from lowroll.kernels.cpu.jit import Array, array, helper, parallel
from lowroll.kernels.cpu.scaling import (
    Recipe,
    find_scales,
    recipe_for,
    store_scale_bytes,
    to_divisors,
)
from lowroll.kernels.cpu.searching import search_scales
from lowroll.kernels.cpu.sweeps import (
    block_maximum,
    group_codes,
    group_maxima,
    row_codes,
    row_maxima,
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


@parallel
def _band_maxima(item: int, source: _Source, maxima: Array) -> None:
    data, encoding, origins, row_stride, stride, rows, columns = source
    matrix, band = divmod(item, maxima.shape[1])
    largest = np.zeros(LANES, np.float32)
    for row in range(band * _BAND, min(rows, (band + 1) * _BAND)):
        at = origins[matrix] + row * row_stride
        row_maxima(encoding, data, at, columns, stride, columns, largest)
    maxima[matrix, band] = block_maximum(encoding, largest, 0)


@helper
def _locate(
    source: _Source, block: tuple[int, int], together: int, item: int
) -> tuple[int, int, int, int, int, int]:
    """A sweep's matrix, band and first block; where it begins; and its rows and columns."""
    (height, side), width = block, together * block[1]
    rest, band = divmod(item, (source.rows + height - 1) // height)
    matrix, sweep = divmod(rest, (source.columns + width - 1) // width)
    top, left = band * height, sweep * width
    origin = source.origins[matrix] + top * source.row_stride + left * source.column_stride
    size = min(height, source.rows - top), min(width, source.columns - left)
    return matrix, band, left // side, origin, size[0], size[1]


@parallel
def _quantize_blocks(
    worker: int,
    source: _Source,
    block: tuple[int, int],
    recipe: Recipe,
    overall: Array,
    codes: Array,
    scales: Array,
    workers: int,
) -> None:
    """FP8 with fp32 scales, in blocks of any size.

    While a thread encodes one sweep it finds the maxima of the next, so memory is never waited for.
    """
    data, encoding, _, row_stride, stride, _, _ = source
    matrices, bands, blocks = scales.shape
    (height, side), together = block, max(1, _SWEEP // block[1])
    items = matrices * bands * ((blocks + together - 1) // together)
    start, end = worker * items // workers, (worker + 1) * items // workers
    largest = np.empty(together * LANES, np.float32)
    for item in range(start - 1, end if start < end else -1):
        matrix, band, first, at, rows, count = _locate(source, block, together, max(item, start))
        coming = _locate(source, block, together, min(item + 1, end - 1))
        rows, next_rows = rows * (item >= start), coming[4] * (item + 1 < end)
        for i in range(0, len(largest), LANES):
            simd.store(largest, i, simd.splat(0.0), LANES)
        own, ahead = scales[matrix, band, first:], coming[3] - at
        for row in range(max(rows, next_rows)):
            here = at + row * row_stride
            if row < rows:
                target = codes[matrix, band * height + row, first * side :]
                row_codes(encoding, data, here, count, stride, side, own, target, ahead)
            if row < next_rows:
                row_maxima(encoding, data, here + ahead, coming[5], stride, side, largest)
        if next_rows:
            found = scales[coming[0], coming[1], coming[2] : coming[2] + together]
            for b in range(len(found)):
                found[b] = block_maximum(encoding, largest, b)
            find_scales(found, len(found), recipe, overall[coming[0]])


@parallel
def _quantize_groups(
    item: int,
    source: _Source,
    side: int,
    recipe: Recipe,
    overall: Array,
    codes: Array,
    stored: Array,
    steps: Array | None,
) -> None:
    """Short groups within a row, of one or two vectors, with scales of one byte.

    Numba compiles the search only where there are `steps`.
    """
    data, encoding, origins, row_stride, stride, rows, columns = source
    bands, groups = (rows + _BAND - 1) // _BAND, columns // side
    matrix, band = divmod(item, bands)
    copy = np.zeros(columns + LANES * side, np.float32)
    turned = np.empty(LANES * side, np.float32)
    scales, bits = np.empty(groups + LANES, np.float32), 4 if recipe.element == E2M1 else 8
    for row in range(band * _BAND, min(rows, (band + 1) * _BAND)):
        at, number = origins[matrix] + row * row_stride, matrix * rows + row
        group_maxima(encoding, data, at, columns, stride, side, copy, scales)
        find_scales(scales, groups, recipe, overall[matrix])
        if steps is not None:
            kind, factor = recipe.scale_type, overall[matrix]
            search_scales(encoding, copy, side, scales, groups, kind, factor, steps, turned)
        for g in range(0, groups, LANES):
            some = simd.load(scales, g, LANES)
            store_scale_bytes(stored, number * groups + g, some, groups - g, recipe.scale_type)
        to_divisors(scales, groups, recipe, overall[matrix])
        group_codes(encoding, copy, columns, side, scales, bits, codes[matrix, row])


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.stride(-2) == 1 < tensor.stride(-1)


def amax(tensor: Tensor) -> Tensor:
    tensor = tensor.mT if _is_transposed(tensor) else tensor
    if not tensor.numel():
        return torch.zeros(*tensor.shape[:-2], 1, dtype=torch.float32)
    maxima = np.empty((*tensor.shape[:-2], -(-tensor.shape[-2] // _BAND)), np.float32)
    _band_maxima(maxima.size, _source(tensor), maxima.reshape(-1, maxima.shape[-1]))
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
        source, block, recipe = _source(tensor), cut.block_of(shape), recipe_for(scheme)
        given = (
            torch.zeros(len(source.origins), dtype=torch.float32)
            if overall is None
            else overall.flatten()
        )
        stacks = [each.reshape(-1, *each.shape[-2:]) for each in (codes, scales)]
        arrays = array(given), stacks[0], stacks[1]
        if grouped:
            assert shape[-1] % block[1] == 0
            assert block[1] in (LANES, 2 * LANES)
            steps = (
                np.array(SEARCH_STEPS[scheme.scale_type]) if scheme.scale_rule == "mse" else None
            )
            bands = len(source.origins) * -(-source.rows // _BAND)
            _quantize_groups(bands, source, block[1], recipe, *arrays, steps)
        else:
            workers = torch.get_num_threads()
            _quantize_blocks(workers, source, block, recipe, *arrays, workers)
    if cut is not scheme:
        scales = scales.max(-2) if shape[-2] else np.ones(scheme.scale_shape(shape), np.float32)
    global_scale = overall if scheme.has_global_scale else None
    return QuantizedTensor(torch.from_numpy(codes), torch.from_numpy(scales), scheme, global_scale)
