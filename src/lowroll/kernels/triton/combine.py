"""Summing each token's partial results in a fixed order, where others would use atomics."""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64, power_of_two


@triton.jit
def _combine(
    out: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    width: tl.constexpr,
    COUNT: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token = pid64(0)
    columns = arange64(pid64(1) * RUN, RUN)
    total = tl.zeros((RUN,), tl.float32)
    for index in tl.static_range(COUNT):
        row = token * COUNT + index
        part = tl.load(parts + row * width + columns, columns < width)
        total += part if weights is None else tl.load(weights + row) * part
    tl.store(out + token * width + columns, total, columns < width)


def combine(parts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum [T, count, N] to [T, N], from the first part to the last, with any weights [T, count]."""
    tokens, count, width = parts.shape
    out = parts.new_empty(tokens, width)
    run = power_of_two(width, 16, 1024)
    runtime.launch(_combine, (tokens, ceil_div(width, run)), out, parts, weights, width, count, run)
    return out
