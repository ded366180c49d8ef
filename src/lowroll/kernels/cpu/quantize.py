"""Quantizing weights. The input is read where it lies, in its own type and with its own strides."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.formats.scheme import SEARCH_STEPS
from lowroll.kernels.cpu import quantize_loops as loops
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.encodings import E2M1, PLAIN
from lowroll.kernels.cpu.jit import Array, array, helper, parallel
from lowroll.kernels.cpu.scale_search import search_scales
from lowroll.kernels.cpu.scales import Recipe, find_scales, recipe_for, store_scales, to_divisors

# A sweep is neighbouring blocks of about this many columns, which a thread takes row by row. That
# reads memory in long runs, and what was fetched for the maxima is still in cache for the codes.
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
    """Describe a tensor's memory without copying it."""
    origins = np.zeros(1, np.int64)
    for size, stride in zip(tensor.shape[:-2], tensor.stride(), strict=False):
        origins = (origins[:, None] + np.arange(size) * stride).ravel()
    data = tensor.as_strided([1], [1]).view(torch.uint8).numpy()
    return _Source(data, PLAIN[tensor.dtype], origins, *tensor.stride()[-2:], *tensor.shape[-2:])


@parallel
def _band_maxima(item: int, source: _Source, maxima: Array) -> None:
    """Find the largest magnitude in one band of rows."""
    data, encoding, origins, row_stride, stride, rows, columns = source
    matrix, band = divmod(item, maxima.shape[1])
    largest = np.zeros(LANES, np.float32)
    for row in range(band * _BAND, min(rows, (band + 1) * _BAND)):
        at = origins[matrix] + row * row_stride
        loops.row_maxima(encoding, data, at, columns, stride, columns, largest)
    maxima[matrix, band] = loops.block_maximum(encoding, largest, 0)


@helper
def _locate(
    source: _Source, block: tuple[int, int], per_item: int, item: int
) -> tuple[int, int, int, int, int, int]:
    """Return a sweep's matrix, band and first block, its offset, and its rows and columns."""
    height, side = block
    width = per_item * side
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
    """Quantize to FP8 with fp32 scales, in blocks of any size.

    While a thread encodes one sweep it finds the maxima of the next, so memory is never waited for.
    """
    data, encoding, _, row_stride, stride, _, _ = source
    matrices, bands, blocks = scales.shape
    height, side = block
    per_item = max(1, _SWEEP // side)
    items = matrices * bands * ((blocks + per_item - 1) // per_item)
    start, end = worker * items // workers, (worker + 1) * items // workers
    largest = np.empty(per_item * LANES, np.float32)
    for item in range(start - 1, end if start < end else -1):
        matrix, band, first, at, rows, count = _locate(source, block, per_item, max(item, start))
        next_item = _locate(source, block, per_item, min(item + 1, end - 1))
        rows, next_rows = rows * (item >= start), next_item[4] * (item + 1 < end)
        for i in range(0, len(largest), LANES):
            simd.store(largest, i, simd.splat(0.0), LANES)
        divisors = scales[matrix, band, first:]
        ahead = next_item[3] - at
        for row in range(max(rows, next_rows)):
            here = at + row * row_stride
            if row < rows:
                target = codes[matrix, band * height + row, first * side :]
                loops.row_codes(encoding, data, here, count, stride, side, divisors, target, ahead)
            if row < next_rows:
                loops.row_maxima(encoding, data, here + ahead, next_item[5], stride, side, largest)
        if next_rows:
            next_scales = scales[next_item[0], next_item[1], next_item[2] : next_item[2] + per_item]
            for b in range(len(next_scales)):
                next_scales[b] = loops.block_maximum(encoding, largest, b)
            find_scales(next_scales, len(next_scales), recipe, overall[next_item[0]])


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
    """Quantize a band of rows in groups of one or two vectors, with scales of one byte.

    Numba compiles the search only where there are `steps`.
    """
    data, encoding, origins, row_stride, stride, rows, columns = source
    bands, groups = (rows + _BAND - 1) // _BAND, columns // side
    matrix, band = divmod(item, bands)
    copy = np.zeros(columns + LANES * side, np.float32)
    temp = np.empty(LANES * side, np.float32)
    scales = np.empty(groups + LANES, np.float32)
    bits = 4 if recipe.element == E2M1 else 8
    for row in range(band * _BAND, min(rows, (band + 1) * _BAND)):
        at = origins[matrix] + row * row_stride
        number = matrix * rows + row
        loops.group_maxima(encoding, data, at, columns, stride, side, copy, scales)
        find_scales(scales, groups, recipe, overall[matrix])
        if steps is not None:
            kind = recipe.scale_type
            search_scales(encoding, copy, side, scales, groups, kind, overall[matrix], steps, temp)
        for g in range(0, groups, LANES):
            vector = simd.load(scales, g, LANES)
            store_scales(stored, number * groups + g, vector, groups - g, recipe.scale_type)
        to_divisors(scales, groups, recipe, overall[matrix])
        loops.group_codes(encoding, copy, 0, columns, side, scales, bits, codes[matrix, row])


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
    shape = tensor.shape
    if _is_transposed(tensor) and not scheme.is_grouped:
        # A transposed view is read along its memory, and only the codes are transposed.
        flipped = quantize(tensor.mT, replace(scheme, block=scheme.block[::-1]), overall)
        scale = flipped.scale if scheme.has_overall_scale else flipped.scale.mT.contiguous()
        return QuantizedTensor(flipped.codes.mT.contiguous(), scale, scheme)

    # One scale for a whole matrix is handed to each band of rows, so that threads can share it.
    banded = replace(scheme, block=(_BAND, None)) if scheme.is_per_tensor else scheme
    # NumPy asks for huge pages, which makes fresh memory several times cheaper to touch.
    codes = np.empty(scheme.codes_shape(shape), np.uint8)
    scales = np.ones(banded.grid_shape(shape), np.uint8 if scheme.is_grouped else np.float32)
    if tensor.numel():
        source = _source(tensor)
        block = banded.block_of(shape)
        matrices = len(source.origins)
        overalls = np.zeros(matrices, np.float32) if overall is None else array(overall.flatten())
        outputs = (out.reshape(-1, *out.shape[-2:]) for out in (codes, scales))
        arguments = recipe_for(scheme), overalls, *outputs
        if scheme.is_grouped:
            assert shape[-1] % block[1] == 0
            assert block[1] in (LANES, 2 * LANES)
            searches = scheme.scale_rule == "mse"
            steps = np.array(SEARCH_STEPS[scheme.scale_type]) if searches else None
            bands = matrices * -(-source.rows // _BAND)
            _quantize_groups(bands, source, block[1], *arguments, steps)
        else:
            workers = torch.get_num_threads()
            _quantize_blocks(workers, source, block, *arguments, workers)
    if scheme.is_per_tensor:
        scales = scales.max(-2) if shape[-2] else np.ones(scheme.scale_shape(shape), np.float32)
    global_scale = overall if scheme.has_global_scale else None
    return QuantizedTensor(torch.from_numpy(codes), torch.from_numpy(scales), scheme, global_scale)
