"""Grouped experts. A pair is a token with one of its experts; nothing is summed atomically."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.interface import ExpertWeights
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.matmul import Side, multiply
from lowroll.kernels.triton.numbers import lanes, program
from lowroll.kernels.triton.runtime import ceil_div

_RUN = 1024


@triton.jit(do_not_specialize=["pairs"])
def _dispatch(
    order: tl.tensor, bounds: tl.tensor, ids: tl.tensor, pairs: tl.tensor, RUN: tl.constexpr
) -> None:
    """Each program lists one expert's pairs, after those of all lower experts."""
    expert, lower = tl.program_id(0), tl.zeros((RUN,), tl.int32)
    for start in range(0, pairs, RUN):
        places = start + tl.arange(0, RUN)
        lower += (tl.load(ids + places, places < pairs, expert) < expert).to(tl.int32)
    cursor = tl.sum(lower, 0)
    if expert == 0:
        tl.store(bounds, 0)
    for start in range(0, pairs, RUN):
        places = start + tl.arange(0, RUN)
        mine = (tl.load(ids + places, places < pairs, -1) == expert).to(tl.int32)
        tl.store(order + cursor + tl.cumsum(mine, 0) - 1, places, mine > 0)
        cursor += tl.sum(mine, 0)
    tl.store(bounds + expert + 1, cursor)


@triton.jit
def _combine(
    out: tl.tensor,
    results: tl.tensor,
    shares: tl.tensor,
    width: tl.constexpr,
    TOP_K: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A token's experts are added in the order of their ranks."""
    token, columns = program(0), lanes(program(1) * RUN, RUN)
    total = tl.zeros((RUN,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tl.load(shares + pair) * tl.load(results + pair * width + columns, columns < width)
    tl.store(out + token * width + columns, total, columns < width)


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
    (count, _, width), pairs, dispatch = block.up.operand.shape, ids.numel(), None
    if count > 1 or ids.shape[1] > 1:  # a dense MLP has nothing to sort
        dispatch = (
            ids.new_empty(pairs, dtype=torch.int32),
            ids.new_empty(count + 1, dtype=torch.int32),
        )
        runtime.launch(_dispatch, (count,), *dispatch, ids.contiguous(), pairs, _RUN)
    gate_bias, up_bias, down_bias = block.biases
    up, gate = Side(block.up, block.up.prepared(x), up_bias), None
    if block.gate:
        alike = block.gate.rounding is block.up.rounding
        gate = Side(block.gate, up.x if alike else block.gate.prepared(x), gate_bias)
    hidden = multiply(up, dispatch, gate, block.function)
    results = multiply(Side(block.down, block.down.prepared(hidden), down_bias), dispatch)
    out, grid = x.new_empty(x.shape), (len(x), ceil_div(width, _RUN))
    runtime.launch(_combine, grid, out, results, weights.contiguous(), width, ids.shape[1], _RUN)
    return out
