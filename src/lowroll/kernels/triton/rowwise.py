"""Operations on one token at a time: norm, rotary and pointwise functions."""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels import cases
from lowroll.kernels.interface import POINTWISE
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import gelu_share, sigmoid, softplus, tanh
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64, power_of_two
from lowroll.kernels.triton.selftest import checked

_SIGMOID, _SILU, _SOFTPLUS, _EXP, _TANH, _GELU_TANH = map(tl.constexpr, range(len(POINTWISE)))
_TILE = 2048


def aligned(x: Tensor) -> Tensor:
    """Make a tensor contiguous and 16-byte aligned, since Triton orders a sum by alignment."""
    x = x.contiguous()
    return x.clone() if x.storage_offset() * x.element_size() % 16 else x


@triton.jit
def center(values: tl.tensor, mask: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Take its mean from each row, which is zero outside the mask and stays so."""
    return tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    rows, columns = arange64(pid64(0) * ROWS, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets = rows * width + columns
    mask = (rows < count) & (columns < width)
    values = tl.load(x + offsets, mask, 0.0)
    if CENTERED:
        values = center(values, mask, width)
    factors = 1.0 / tl.sqrt_rn(tl.sum(values * values, 1, keep_dims=True) / width + epsilon)
    target = out + offsets
    result = values * factors * tl.load(weight + columns, columns < width)
    if bias is not None:
        result += tl.load(bias + columns, columns < width)
    tl.store(target, result, mask)


def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool
) -> Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    count = x.numel() // width
    padded = power_of_two(width)
    rows = max(1, _TILE // padded)
    inputs = aligned(x), aligned(weight), None if bias is None else aligned(bias)
    scalars = count, float(epsilon), width, rows, padded, centered
    runtime.launch(_rms_norm, (ceil_div(count, rows),), out, *inputs, *scalars)
    return out


@checked(cases.rms_norm_case, lambda x, *_, **__: (x.shape[-1],))
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _normalize(x, weight, None, epsilon, centered=False)


@checked(cases.layer_norm_case, lambda x, weight, bias, epsilon: (x.shape[-1], bias is not None))
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return _normalize(x, weight, bias, epsilon, centered=True)


@triton.jit(do_not_specialize=["count"])
def _rotary(
    out: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    count: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    half: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    offsets = arange64(pid64(0) * TILE, TILE)
    channels = offsets % size
    mask = offsets < count
    rotated = mask & (channels < 2 * half)
    is_first = channels < half
    angles = offsets // (heads * size) * half + channels % half
    own = tl.load(x + offsets, mask)
    other = tl.load(x + offsets + tl.where(is_first, half, -half), rotated)
    along, across = own * tl.load(cos + angles, rotated), other * tl.load(sin + angles, rotated)
    result = tl.where(is_first, along - across, along + across)
    tl.store(out + offsets, tl.where(rotated, result, own), mask)


@checked(cases.rotary_case, lambda x, cos, sin: (*x.shape[1:], cos.shape[1]))
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    inputs = (tensor.contiguous() for tensor in (x, cos, sin))
    sizes = x.numel(), *x.shape[1:], cos.shape[1], _TILE
    runtime.launch(_rotary, (ceil_div(x.numel(), _TILE),), out, *inputs, *sizes)
    return out


@triton.jit(do_not_specialize=["count"])
def _pointwise(
    out: tl.tensor, x: tl.tensor, count: tl.tensor, FUNCTION: tl.constexpr, TILE: tl.constexpr
) -> None:
    offsets = arange64(pid64(0) * TILE, TILE)
    values = tl.load(x + offsets, offsets < count, 0.0)
    if FUNCTION == _SOFTPLUS:
        result = softplus(values.to(tl.float64)).to(tl.float32)
    elif FUNCTION == _EXP:
        result = tl.exp(values)
    elif FUNCTION == _SILU:
        result = values * sigmoid(values)
    elif FUNCTION == _TANH:
        result = tanh(values)
    elif FUNCTION == _GELU_TANH:
        result = values * gelu_share(values)
    else:
        result = sigmoid(values)
    tl.store(out + offsets, result, offsets < count)


@checked(cases.pointwise_case, lambda x, function: (function,))
def pointwise(x: Tensor, function: str) -> Tensor:
    out = x.new_empty(x.shape)
    grid = (ceil_div(x.numel(), _TILE),)
    function_id = POINTWISE.index(function)
    runtime.launch(_pointwise, grid, out, x.contiguous(), x.numel(), function_id, _TILE)
    return out
