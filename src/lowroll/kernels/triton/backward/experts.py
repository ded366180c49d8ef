"""The gradients of a block of experts. Its launches are as many for any number of experts.

A pair is a token with one of its experts. Between the first step and the last, every tensor has a
row for each pair, sorted by expert unless it is called unsorted. The forward kernels compute gate
and up again, on the packed weights. For the inputs' gradients, one stack at a time is decoded.
"""

from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.gradients import Projection
from lowroll.kernels.interface import ActivationFunction, ExpertWeights
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.backward.matmul import project, write_weight_grad
from lowroll.kernels.triton.experts import sort_pairs
from lowroll.kernels.triton.matmul import multiply, share_a_launch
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
    """Write the gradients of up and gate, which are unsorted, and replace up by the activation."""
    rows = arange64(pid64(0) * _ROWS, _ROWS)[:, None]
    columns = arange64(pid64(1) * _COLUMNS, _COLUMNS)[None, :]
    offsets, mask = rows * width + columns, (rows < pairs) & (columns < width)
    unsorted = tl.load(order + rows, rows < pairs, 0).to(tl.int64)
    dy = tl.load(d_hidden + offsets, mask, 0.0) * tl.load(topk_weights + unsorted)
    places = unsorted * width + columns
    ups = tl.load(up + places, mask, 0.0)
    if FUNCTION == _RELU2:
        positive = tl.where(ups < 0, 0.0, ups)
        hidden, by_up = positive * positive, 2.0 * positive
    else:
        gates = tl.load(gate + places, mask, 0.0)
        hidden, by_gate, by_up = _gated(gates, ups, limit, alpha, FUNCTION)
        tl.store(d_gate + offsets, narrow(dy * by_gate, d_gate.dtype.element_ty), mask)
    tl.store(d_up + offsets, narrow(dy * by_up, d_up.dtype.element_ty), mask)
    tl.store(up + places, hidden, mask)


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
    """Write the gradients of the pairs' weights, and the unsorted `hidden` times those weights."""
    rows = arange64(pid64(0) * _ROWS, _ROWS)
    exists = rows < pairs
    unsorted = tl.load(order + rows, exists, 0)
    weights = tl.load(topk_weights + unsorted)[:, None]
    total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for start in range(0, width, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)[None, :]
        offsets, mask = rows[:, None] * width + columns, exists[:, None] & (columns < width)
        values = tl.load(hidden + unsorted[:, None].to(tl.int64) * width + columns, mask, 0.0)
        total += values * tl.load(d_hidden + offsets, mask, 0.0)
        if weighted is not None:
            tl.store(weighted + offsets, narrow(values * weights, weighted.dtype.element_ty), mask)
    tl.store(d_topk_weights + unsorted, tl.sum(total, 1), exists)


class _SortedPairs:
    """A block's pairs in the order of their experts, and the steps that work on their rows.

    Attributes:
        dispatch: the pairs, as the forward kernels take them.
        order: each row's index among the pairs [T, top_k].
        bounds: the row at which each expert's pairs begin.
        weights: the topk_weights, flattened but not sorted.
        dtype: the type of the matmuls' operands.
    """

    def __init__(self, ids: Tensor, weights: Tensor, count: int, dtype: torch.dtype) -> None:
        self.dispatch = sort_pairs(ids, count)
        self.order, self.bounds = self.dispatch.order, self.dispatch.bounds
        self.weights = weights.contiguous().flatten()
        self.dtype = dtype
        self._tokens = self.order // ids.shape[1]

    def gather(self, x: Tensor) -> Tensor:
        """Give each pair its token's row of [T, K], as an operand."""
        return x.to(self.dtype).index_select(0, self._tokens)

    def project(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix, of [E, inputs, outputs], to fp32."""
        out = rows.new_empty(len(rows), matrices.shape[2], dtype=torch.float32)
        return project(out, rows, matrices.to(self.dtype), self.bounds)

    def activate(
        self,
        x: Tensor,
        up_and_gate: list[Projection],
        d_hidden: Tensor,
        function: ActivationFunction,
    ) -> tuple[Tensor, Tensor]:
        """Compute up and any gate again. Return their activation, unsorted, and their gradients."""
        stacks, run = (
            [each.weight for each in up_and_gate],
            partial(multiply, dispatch=self.dispatch),
        )
        if share_a_launch(stacks) and all(each.bias is None for each in up_and_gate):
            outputs = run(x, stacks)
        else:
            outputs = [run(x, [each.weight], bias=each.bias)[0] for each in up_and_gate]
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


class _AdapterGrads:
    """The gradients through one projection's adapter, given the rows `dy` of its output's."""

    def __init__(self, pairs: _SortedPairs, projection: Projection, dy: Tensor) -> None:
        assert projection.adapter
        assert projection.d_adapter
        self._pairs, self._dy = pairs, dy
        self._a, self._scale = projection.adapter.a.to(pairs.dtype), projection.adapter.scale
        self._d_a, self._d_b = projection.d_adapter
        self._d_inner = pairs.project(dy, projection.adapter.b.mT).mul_(self._scale)

    def add_to(self, dx: Tensor, order: Tensor | None = None) -> Tensor:
        """Add the adapter's share to its input's gradient, whose rows may be in another order."""
        d_inner = self._d_inner.to(self._pairs.dtype)
        return project(dx, d_inner, self._a, self._pairs.bounds, order=order, adds=True)

    def write(self, x: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        """Write the factors' gradients, where each row of the output was multiplied by a weight.

        Returns the adapter's share of those weights' gradients.
        """
        pairs = self._pairs
        inner = pairs.project(x, self._a.mT)
        write_weight_grad(self._d_a, (self._d_inner * weights).to(pairs.dtype), x, pairs.bounds)
        scaled = (inner * (weights * self._scale)).to(pairs.dtype)
        write_weight_grad(self._d_b, scaled, self._dy, pairs.bounds)
        return (inner * self._d_inner).sum(1)


def experts(
    dy: Tensor, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights
) -> tuple[Tensor, Tensor]:
    up_and_gate, down = [block.up, block.gate] if block.gate else [block.up], block.down
    is_wide = any(each.weight.storage is torch.float32 for each in (*up_and_gate, down))
    dtype = torch.float32 if is_wide else torch.bfloat16
    pairs = _SortedPairs(ids, weights, down.weight.shape[0], dtype)

    dy_rows = pairs.gather(dy)
    through_weight = pairs.project(dy_rows, down.weight.as_floats())
    adapter = down.adapter and _AdapterGrads(pairs, down, dy_rows)
    d_hidden = adapter.add_to(through_weight.clone()) if adapter else through_weight
    hidden, d_outputs = pairs.activate(x, up_and_gate, d_hidden, block.function)
    d_weights = pairs.write_down_grads(down, dy_rows, hidden, through_weight)
    if adapter:
        order = pairs.order.long()
        rows = hidden.to(dtype).index_select(0, order)
        shares = adapter.write(rows, pairs.weights.index_select(0, order)[:, None])
        d_weights += torch.empty_like(shares).index_copy_(0, order, shares)
    d_weights = d_weights.view(ids.shape)
    if down.bias is not None:
        d_weights = d_weights + (dy @ down.bias.T).gather(1, ids)

    rows_of = cache(lambda quantizer: pairs.gather(quantizer(x) if quantizer else x))
    dx = x.new_empty(ids.numel(), x.shape[1])
    for index, (projection, d_output) in enumerate(zip(up_and_gate, d_outputs, strict=True)):
        rounded = None if projection.d_weight is None else rows_of(projection.quantizer)
        pairs.write_grads(projection, d_output, rounded)
        matrices = projection.weight.as_floats().to(dtype)
        project(dx, d_output, matrices, pairs.bounds, order=pairs.order, adds=index > 0)
        del matrices  # before the next stack is decoded
        if projection.adapter:
            adapter = _AdapterGrads(pairs, projection, d_output)
            adapter.write(rows_of(None))
            adapter.add_to(dx, pairs.order)
    return dx.unflatten(0, ids.shape).sum(1), d_weights
