"""Quantizing activations: to the codes that a matmul takes, or to the values they stand for."""

from typing import NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from lowroll.formats import Element, Scheme
from lowroll.kernels.cpu import bf16_dot, encodings, simd
from lowroll.kernels.cpu.emit import F32, LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import E2M1, E4M3
from lowroll.kernels.cpu.jit import Array, array, helper, parallel
from lowroll.kernels.cpu.scales import Recipe, find_scales, recipe_for, to_divisors
from lowroll.kernels.cpu.threads import parallel_for
from lowroll.kernels.cpu.tile import BLOCK_K, SPAN

_LARGEST_SCALE = Element.E4M3.largest


@operation(VECTOR)
def _nearest(values: Value, element: Value) -> Value:
    """Round to the nearest value of an element type that is known only at run time."""
    result = values.variable()
    for code, candidate in ((E4M3, Element.E4M3), (E2M1, Element.E2M1)):
        with element.equals(code).when():
            result.set(encodings.nearest(values, candidate))
    return result.get()


@operation(types.none)
def _store_codes(out: Value, block: Value, first: Value, codes: Value) -> None:
    """Store codes in the form that this CPU multiplies, from input `first` of a block on."""
    if bf16_dot.is_fast(out):
        out.at(block + first / 2, F32).write(bf16_dot.input_pairs(codes))
    else:
        out.at(block + first, F32).write(codes)


class InputRecipe(NamedTuple):
    """An `ActivationQuantizer` as a kernel sees it.

    A `group` of 0 quantizes nothing, and a `static` scale of 0 stands for none.
    """

    group: int
    static: float
    recipe: Recipe


def input_recipe(scheme: Scheme, width: int, static: float | None) -> InputRecipe:
    return InputRecipe(scheme.block[1] or width, static or 0.0, recipe_for(scheme))


UNQUANTIZED = InputRecipe(0, 0.0, recipe_for(Scheme()))


@helper
def _group_maxima(values: Array, start: int, count: int, side: int, maxima: Array) -> int:
    """Find the largest magnitude in each group of `side` values, and return the groups' number."""
    groups = (count + side - 1) // side
    for group in range(groups):
        end = start + min(count, (group + 1) * side)
        largest = simd.splat(0.0)
        for i in range(start + group * side, end, LANES):
            largest = simd.larger_magnitude(largest, simd.load(values, i, end - i))
        maxima[group] = simd.max_magnitude(largest)
    return groups


@helper
def _row_scales(row: int, x: Array, inputs: InputRecipe) -> Array:
    """Compute what each group of one token's values is divided by."""
    side, static, recipe = inputs
    width = x.shape[1]
    origin = row * width
    scales = np.empty(width // side + 1, np.float32)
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
def _quantize_row(row: int, x: Array, inputs: InputRecipe, out: Array) -> None:
    """Write one token's codes and scales. Its groups begin at multiples of LANES."""
    scales = _row_scales(row, x, inputs)
    side = inputs.group
    width = x.shape[1]
    for group in range(len(scales)):
        scale = simd.splat(scales[group])
        for k in range(group * side, min(width, (group + 1) * side), LANES):
            values = simd.load(x, row * width + k, width - k)
            codes = _nearest(values / scale, inputs.recipe.element)
            block, first = k // BLOCK_K * SPAN, k % BLOCK_K
            _store_codes(out, row * out.shape[1] + block, first, codes)
            out[row, block + BLOCK_K + first // LANES] = scales[group]


@helper
def quantize_input(x: Array, inputs: InputRecipe) -> Array:
    """Return a matmul's input: `x` itself, or its codes and scales in blocks of SPAN floats."""
    if inputs.group == 0:
        return x
    out = np.empty((len(x), (x.shape[1] + BLOCK_K - 1) // BLOCK_K * SPAN), np.float32)
    parallel_for(_quantize_row, len(x), (x, inputs, out))
    return out


@parallel
def _round_row(row: int, x: Array, inputs: InputRecipe, out: Array) -> None:
    """Quantize one token, and write the values that its codes stand for."""
    scales = _row_scales(row, x, inputs)
    side = inputs.group
    width = x.shape[1]
    for group in range(len(scales)):
        scale = simd.splat(scales[group])
        end = row * width + min(width, (group + 1) * side)
        for i in range(row * width + group * side, end, LANES):
            nearest = _nearest(simd.load(x, i, end - i) / scale, inputs.recipe.element)
            simd.store(out, i, nearest * scale, end - i)


def round_inputs(x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
    out = np.empty(x.shape, np.float32)
    _round_row(len(x), array(x), input_recipe(scheme, x.shape[1], overall), out)
    return torch.from_numpy(out)
