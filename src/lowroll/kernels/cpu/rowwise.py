"""Operations on one token at a time: norm, rotary and pointwise functions."""

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, optional, parallel
from lowroll.kernels.cpu.routing import softplus
from lowroll.kernels.interface import POINTWISE

_RUN = 256 * LANES
_SIGMOID, _SILU, _SOFTPLUS, _EXP, _TANH, _GELU_TANH = range(len(POINTWISE))


@parallel
def normalize(row: int, x: Array, weight: Array, epsilon: float, out: Array) -> None:
    """Apply RMSNorm to one row."""
    width = len(weight)
    origin = row * width
    squares = simd.splat(0.0)
    for c in range(0, width, LANES):
        values = simd.load(x, origin + c, width - c)
        squares = simd.fma(values, values, squares)
    factor = simd.splat(1 / np.sqrt(simd.sum_lanes(squares) / width + epsilon))
    for c in range(0, width, LANES):
        normalized = simd.load(x, origin + c, width - c) * factor
        simd.store(out, origin + c, normalized * simd.load(weight, c, width - c), width - c)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    values, factors = array(x), array(weight)
    assert factors.shape == values.shape[-1:]
    out = np.empty(values.shape, np.float32)
    normalize(values.size // len(factors), values.ravel(), factors, epsilon, out.ravel())
    return torch.from_numpy(out)


@parallel
def _layer_norm(row: int, x: Array, weight: Array, bias: Array, epsilon: float, out: Array) -> None:
    """Center one row, normalize it in place, and add any bias."""
    width = len(weight)
    origin = row * width
    total = simd.splat(0.0)
    for c in range(0, width, LANES):
        total = total + simd.load(x, origin + c, width - c)
    mean = simd.splat(simd.sum_lanes(total) / width)
    for c in range(0, width, LANES):
        simd.store(out, origin + c, simd.load(x, origin + c, width - c) - mean, width - c)
    normalize(row, out, weight, epsilon, out)
    for c in range(0, len(bias), LANES):
        shifted = simd.load(out, origin + c, width - c) + simd.load(bias, c, width - c)
        simd.store(out, origin + c, shifted, width - c)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    assert all(each is None or each.shape == x.shape[-1:] for each in (weight, bias))
    out = np.empty(x.shape, np.float32)
    rows = x.numel() // len(weight)
    _layer_norm(rows, array(x).ravel(), array(weight), optional(bias), epsilon, out.ravel())
    return torch.from_numpy(out)


@parallel
def rotate(token: int, x: Array, cos: Array, sin: Array, out: Array) -> None:
    """Apply the rotary embedding to one token's heads. `out` may be `x`."""
    _, heads, dim = x.shape
    half = cos.shape[1]
    for row in range(token * heads, (token + 1) * heads):
        origin = row * dim
        angles = token * half
        for i in range(0, half, LANES):
            count = half - i
            at = origin + i
            c, s = simd.load(cos, angles + i, count), simd.load(sin, angles + i, count)
            first, second = simd.load(x, at, count), simd.load(x, at + half, count)
            simd.store(out, at, first * c - second * s, count)
            simd.store(out, at + half, second * c + first * s, count)
        for i in range(2 * half, dim, LANES):
            simd.store(out, origin + i, simd.load(x, origin + i, dim - i), dim - i)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    assert cos.shape == sin.shape == (len(x), min(cos.shape[1], x.shape[2] // 2))
    out = np.empty(x.shape, np.float32)
    rotate(len(x), array(x), array(cos), array(sin), out)
    return torch.from_numpy(out)


@parallel
def _pointwise(run: int, x: Array, function: int, out: Array) -> None:
    one = simd.splat(1.0)
    for i in range(run * _RUN, min(len(x), (run + 1) * _RUN), LANES):
        values = simd.load(x, i, len(x) - i)
        if function == _SOFTPLUS:
            for j in range(i, min(len(x), i + LANES)):
                out[j] = softplus(np.float64(x[j]))
        elif function == _SIGMOID:
            simd.store(out, i, one / (one + simd.exp(simd.splat(0.0) - values)), len(x) - i)
        else:
            result = simd.silu(values, one) if function == _SILU else simd.exp(values)
            simd.store(out, i, result, len(x) - i)


@parallel
def _pointwise_tanh(run: int, x: Array, function: int, out: Array) -> None:
    """Apply tanh or gelu_tanh, in a kernel that only the few models with them compile."""
    for i in range(run * _RUN, min(len(x), (run + 1) * _RUN), LANES):
        values = simd.load(x, i, len(x) - i)
        result = simd.tanh(values) if function == _TANH else simd.gelu_tanh(values)
        simd.store(out, i, result, len(x) - i)


def pointwise(x: Tensor, function: str) -> Tensor:
    out = np.empty(x.shape, np.float32)
    function_id = POINTWISE.index(function)
    apply = _pointwise_tanh if function_id in (_TANH, _GELU_TANH) else _pointwise
    apply(-(-x.numel() // _RUN), array(x).ravel(), function_id, out.ravel())
    return torch.from_numpy(out)
