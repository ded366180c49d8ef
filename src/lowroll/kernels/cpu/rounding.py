"""Activations rounded to a format. They stay in fp32, which is what the CPU multiplies."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lowroll.formats import Element, Scheme
from lowroll.kernels.cpu import encodings, simd
from lowroll.kernels.cpu.emit import LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import E2M1, E4M3
from lowroll.kernels.cpu.jit import Array, array, kernel, threads
from lowroll.kernels.cpu.scaling import Recipe, divisor_of, find_scales, group_maxima, recipe_for

_LARGEST_SCALE = Element.E4M3.largest


@operation(VECTOR)
def _nearest(values: Value, element: Value) -> Value:
    result = values.variable()
    for code, candidate in ((E4M3, Element.E4M3), (E2M1, Element.E2M1)):
        with element.equals(code).when():
            result.set(encodings.nearest(values, candidate))
    return result.get()


@kernel(parallel=True)
def _round_rows(x: Array, side: int, recipe: Recipe, static: float, out: Array) -> None:
    rows, width = x.shape
    for row in prange(rows):
        origin, scales = np.int64(row) * width, np.empty(width // side + 1, np.float32)
        overall = np.float32(static)
        if recipe.scale_type == E4M3 and not static:
            group_maxima(x, origin, width, width, scales)
            overall = scales[0] / np.float32(recipe.divisor * _LARGEST_SCALE)
            overall = overall if overall != 0 else np.float32(1)
        groups = group_maxima(x, origin, width, side, scales)
        find_scales(scales, groups, recipe, overall)
        for group in range(groups):
            scale = simd.splat(divisor_of(scales[group], recipe, overall))
            end = origin + min(width, (group + 1) * side)
            for i in range(origin + group * side, end, LANES):
                rounded = _nearest(simd.load(x, i, end - i) / scale, recipe.element)
                simd.store(out, i, rounded * scale, end - i)


def round_inputs(x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
    threads()
    out = np.empty(x.shape, np.float32)
    _round_rows(array(x), scheme.block_of(x.shape)[1], recipe_for(scheme), overall or 0.0, out)
    return torch.from_numpy(out)
