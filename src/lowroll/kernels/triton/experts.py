"""Grouped experts. A pair is a token with one of its experts; nothing is summed atomically."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels import cases
from lowroll.kernels.interface import ExpertWeights
from lowroll.kernels.triton import runtime, tiles
from lowroll.kernels.triton.combine import combine
from lowroll.kernels.triton.matmul import Gate, multiply
from lowroll.kernels.triton.pairs import Dispatch
from lowroll.kernels.triton.selftest import checked

_RUN = 1024


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _dispatch(
    order: tl.tensor,
    bounds: tl.tensor,
    spans: tl.tensor,
    ids: tl.tensor,
    pairs: tl.tensor,
    tokens: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    """Sort the pairs by expert. Each program lists one expert's, after those of all lower ones."""
    expert = tl.program_id(0)
    lower = tl.zeros((RUN,), tl.int32)
    for start in range(0, pairs, RUN):
        offsets = start + tl.arange(0, RUN)
        lower += (tl.load(ids + offsets, offsets < pairs, expert) < expert).to(tl.int32)
    first = tl.sum(lower, 0)
    end = first
    for start in range(0, pairs, RUN):
        offsets = start + tl.arange(0, RUN)
        matches = (tl.load(ids + offsets, offsets < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(matches, 0) - 1, offsets, matches > 0)
        end += tl.sum(matches, 0)
    if expert == 0:
        tl.store(bounds, 0)
    tl.store(bounds + expert + 1, end)

    # Each earlier expert may end in a partial tile, unless there were too few pairs for that.
    first_tile = first // tokens + tl.minimum(expert, first)
    for tile in range(first_tile, end // tokens + tl.minimum(expert + 1, end)):
        tl.store(spans + 3 * tile, expert)
        tl.store(spans + 3 * tile + 1, first + (tile - first_tile) * tokens)
        tl.store(spans + 3 * tile + 2, end)


def dispatch_pairs(ids: Tensor, count: int, tokens: int) -> Dispatch:
    """Sort the pairs of `ids` [T, top_k] among so many experts, in tiles of so many tokens."""
    pairs = ids.numel()
    lists = ids.new_empty(4 * count + pairs, dtype=torch.int32)  # both begin on 16 bytes
    bounds, order = lists[: count + 1], lists[4 * count :]
    spans = ids.new_empty(pairs // tokens + min(count, pairs), 3, dtype=torch.int32)
    run, warps = (_RUN, 4) if pairs <= 2 * _RUN else (8 * _RUN, 16)
    arguments = order, bounds, spans, ids.contiguous(), pairs, tokens, run
    runtime.launch(_dispatch, (count,), *arguments, num_warps=warps)
    return Dispatch(order, bounds, spans, tokens)


def sort_pairs(ids: Tensor, count: int) -> Dispatch:
    """Sort the pairs of `ids` [T, top_k] among so many experts, in tiles that suit their number."""
    return dispatch_pairs(ids, count, tiles.tokens_for_experts(ids.numel(), count))


def _is_dense(ids: Tensor, block: ExpertWeights) -> bool:
    """Say whether a block is a dense MLP, which has nothing to sort."""
    return block.up.shape[0] == ids.shape[1] == 1


def _sizes(x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> tuple[Any, ...]:
    held = block.gate and block.gate.held, block.up.held, block.down.held
    biased = tuple(bias is not None for bias in block.biases)
    top_k = 0 if _is_dense(ids, block) else ids.shape[1]
    return held, block.function, biased, *block.down.shape[1:], top_k


@checked(cases.experts_case, _sizes)
def experts(x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
    count, _, width = block.up.shape
    dispatch = None if _is_dense(ids, block) else sort_pairs(ids, count)
    gate_bias, up_bias, down_bias = block.biases
    (hidden,) = multiply(
        x,
        [block.up],
        bias=up_bias,
        dispatch=dispatch,
        gate=block.gate and Gate(block.gate, gate_bias),
        function=block.function,
        dtype=block.down.input_dtype,
    )
    (results,) = multiply(hidden, [block.down], bias=down_bias, dispatch=dispatch)
    return combine(results.view(*ids.shape, width), weights.contiguous())
