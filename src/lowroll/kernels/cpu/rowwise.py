"""Operations on one token at a time: norm, rotary and pointwise functions."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, kernel, threads
from lowroll.kernels.cpu.routing import softplus

_FUNCTIONS = ("sigmoid", "silu", "softplus", "exp")
_SIGMOID, _SILU, _SOFTPLUS, _EXP = range(len(_FUNCTIONS))


@kernel(parallel=True)
def _rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    rows, width = x.shape
    for row in prange(rows):
        origin = np.int64(row) * width
        squares = simd.splat(0.0)
        for c in range(0, width, LANES):
            values = simd.load(x, origin + c, width - c)
            squares = simd.fma(values, values, squares)
        factor = simd.splat(1 / np.sqrt(simd.sum_lanes(squares) / width + epsilon))
        for c in range(0, width, LANES):
            normalized = simd.load(x, origin + c, width - c) * factor
            simd.store(out, origin + c, normalized * simd.load(weight, c, width - c), width - c)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    threads()
    assert weight.shape == x.shape[-1:]
    rows = array(x).reshape(-1, x.shape[-1])
    out = np.empty_like(rows)
    _rms_norm(rows, array(weight), epsilon, out)
    return torch.from_numpy(out.reshape(x.shape))


@kernel(parallel=True)
def _rotary(x: Array, cos: Array, sin: Array, out: Array) -> None:
    tokens, heads, dim = x.shape
    half = cos.shape[1]
    for row in prange(tokens * heads):
        origin, angles = np.int64(row) * dim, np.int64(row) // heads * half
        for i in range(0, half, LANES):
            count, at = half - i, origin + i
            c, s = simd.load(cos, angles + i, count), simd.load(sin, angles + i, count)
            first, second = simd.load(x, at, count), simd.load(x, at + half, count)
            simd.store(out, at, first * c - second * s, count)
            simd.store(out, at + half, second * c + first * s, count)
        for i in range(2 * half, dim, LANES):
            simd.store(out, origin + i, simd.load(x, origin + i, dim - i), dim - i)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    threads()
    assert cos.shape == sin.shape == (len(x), min(cos.shape[1], x.shape[2] // 2))
    out = np.empty(x.shape, np.float32)
    _rotary(array(x), array(cos), array(sin), out)
    return torch.from_numpy(out)


@kernel(parallel=True)
def _pointwise(x: Array, function: int, out: Array) -> None:
    for vector in prange((len(x) + LANES - 1) // LANES):
        i, one = int(np.int64(vector)) * LANES, simd.splat(1.0)
        values = simd.load(x, i, len(x) - i)
        if function == _SOFTPLUS:
            for j in range(i, min(len(x), i + LANES)):
                out[j] = softplus(np.float64(x[j]))
        elif function == _SIGMOID:
            simd.store(out, i, one / (one + simd.exp(simd.splat(0.0) - values)), len(x) - i)
        else:
            result = simd.silu(values, one) if function == _SILU else simd.exp(values)
            simd.store(out, i, result, len(x) - i)


def pointwise(x: Tensor, function: str) -> Tensor:
    threads()
    out = np.empty(x.shape, np.float32)
    _pointwise(array(x).ravel(), _FUNCTIONS.index(function), out.ravel())
    return torch.from_numpy(out)
