"""Quantizing weights. The input is read where it lies, in its own type and with its own strides.

Threads take a matrix tile by tile. A tile's codes go to plain rows, or are transposed into a packed
weight while they are still in the cache.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels.cpu.encodings import PLAIN
from lowroll.kernels.cpu.jit import Array, array, helper, parallel
from lowroll.kernels.cpu.panels import PANEL
from lowroll.kernels.cpu.quantize_loops import MAX_BLOCKS, has_short_groups, tile_routine
from lowroll.kernels.cpu.routines import run_routine
from lowroll.kernels.cpu.transpose import transposer

# The width of a tile of tall blocks. That reads memory in long runs, and what was fetched for the
# maxima is still in a cache for the codes.
_SWEEP = 4096


class _Source(NamedTuple):
    """A stack of matrices: its first byte, and where each matrix begins, in elements after that."""

    data: Array
    itemsize: int
    origins: Array
    row_stride: int
    column_stride: int
    rows: int
    columns: int


class _Target(NamedTuple):
    """The bytes of a stack's codes or scales: plain rows, or panels if there is a `transposer`.

    Attributes:
        data: [matrices, rows, bytes], or [matrices, panels, bytes].
        bits: how many a code or a scale takes.
        transposer: the routine that fills a panel, or 0.
        size: the bytes in an element of a panel.
    """

    data: Array
    bits: int
    transposer: int
    size: int


def _source(tensor: Tensor) -> _Source:
    """Describe a tensor's memory without copying it."""
    origins = np.zeros(1, np.int64)
    for size, stride in zip(tensor.shape[:-2], tensor.stride(), strict=False):
        origins = (origins[:, None] + np.arange(size) * stride).ravel()
    data = tensor.as_strided([1], [1]).view(torch.uint8).numpy()
    return _Source(data, tensor.itemsize, origins, *tensor.stride()[-2:], *tensor.shape[-2:])


def _target(tensor: Tensor, bits: int, matrices: int, is_packed: bool) -> _Target:
    rows = tensor.shape[1 if is_packed else -2]
    data = tensor.view(-1).view(torch.uint8).numpy().reshape(matrices, rows, -1)
    return _Target(data, bits, transposer(tensor.itemsize) if is_packed else 0, tensor.itemsize)


@helper
def _locate(source: _Source, tile: tuple[int, int], item: int) -> tuple[int, int, int, int]:
    """Return a tile's matrix, its first row and column, and its offset in elements."""
    rest, across = divmod(item, (source.columns + tile[1] - 1) // tile[1])
    matrix, down = divmod(rest, (source.rows + tile[0] - 1) // tile[0])
    top, left = down * tile[0], across * tile[1]
    origin = source.origins[min(matrix, len(source.origins) - 1)]
    return matrix, top, left, origin + top * source.row_stride + left * source.column_stride


@helper
def _room(
    target: _Target, matrix: int, top: int, left: int, rows: int, columns: int
) -> tuple[Array, int]:
    """Return where a routine is to write a tile's codes or scales, and the pitch of its rows."""
    if not target.transposer:
        return target.data[matrix, top, left * target.bits // 8 :], target.data.shape[2]
    pitch = (columns * target.bits // 8 + target.size - 1) // target.size * target.size
    return np.empty(rows * pitch, np.uint8), pitch


@helper
def _pack(
    target: _Target, matrix: int, top: int, left: int, rows: int, room: tuple[Array, int]
) -> None:
    """Move what a routine wrote into panels, if that is where it belongs."""
    tile, columns = room[0], room[1] // target.size
    for first in range(0, rows if target.transposer else 0, PANEL):
        panel = target.data[matrix, (top + first) // PANEL, left * target.bits // 8 * PANEL :]
        height = min(PANEL, rows - first)
        arguments = tile[first * room[1] :], columns, panel, PANEL, height, columns
        run_routine(target.transposer, arguments)


@parallel
def _quantize_tile(
    item: int,
    routine: int,
    source: _Source,
    tile: tuple[int, int],
    block: tuple[int, int],
    overall: Array,
    codes: _Target,
    scales: _Target,
) -> None:
    matrix, top, left, at = _locate(source, tile, item)
    rows, columns = min(tile[0], source.rows - top), min(tile[1], source.columns - left)
    height, side = block
    code_room = _room(codes, matrix, top, left, rows, columns)
    scale_room = _room(scales, matrix, top // height, left // side, rows, (columns - 1) // side + 1)
    first = source.data.ctypes.data + np.uint64(at * source.itemsize)
    layout = first, source.row_stride, source.column_stride, _locate(source, tile, item + 1)[3] - at
    sizes = rows, columns, height, side, overall[matrix:]
    run_routine(routine, layout + sizes + code_room + scale_room)
    _pack(codes, matrix, top, left, rows, code_room)
    _pack(scales, matrix, top, left // side, rows, scale_room)


def _run(
    tensor: Tensor, scheme: Scheme | None, overall: Tensor | None, codes: _Target, scales: _Target
) -> None:
    """Quantize every tile, or with no scheme find the maxima of bands of PANEL rows."""
    source = _source(tensor)
    height, side = block = _banded(scheme).block_of(tensor.shape)
    width = side * min(MAX_BLOCKS, source.columns if height == 1 else max(1, _SWEEP // side))
    if scheme and has_short_groups(scheme):
        assert source.columns % side == 0
        width = source.columns
    tile = PANEL if height == 1 else height, width
    matrices = len(source.origins)
    overalls = np.zeros(matrices, np.float32) if overall is None else array(overall.flatten())
    items = matrices * -(-source.rows // tile[0]) * -(-source.columns // width)
    routine = tile_routine(scheme, PLAIN[tensor.dtype])
    _quantize_tile(items, routine, source, tile, block, overalls, codes, scales)


def _banded(scheme: Scheme | None) -> Scheme:
    """Hand one scale for a whole matrix to each band of rows, so that threads can share it."""
    return scheme if scheme and not scheme.is_per_tensor else Scheme(block=(PANEL, None))


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate with NumPy, whose huge pages make fresh memory several times cheaper to touch."""
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def is_transposed(tensor: Tensor) -> bool:
    return tensor.stride(-2) == 1 < tensor.stride(-1)


def amax(tensor: Tensor) -> Tensor:
    tensor = tensor.mT if is_transposed(tensor) else tensor
    if not tensor.numel():
        return torch.zeros(*tensor.shape[:-2], 1, dtype=torch.float32)
    maxima = _empty(_banded(None).grid_shape(tensor.shape), torch.float32)
    bands = _target(maxima, 32, tensor.shape[:-2].numel(), False)
    _run(tensor, None, None, bands, bands)  # which writes no codes
    return torch.from_numpy(maxima.numpy().max(-2))


def quantize_into(
    tensor: Tensor, scheme: Scheme, overall: Tensor | None, codes: Tensor, scales: Tensor | None
) -> Tensor:
    """Quantize into `codes` and any `scales`, which are panels if they have another axis.

    Return the scales: those that were given, or else plain ones.
    """
    if scales is None:
        scales = _empty(_banded(scheme).grid_shape(tensor.shape), scheme.scale_type.dtype)
    if not tensor.numel():
        return scales.new_ones(scheme.scale_shape(tensor.shape))
    matrices = tensor.shape[:-2].numel()
    pairs = (codes, scheme.bits), (scales, scheme.scale_type.bits)
    targets = (_target(out, bits, matrices, out.ndim > tensor.ndim) for out, bits in pairs)
    _run(tensor, scheme, overall, *targets)
    return scales.amax(-2) if scheme.is_per_tensor else scales


def quantize(tensor: Tensor, scheme: Scheme, overall: Tensor | None = None) -> QuantizedTensor:
    if scheme.has_overall_scale and overall is None:
        overall = scheme.overall_scale(amax(tensor))
    if is_transposed(tensor) and scheme.is_fp8 and not scheme.is_grouped:
        # A transposed view is read along its memory, and only the codes are transposed.
        flipped = quantize(tensor.mT, replace(scheme, block=scheme.block[::-1]), overall)
        scale = flipped.scale if scheme.has_overall_scale else flipped.scale.mT.contiguous()
        return QuantizedTensor(flipped.codes.mT.contiguous(), scale, scheme)
    codes = _empty(scheme.codes_shape(tensor.shape), torch.uint8)
    scales = quantize_into(tensor, scheme, overall, codes, None)
    return QuantizedTensor(codes, scales, scheme, overall if scheme.has_global_scale else None)
