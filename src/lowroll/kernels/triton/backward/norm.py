"""The gradients of an RMS norm, and of a layer norm, which is one on centered rows."""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.rowwise import center
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64, power_of_two

_TILE = 2048
_MOST_PROGRAMS = 512  # each leaves a partial sum of the weight's gradient


@triton.jit(do_not_specialize=["count"])
def _rms_norm_grads(
    dx: tl.tensor,
    partial_sums: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    weights = tl.load(weight + columns, columns < width, 0.0)[None, :]
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = arange64(start, ROWS)[:, None]
        offsets, mask = rows * width + columns[None, :], (rows < count) & (columns < width)[None, :]
        values, grads = tl.load(x + offsets, mask, 0.0), tl.load(dy + offsets, mask, 0.0)
        if CENTERED:
            values = center(values, mask, width)
        mean_square = tl.sum(values * values, 1, keep_dims=True) / width + epsilon
        factors = 1.0 / tl.sqrt_rn(tl.where(rows < count, mean_square, 1.0))
        normed = values * factors
        total += grads * normed
        grads *= weights
        if CENTERED:
            grads = center(grads, mask, width)
        along = tl.sum(grads * normed, 1, keep_dims=True) / width
        tl.store(dx + offsets, (grads - normed * along) * factors, mask)
    tl.store(partial_sums + pid64(0) * width + columns, tl.sum(total, 0), columns < width)


def _gradients(
    dy: Tensor, x: Tensor, weight: Tensor, epsilon: float, centered: bool
) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    count = x.numel() // width
    padded = power_of_two(width)
    rows = max(1, _TILE // padded)
    programs = min(ceil_div(count, rows), _MOST_PROGRAMS)
    dx, partial_sums = x.new_empty(x.shape), x.new_empty(programs, width)
    tensors = dx, partial_sums, *(each.contiguous() for each in (dy, x, weight))
    scalars = count, float(epsilon), width, rows, padded, centered
    warps = 4 if padded <= _TILE else 16
    runtime.launch(_rms_norm_grads, (programs,), *tensors, *scalars, num_warps=warps)
    return dx, partial_sums.sum(0)


def rms_norm(dy: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return _gradients(dy, x, weight, epsilon, centered=False)


def layer_norm(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    d_bias = None if bias is None else dy.reshape(-1, len(bias)).sum(0)
    return *_gradients(dy, x, weight, epsilon, centered=True), d_bias
