"""Quantizers for every format. They read a stack of any shape and strides where it lies."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.formats.scheme import SEARCH_CAP, SEARCH_GRID, SEARCH_STEPS
from lowroll.kernels import cases
from lowroll.kernels.triton import numerics, runtime
from lowroll.kernels.triton.numerics import (
    BF16,
    E2M1,
    E4M3,
    E8M0,
    INT4,
    bits_of,
    decode,
    encode,
    float_of,
)
from lowroll.kernels.triton.runtime import INTERPRETED, arange64, ceil_div, pid64, power_of_two
from lowroll.kernels.triton.selftest import checked

_TILE = 128 * 128
_INPUT_TILE, _WEIGHT_TILE = 2048, 4096  # a few tokens are done sooner by many small programs
_AMAX, _POWER_ABOVE, _EVEN, _FLOOR, _MSE = map(tl.constexpr, range(5))
_CAP, _GRID = tl.constexpr(SEARCH_CAP), tl.constexpr(SEARCH_GRID)
_RULES = dict.fromkeys(("amax/448", "amax/127", "amax/7", "modelopt"), 0)
_RULES |= {"ue8m0": 1, "rceil": 1, "even": 2, "floor": 3, "mse": 4}


@triton.jit
def _scales(
    largest: tl.tensor,
    overall: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Compute the stored scales, and the divisors, from the bits of blocks' largest magnitudes."""
    finite = largest < 0x7F800000
    maxima = float_of(largest)
    top = tl.full(largest.shape, numerics.element_of(ELEMENT).largest, tl.float32)
    if SCALE == E8M0:
        if RULE == _POWER_ABOVE:
            exponent = (bits_of(tl.div_rn(maxima, top)) + 0x7FFFFF) >> 23
        else:
            HALF_STEP: tl.constexpr = (1 << (19 if ELEMENT == E4M3 else 21)) * (RULE != _FLOOR)
            exponent = ((largest + HALF_STEP) >> 23) - (8 if ELEMENT == E4M3 else 2)
        stored = tl.where(finite, tl.maximum(exponent, 0), 255)
        divisors = decode(stored, E8M0)
    elif SCALE == E4M3:
        scale = tl.div_rn(maxima, top * overall)
        scale = tl.maximum(tl.where(scale == 0, 1.0, scale), 2.0**-9)
        stored = tl.where(finite, encode(scale, E4M3), 0x7F)
        divisors = decode(stored, E4M3) * overall
    else:
        given = tl.zeros_like(top) + overall
        stored = tl.where(finite & (given != 0), given, tl.div_rn(maxima, top))
        if SCALE == BF16:
            stored = numerics.widen(numerics.to_bf16(stored))
        stored = tl.where(stored == 0, 1.0, stored)
        if RULE == _POWER_ABOVE:
            stored = tl.where(finite, float_of((bits_of(stored) + 0x7FFFFF) & 0x7F800000), stored)
        divisors = stored
        if SCALE == BF16:
            stored = numerics.to_bf16(stored)
    return stored, tl.where(divisors == 0, 1.0, divisors)


@triton.jit
def _search_scales(
    values: tl.tensor, usual: tl.tensor, overall: tl.tensor, steps: tl.tuple, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pick the scale near each group's usual one that leaves the least squared error.

    The results are those of `_scales`.
    """
    LEAST: tl.constexpr = 1 if SCALE == E4M3 else 0
    MOST: tl.constexpr = 126 if SCALE == E4M3 else 254
    factor = overall if SCALE == E4M3 else 1.0
    best, lowest = usual, tl.full(usual.shape, numerics.INFINITY, tl.float32)
    for index in tl.static_range(len(steps)):
        tried = tl.minimum(tl.maximum(usual + steps[index], LEAST), MOST)
        divisors = decode(tried, SCALE) * factor
        spread = tl.broadcast_to(tl.where(divisors == 0, 1.0, divisors)[:, :, None], values.shape)
        ratios = tl.minimum(tl.div_rn(tl.abs(values), spread), _CAP)
        misses = ratios - decode(encode(ratios, E2M1), E2M1)
        growth = tl.div_rn(decode(tried, SCALE), decode(usual, SCALE))
        error = tl.sum(misses * misses + _GRID - _GRID, 2) * growth * growth
        better = (error < lowest) & (usual <= MOST)
        best, lowest = tl.where(better, tried, best), tl.where(better, error, lowest)
    divisors = decode(best, SCALE) * factor
    return best, tl.where(divisors == 0, 1.0, divisors)


@triton.jit
def _divide(values: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """Divide, rounding to nearest, many values by each of a few divisors.

    A product with the reciprocal, corrected by its remainder, is the rounded quotient. Extreme
    divisors are first brought into a range in which that remainder is exact.
    """
    if INTERPRETED:  # whose fma rounds twice
        return tl.div_rn(values, tl.broadcast_to(divisors, values.shape))
    else:
        lift = tl.where(divisors < 2.0**-60, 2.0**64, tl.where(divisors > 2.0**60, 2.0**-64, 1.0))
        top, bottom = values * lift, divisors * lift
        inverse = tl.broadcast_to(tl.div_rn(tl.full(lift.shape, 1, tl.float32), bottom), top.shape)
        rough = top * inverse
        remainder = tl.fma(tl.broadcast_to(-bottom, top.shape), rough, top)
        magnitude = numerics.magnitude_bits(tl.fma(remainder, inverse, rough))
        return float_of(magnitude | (bits_of(values) & numerics.SIGN))  # as -0 would lose its sign


@triton.jit
def _read(
    x: tl.tensor, strides: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    pointers = x + rows[:, None] * strides[1] + columns * strides[2]
    return numerics.widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def _paired(nibbles: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Pack rows of so many 4-bit codes, two in a byte."""
    low, high = tl.split(tl.reshape(nibbles, (nibbles.shape[0], COLUMNS // 2, 2)))
    return low | (high << 4)


@triton.jit(do_not_specialize=["count"])
def _quantize_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    overalls: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    steps: tl.tuple,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Quantize in groups within a row. A tile is ROWS × GROUPS, and its rows span matrices."""
    COLUMNS: tl.constexpr = GROUPS * GROUP
    across, per_row = tl.cdiv(width, COLUMNS), tl.cdiv(width, GROUP)
    rows = arange64(pid64(0) // across * ROWS, ROWS)
    left = pid64(0) % across
    columns, groups = arange64(left * COLUMNS, COLUMNS), arange64(left * GROUPS, GROUPS)
    matrices = rows // height
    valid = (rows < count * height)[:, None]
    origins = x + matrices[:, None] * strides[0]
    values = _read(origins, strides, rows % height, columns, valid & (columns < width))
    values = tl.reshape(values, (ROWS, GROUPS, GROUP))
    overall = 0.0 if overalls is None else tl.load(overalls + matrices[:, None], valid, other=1.0)
    largest = tl.max(numerics.magnitude_bits(values), 2)
    stored, divisors = _scales(largest, overall, ELEMENT, SCALE, RULE)
    if RULE == _MSE:
        stored, divisors = _search_scales(values, stored, overall, steps, SCALE)
    tl.store(scales + rows[:, None] * per_row + groups, stored, valid & (groups < per_row))

    result = numerics.to_codes(_divide(values, divisors[:, :, None]), ELEMENT)
    if numerics.element_of(ELEMENT).bits == 4:
        pairs = arange64(left * (COLUMNS // 2), COLUMNS // 2)
        target = codes + rows[:, None] * (width // 2) + pairs
        tl.store(target, _paired(result, COLUMNS), valid & (pairs < width // 2))
    else:
        result = tl.reshape(result, (ROWS, COLUMNS))
        tl.store(codes + rows[:, None] * width + columns, result, valid & (columns < width))


@triton.jit
def _store_codes(
    codes: tl.tensor,
    ratios: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
    ELEMENT: tl.constexpr,
) -> None:
    """Encode a tile of a matrix of this width, and store it from column `first` on."""
    COLUMNS: tl.constexpr = ratios.shape[1]
    result = numerics.to_codes(ratios, ELEMENT)
    if ELEMENT == INT4:
        target = codes + rows[:, None] * (width // 2) + arange64(first // 2, COLUMNS // 2)
        tl.store(target, _paired(result, COLUMNS), _paired(mask.to(tl.int32), COLUMNS) != 0)
    else:
        tl.store(codes + rows[:, None] * width + arange64(first, COLUMNS), result, mask)


@triton.jit
def _quantize_blocks(
    scales: tl.tensor,
    codes: tl.tensor,
    x: tl.tensor,
    overalls: tl.tensor,
    strides: tl.tuple,
    shape: tl.tuple,
    block: tl.tuple,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    """Quantize one block to FP8 or integers, reading it once if it FITS a tile.

    Without `codes`, only its largest magnitude is stored.
    """
    across, down = tl.cdiv(shape[2], block[1]), tl.cdiv(shape[1], block[0])
    matrix = pid64(0) // across // down
    top, left = pid64(0) // across % down * block[0], pid64(0) % across * block[1]
    bottom, right = tl.minimum(top + block[0], shape[1]), tl.minimum(left + block[1], shape[2])
    x += matrix * strides[0]
    if FITS:
        rows, columns = arange64(top, ROWS), arange64(left, COLUMNS)
        mask = (rows < bottom)[:, None] & (columns < right)
        values = _read(x, strides, rows, columns, mask)
        magnitudes = numerics.magnitude_bits(values)
    else:
        magnitudes = tl.zeros((ROWS, COLUMNS), tl.int32)
        for row in range(top, bottom, ROWS):
            for column in range(left, right, COLUMNS):
                rows, columns = arange64(row, ROWS), arange64(column, COLUMNS)
                mask = (rows < bottom)[:, None] & (columns < right)
                part = _read(x, strides, rows, columns, mask)
                magnitudes = tl.maximum(magnitudes, numerics.magnitude_bits(part))
    largest = tl.max(tl.max(magnitudes, 1, keep_dims=True), 0, keep_dims=True)
    own = scales + pid64(0) + tl.zeros((1, 1), tl.int32)
    if codes is None:
        tl.store(own, float_of(largest))
    else:
        overall = 0.0 if overalls is None else tl.load(overalls + matrix)
        stored, divisor = _scales(largest, overall, ELEMENT, SCALE, RULE)
        tl.store(own, stored)
        codes += matrix * shape[1] * (shape[2] // 2 if ELEMENT == INT4 else shape[2])
        if FITS:
            _store_codes(codes, _divide(values, divisor), rows, left, shape[2], mask, ELEMENT)
        else:
            for row in range(top, bottom, ROWS):
                for column in range(left, right, COLUMNS):
                    rows, columns = arange64(row, ROWS), arange64(column, COLUMNS)
                    mask = (rows < bottom)[:, None] & (columns < right)
                    ratios = _divide(_read(x, strides, rows, columns, mask), divisor)
                    _store_codes(codes, ratios, rows, column, shape[2], mask, ELEMENT)


def _as_stack(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:])


def _kinds(scheme: Scheme) -> tuple[int, int, int]:
    """Name a scheme's codes, scales and scale rule as the kernels do."""
    element, scale = numerics.KINDS[scheme.element], numerics.KINDS[scheme.scale_type]
    return element.value, scale.value, _RULES[scheme.scale_rule]


def _launch_blocks(
    stack: Tensor,
    block: tuple[int, int],
    codes: Tensor | None,
    overall: Tensor | None,
    scheme: Scheme,
) -> Tensor:
    """Run `_quantize_blocks`. Return the scales, or largest magnitudes, as [matrices, blocks]."""
    count, height, width = stack.shape
    blocks = ceil_div(height, block[0]) * ceil_div(width, block[1])
    scales = stack.new_empty(count, blocks, dtype=scheme.scale_type.dtype)
    columns = power_of_two(min(block[1], width), most=_TILE)
    rows = power_of_two(min(block[0], height), most=_TILE // columns)
    fits = rows >= min(block[0], height) and columns >= min(block[1], width)
    tensors = scales, codes, stack, overall
    sizes = stack.stride(), (count, height, width), block
    arguments = *tensors, *sizes, *_kinds(scheme), rows, columns, fits
    # So few registers let two programs share an SM, and one loads while the other computes.
    warps = 8 if rows * columns > 4096 else 4
    runtime.launch(_quantize_blocks, (scales.numel(),), *arguments, num_warps=warps, maxnreg=128)
    return scales


def _tile_shape(stack: Tensor) -> tuple[int, int]:
    """Choose the blocks in which to read a matrix that has only one scale."""
    return (1, stack.shape[2]) if stack.shape[1] == 1 else (128, 128)


def amax(tensor: Tensor) -> Tensor:
    if not (stack := _as_stack(tensor)).numel():
        return tensor.new_zeros(*tensor.shape[:-2], 1, dtype=torch.float32)
    maxima = _launch_blocks(stack, _tile_shape(stack), None, None, Scheme())
    return maxima.amax(1).view(*tensor.shape[:-2], 1)


def _sizes(tensor: Tensor, scheme: Scheme, overall: Tensor | None = None) -> tuple[Any, ...]:
    """Describe a stack for its check. Of a large side, only its alignment is compiled in."""
    height, width = tensor.shape[-2:]
    down, across = tensor.stride()[-2:]
    is_transposed = height > 1 and down < across
    is_strided = (down if is_transposed else across) > 1
    shape = min(height, 128 + height % 16) or 1, min(width, 2 * _TILE + width % 128) or 32
    return scheme, tensor.dtype, shape, is_transposed, is_strided


@checked(cases.quantize_case, _sizes)
def quantize(tensor: Tensor, scheme: Scheme, overall: Tensor | None = None) -> QuantizedTensor:
    stack = _as_stack(tensor)
    shape = tensor.shape
    rows, group = scheme.block_of(shape)
    if overall is None and (scheme.has_global_scale or (scheme.is_per_tensor and rows > 1)):
        overall = scheme.overall_scale(amax(tensor))
    overalls = None if overall is None else overall.contiguous()
    codes = tensor.new_empty(scheme.codes_shape(shape), dtype=torch.uint8)
    # Each of a layer's input tokens is a matrix of one row.
    is_rowwise = scheme.block[0] == 1 or (shape[-2] == 1 and not scheme.is_per_tensor)
    if not tensor.numel():
        scales = tensor.new_ones(scheme.scale_shape(shape), dtype=scheme.scale_type.dtype)
    elif is_rowwise and group == power_of_two(group, most=128):
        scales = tensor.new_empty(scheme.scale_shape(shape), dtype=scheme.scale_type.dtype)
        columns = power_of_two(shape[-1], least=group, most=256)
        height = (_INPUT_TILE if shape[-2] == 1 else _WEIGHT_TILE) // columns
        grid = (ceil_div(len(stack) * shape[-2], height) * ceil_div(shape[-1], columns),)
        tensors = codes, scales, stack, overalls
        sizes = stack.stride(), *stack.shape
        steps = SEARCH_STEPS[scheme.scale_type] if scheme.scale_rule == "mse" else (0,)
        tile = height, columns // group, group
        runtime.launch(_quantize_groups, grid, *tensors, *sizes, steps, *_kinds(scheme), *tile)
    elif scheme.is_per_tensor:
        # The tiles' scales are all alike, but for one that is not finite.
        scales = _launch_blocks(stack, _tile_shape(stack), codes, overalls, scheme).amax(1)
    else:
        block = min(rows, shape[-2]), min(group, shape[-1])
        scales = _launch_blocks(stack, block, codes, overalls, scheme)
    scales = scales.view(scheme.scale_shape(shape))
    return QuantizedTensor(codes, scales, scheme, overall if scheme.has_global_scale else None)
