"""Grouped experts. A pair is a token with one of its experts; nothing is summed atomically."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.interface import ExpertWeights
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.matmul import MatmulArgs, multiply
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64

_RUN = 1024


@triton.jit(do_not_specialize=["pairs"])
def _dispatch(
    order: tl.tensor, bounds: tl.tensor, ids: tl.tensor, pairs: tl.tensor, RUN: tl.constexpr
) -> None:
    """Sort the pairs by expert. Each program lists one expert's, after those of all lower ones."""
    expert = tl.program_id(0)
    lower = tl.zeros((RUN,), tl.int32)
    for start in range(0, pairs, RUN):
        offsets = start + tl.arange(0, RUN)
        lower += (tl.load(ids + offsets, offsets < pairs, expert) < expert).to(tl.int32)
    cursor = tl.sum(lower, 0)
    if expert == 0:
        tl.store(bounds, 0)
    for start in range(0, pairs, RUN):
        offsets = start + tl.arange(0, RUN)
        matches = (tl.load(ids + offsets, offsets < pairs, -1) == expert).to(tl.int32)
        tl.store(order + cursor + tl.cumsum(matches, 0) - 1, offsets, matches > 0)
        cursor += tl.sum(matches, 0)
    tl.store(bounds + expert + 1, cursor)


@triton.jit
def _combine(
    out: tl.tensor,
    results: tl.tensor,
    topk_weights: tl.tensor,
    width: tl.constexpr,
    TOP_K: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Sum a token's weighted experts, in the order of their ranks."""
    token = pid64(0)
    columns = arange64(pid64(1) * RUN, RUN)
    total = tl.zeros((RUN,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        weight = tl.load(topk_weights + pair)
        total += weight * tl.load(results + pair * width + columns, columns < width)
    tl.store(out + token * width + columns, total, columns < width)


def sort_pairs(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """List the pairs of `ids` [T, top_k] by expert. Return them, and where each expert's begin."""
    order = ids.new_empty(ids.numel(), dtype=torch.int32)
    bounds = ids.new_empty(count + 1, dtype=torch.int32)
    runtime.launch(_dispatch, (count,), order, bounds, ids.contiguous(), len(order), _RUN)
    return order, bounds


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
    count, _, width = block.up.operand.shape
    is_dense = count == ids.shape[1] == 1
    dispatch = None if is_dense else sort_pairs(ids, count)
    gate_bias, up_bias, down_bias = block.biases
    up = MatmulArgs(block.up, block.up.prepare_input(x), up_bias)
    gate = None
    if block.gate:
        shares_input = block.gate.quantizer is block.up.quantizer
        gate_x = up.x if shares_input else block.gate.prepare_input(x)
        gate = MatmulArgs(block.gate, gate_x, gate_bias)
    hidden = multiply(up, dispatch, gate, block.function)
    down = MatmulArgs(block.down, block.down.prepare_input(hidden), down_bias)
    results = multiply(down, dispatch)
    out = x.new_empty(x.shape)
    grid = len(x), ceil_div(width, _RUN)
    runtime.launch(_combine, grid, out, results, weights.contiguous(), width, ids.shape[1], _RUN)
    return out
