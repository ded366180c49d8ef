"""The gradients of a block of experts. Its launches are as many for any number of experts.

A pair is a token with one of its experts. Between the first step and the last, every tensor has a
row for each pair, and the pairs are sorted by expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.gradients import Projection
from lowroll.kernels.interface import ActivationFunction, ExpertWeights
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.backward.matmul import project, write_weight_grad
from lowroll.kernels.triton.experts import sort_pairs
from lowroll.kernels.triton.numerics import GELU_CUBIC, GELU_LINEAR, gelu_share, narrow, sigmoid
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64

_SILU, _GPT_OSS, _RELU2, _GELU = map(tl.constexpr, range(4))
_FUNCTIONS = {
    "silu": _SILU,
    "clamped_silu": _SILU,
    "gpt_oss": _GPT_OSS,
    "relu2": _RELU2,
    "gelu_tanh": _GELU,
}
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)


@triton.jit
def _gated(
    gate: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, FUNCTION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a gated activation function's value, and its derivatives by gate and by up."""
    factor = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if FUNCTION == _GPT_OSS:
        factor += 1.0
        is_clamped = gate > limit
        gate = tl.where(is_clamped, limit, gate)
        share = sigmoid(alpha * gate)
        swish = gate * share
        slope = share + alpha * swish * (1.0 - share)
    elif FUNCTION == _GELU:
        share = gelu_share(gate)
        is_clamped = False
        swish = gate * share
        slope = share + swish * (1.0 - share) * (gate * gate * (3 * GELU_CUBIC) + GELU_LINEAR)
    else:
        share = sigmoid(gate)
        is_clamped = gate * share > limit
        swish = tl.where(is_clamped, limit, gate * share)
        slope = share + swish * (1.0 - share)
    by_gate = tl.where(is_clamped, 0.0, slope * factor)
    return swish * factor, by_gate, tl.where(tl.abs(up) > limit, 0.0, swish)


@triton.jit(do_not_specialize=["pairs"])
def _activation_grads(
    d_up: tl.tensor,
    d_gate: tl.tensor,
    up: tl.tensor,
    gate: tl.tensor,
    d_hidden: tl.tensor,
    topk_weights: tl.tensor,
    order: tl.tensor,
    pairs: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    width: tl.constexpr,
    FUNCTION: tl.constexpr,
) -> None:
    """Write the gradients of up and gate, and replace `up` by the activation function's value."""
    rows = arange64(pid64(0) * _ROWS, _ROWS)[:, None]
    columns = arange64(pid64(1) * _COLUMNS, _COLUMNS)[None, :]
    offsets, mask = rows * width + columns, (rows < pairs) & (columns < width)
    weights = tl.load(topk_weights + tl.load(order + rows, rows < pairs, 0))
    dy = tl.load(d_hidden + offsets, mask, 0.0) * weights
    ups = tl.load(up + offsets, mask, 0.0)
    if FUNCTION == _RELU2:
        positive = tl.where(ups < 0, 0.0, ups)
        hidden, by_up = positive * positive, 2.0 * positive
    else:
        gates = tl.load(gate + offsets, mask, 0.0)
        hidden, by_gate, by_up = _gated(gates, ups, limit, alpha, FUNCTION)
        tl.store(d_gate + offsets, narrow(dy * by_gate, d_gate.dtype.element_ty), mask)
    tl.store(d_up + offsets, narrow(dy * by_up, d_up.dtype.element_ty), mask)
    tl.store(up + offsets, hidden, mask)


@triton.jit(do_not_specialize=["pairs"])
def _topk_weight_grads(
    d_topk_weights: tl.tensor,
    weighted: tl.tensor,
    hidden: tl.tensor,
    d_hidden: tl.tensor,
    topk_weights: tl.tensor,
    order: tl.tensor,
    pairs: tl.tensor,
    width: tl.constexpr,
) -> None:
    """Write the gradients of the pairs' weights, unsorted, and `hidden` times those weights."""
    rows = arange64(pid64(0) * _ROWS, _ROWS)
    exists = rows < pairs
    unsorted = tl.load(order + rows, exists, 0)
    weights = tl.load(topk_weights + unsorted)[:, None]
    total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for start in range(0, width, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)[None, :]
        offsets, mask = rows[:, None] * width + columns, exists[:, None] & (columns < width)
        values = tl.load(hidden + offsets, mask, 0.0)
        total += values * tl.load(d_hidden + offsets, mask, 0.0)
        if weighted is not None:
            tl.store(weighted + offsets, narrow(values * weights, weighted.dtype.element_ty), mask)
    tl.store(d_topk_weights + unsorted, tl.sum(total, 1), exists)


class _SortedPairs:
    """A block's pairs in the order of their experts, and the steps that work on their rows.

    Attributes:
        order: each row's index among the pairs [T, top_k].
        bounds: the row at which each expert's pairs begin.
        weights: the topk_weights, flattened but not sorted.
        dtype: the type of the matmuls' operands.
    """

    def __init__(self, ids: Tensor, weights: Tensor, count: int, dtype: torch.dtype) -> None:
        self.order, self.bounds = sort_pairs(ids, count)
        self.weights = weights.contiguous().flatten()
        self.dtype = dtype
        self._tokens = self.order // ids.shape[1]

    def gather(self, x: Tensor) -> Tensor:
        """Give each pair its token's row of [T, K], as an operand."""
        return x.to(self.dtype).index_select(0, self._tokens)

    def activate(
        self, outputs: Tensor, d_hidden: Tensor, function: ActivationFunction
    ) -> tuple[Tensor, Tensor]:
        """Return the activation of up and any gate, which overwrites up, and their gradients."""
        up, gate = outputs[0], outputs[-1]
        pairs, width = up.shape
        grads = up.new_empty(len(outputs), pairs, width, dtype=self.dtype)
        grid = ceil_div(pairs, _ROWS.value), ceil_div(width, _COLUMNS.value)
        tensors = grads[0], grads[-1], up, gate, d_hidden, self.weights, self.order
        limit, alpha = float(function.limit), float(function.alpha)
        scalars = pairs, limit, alpha, width, _FUNCTIONS[function.name].value
        runtime.launch(_activation_grads, grid, *tensors, *scalars)
        return up, grads

    def write_down_grads(
        self, down: Projection, dy: Tensor, hidden: Tensor, d_hidden: Tensor
    ) -> Tensor:
        """Write the down projection's gradients. Return the topk_weights', but for its bias."""
        pairs, width = hidden.shape
        d_weights = hidden.new_empty(pairs)
        weighted = None if down.d_weight is None else torch.empty_like(hidden, dtype=self.dtype)
        inputs = down.round_input(hidden), d_hidden, self.weights, self.order
        grid = (ceil_div(pairs, _ROWS.value),)
        runtime.launch(_topk_weight_grads, grid, d_weights, weighted, *inputs, pairs, width)
        column = None if down.d_bias is None else self.weights.index_select(0, self.order)
        self.write_grads(down, dy, weighted, column)
        return d_weights

    def write_grads(
        self, projection: Projection, dy: Tensor, x: Tensor | None, bias_input: Tensor | None = None
    ) -> None:
        """Write a projection's gradients. A bias is a weight whose input is 1, unless given."""
        if projection.d_weight is not None and x is not None:
            write_weight_grad(projection.d_weight, dy, x, self.bounds)
        if projection.d_bias is not None:
            column = dy.new_ones(len(dy)) if bias_input is None else bias_input.to(self.dtype)
            write_weight_grad(projection.d_bias[..., None], dy, column[:, None], self.bounds)


def experts(
    dy: Tensor, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights
) -> tuple[Tensor, Tensor]:
    up_and_gate = [block.up, block.gate] if block.gate else [block.up]
    stacks = [projection.weight.as_floats() for projection in (*up_and_gate, block.down)]
    dtype = torch.float32 if any(s.dtype is torch.float32 for s in stacks) else torch.bfloat16
    *matrices, down = (stack.to(dtype) for stack in stacks)
    pairs = _SortedPairs(ids, weights, len(down), dtype)

    by_quantizer = {projection.quantizer: projection for projection in up_and_gate}
    inputs = {key: pairs.gather(each.round_input(x)) for key, each in by_quantizer.items()}
    products = x.new_empty(len(stacks), ids.numel(), down.shape[2])
    outputs, d_hidden = products[:-1], products[-1]
    for out, projection, matrix in zip(outputs, up_and_gate, matrices, strict=True):
        project(out, inputs[projection.quantizer], matrix.mT, pairs.bounds, bias=projection.bias)
    dy_rows = pairs.gather(dy)
    project(d_hidden, dy_rows, down, pairs.bounds)
    hidden, d_outputs = pairs.activate(outputs, d_hidden, block.function)
    d_weights = pairs.write_down_grads(block.down, dy_rows, hidden, d_hidden).view(ids.shape)
    if block.down.bias is not None:
        d_weights = d_weights + (dy @ block.down.bias.T).gather(1, ids)

    dx = x.new_empty(ids.numel(), x.shape[1])
    for index, (projection, matrix) in enumerate(zip(up_and_gate, matrices, strict=True)):
        pairs.write_grads(projection, d_outputs[index], inputs[projection.quantizer])
        project(dx, d_outputs[index], matrix, pairs.bounds, order=pairs.order, adds=index > 0)
    return dx.unflatten(0, ids.shape).sum(1), d_weights
