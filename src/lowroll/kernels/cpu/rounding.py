"""Activations rounded to a format: as their values, or as the codes that products take."""

from typing import NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from lowroll.formats import Element, Scheme
from lowroll.kernels.cpu import encodings, simd
from lowroll.kernels.cpu.emit import F32, LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import E2M1, E4M3
from lowroll.kernels.cpu.jit import Array, array, helper, parallel
from lowroll.kernels.cpu.pairs import has_pairs, paired
from lowroll.kernels.cpu.scaling import Recipe, find_scales, recipe_for, to_divisors
from lowroll.kernels.cpu.threads import each
from lowroll.kernels.cpu.tile import DEPTH, SPAN

_LARGEST_SCALE = Element.E4M3.largest


@operation(VECTOR)
def _nearest(values: Value, element: Value) -> Value:
    result = values.variable()
    for code, candidate in ((E4M3, Element.E4M3), (E2M1, Element.E2M1)):
        with element.equals(code).when():
            result.set(encodings.nearest(values, candidate))
    return result.get()


@operation(types.none)
def _store_codes(out: Value, block: Value, first: Value, codes: Value) -> None:
    """In the form that this CPU multiplies, from input `first` of the block that begins there."""
    if has_pairs(out):
        out.at(block + first / 2, F32).write(paired(codes))
    else:
        out.at(block + first, F32).write(codes)


class Inputs(NamedTuple):
    """A `Rounding` as a kernel sees it. A group of 0 rounds nothing, and a scale of 0 is none."""

    group: int
    static: float
    recipe: Recipe


def inputs_for(scheme: Scheme, width: int, static: float | None) -> Inputs:
    return Inputs(scheme.block[1] or width, static or 0.0, recipe_for(scheme))


UNROUNDED = Inputs(0, 0.0, recipe_for(Scheme()))


@helper
def _group_maxima(values: Array, start: int, count: int, side: int, maxima: Array) -> int:
    """The largest magnitude in each group of `side` values. Returns how many there are."""
    groups = (count + side - 1) // side
    for group in range(groups):
        end, largest = start + min(count, (group + 1) * side), simd.splat(0.0)
        for i in range(start + group * side, end, LANES):
            largest = simd.larger_magnitude(largest, simd.load(values, i, end - i))
        maxima[group] = simd.max_magnitude(largest)
    return groups


@helper
def _scales_of(row: int, x: Array, inputs: Inputs) -> Array:
    (side, static, recipe), width = inputs, x.shape[1]
    origin, scales = row * width, np.empty(width // side + 1, np.float32)
    overall = np.float32(static)
    if recipe.scale_type == E4M3 and not static:
        _group_maxima(x, origin, width, width, scales)
        overall = scales[0] / np.float32(recipe.divisor * _LARGEST_SCALE)
        overall = overall if overall != 0 else np.float32(1)
    groups = _group_maxima(x, origin, width, side, scales)
    find_scales(scales, groups, recipe, overall)
    to_divisors(scales, groups, recipe, overall)
    return scales[:groups]


@helper
def _code_row(row: int, x: Array, inputs: Inputs, out: Array) -> None:
    """Groups begin at multiples of LANES."""
    scales, side, width = _scales_of(row, x, inputs), inputs.group, x.shape[1]
    for group in range(len(scales)):
        scale = simd.splat(scales[group])
        for k in range(group * side, min(width, (group + 1) * side), LANES):
            codes = _nearest(
                simd.load(x, row * width + k, width - k) / scale, inputs.recipe.element
            )
            block, first = k // DEPTH * SPAN, k % DEPTH
            _store_codes(out, row * out.shape[1] + block, first, codes)
            out[row, block + DEPTH + first // LANES] = scales[group]


@helper
def coded(x: Array, inputs: Inputs) -> Array:
    """What a product takes: `x` itself, or if it is to be rounded, blocks of SPAN."""
    if inputs.group == 0:
        return x
    out = np.empty((len(x), (x.shape[1] + DEPTH - 1) // DEPTH * SPAN), np.float32)
    each(_code_row, len(x), (x, inputs, out))
    return out


@parallel
def _round_row(row: int, x: Array, inputs: Inputs, out: Array) -> None:
    scales, side, width = _scales_of(row, x, inputs), inputs.group, x.shape[1]
    for group in range(len(scales)):
        scale, end = simd.splat(scales[group]), row * width + min(width, (group + 1) * side)
        for i in range(row * width + group * side, end, LANES):
            nearest = _nearest(simd.load(x, i, end - i) / scale, inputs.recipe.element)
            simd.store(out, i, nearest * scale, end - i)


def round_inputs(x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
    out = np.empty(x.shape, np.float32)
    _round_row(len(x), array(x), inputs_for(scheme, x.shape[1], overall), out)
    return torch.from_numpy(out)
