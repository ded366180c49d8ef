"""Operations on one token at a time: norm, rotary and pointwise functions."""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels import cases
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import sigmoid, softplus
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64, power_of_two
from lowroll.kernels.triton.selftest import checked

_FUNCTIONS = ("sigmoid", "silu", "softplus", "exp")
_SIGMOID, _SILU, _SOFTPLUS, _EXP = map(tl.constexpr, range(len(_FUNCTIONS)))
_TILE = 2048


def aligned(x: Tensor) -> Tensor:
    """Make a tensor contiguous and 16-byte aligned, since Triton orders a sum by alignment."""
    x = x.contiguous()
    return x.clone() if x.storage_offset() * x.element_size() % 16 else x


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = arange64(pid64(0) * ROWS, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets = rows * width + columns
    mask = (rows < count) & (columns < width)
    values = tl.load(x + offsets, mask, 0.0)
    factors = 1.0 / tl.sqrt_rn(tl.sum(values * values, 1, keep_dims=True) / width + epsilon)
    tl.store(out + offsets, values * factors * tl.load(weight + columns, columns < width), mask)


@checked(cases.rms_norm_case, lambda x, *_, **__: (x.shape[-1],))
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    count = x.numel() // width
    padded = power_of_two(width)
    rows = max(1, _TILE // padded)
    arguments = aligned(x), aligned(weight), count, float(epsilon), width, rows, padded
    runtime.launch(_rms_norm, (ceil_div(count, rows),), out, *arguments)
    return out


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
    else:
        result = sigmoid(values)
    tl.store(out + offsets, result, offsets < count)


@checked(cases.pointwise_case, lambda x, function: (function,))
def pointwise(x: Tensor, function: str) -> Tensor:
    out = x.new_empty(x.shape)
    grid = (ceil_div(x.numel(), _TILE),)
    function_id = _FUNCTIONS.index(function)
    runtime.launch(_pointwise, grid, out, x.contiguous(), x.numel(), function_id, _TILE)
    return out
