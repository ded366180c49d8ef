"""`MatmulGradients` in fp32, a matrix at a time, for a backend that has no kernels for them."""

from functools import cached_property

import torch
from torch import Tensor

from lowroll.kernels import ExpertWeights
from lowroll.kernels.gradients import Projection
from lowroll.kernels.reference.linear import activate


class _Matrix:
    """One matrix of a stack. A `Multiplying` weight does its matmuls; any other is decoded."""

    def __init__(self, projection: Projection, index: int) -> None:
        self.projection = projection
        self.index = index
        self._weight = projection.weight
        self._is_packed = hasattr(self._weight, "multiply_transposed")

    @cached_property
    def _decoded(self) -> Tensor:
        return self._weight.decoded(self.index)

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K]."""
        return self._weight.shape[1:] if self._is_packed else self._decoded.shape

    @property
    def bias(self) -> Tensor | None:
        return None if self.projection.bias is None else self.projection.bias[self.index]

    def multiply(self, x: Tensor) -> Tensor:
        """Compute the output again, with any adapter and bias."""
        if self._is_packed:
            y = self._weight.multiply(x, self.index)
        else:
            y = self.projection.round_input(x) @ self._decoded.T
            if adapter := self.projection.adapter:
                y.addmm_(x @ adapter.a[self.index].T, adapter.b[self.index], alpha=adapter.scale)
        return y if self.bias is None else y.add_(self.bias)

    def multiply_transposed(self, dy: Tensor) -> Tensor:
        """Compute the gradient of the input, without any adapter's share."""
        if self._is_packed:
            return self._weight.multiply_transposed(dy, self.index)
        return dy @ self._decoded

    def write_gradients(self, dy: Tensor, rounded: Tensor | None) -> None:
        """Write those of the weight and the bias, without a temporary where the layout allows."""
        if self.projection.d_weight is not None:
            assert rounded is not None
            out = self.projection.d_weight[self.index]
            if out.dtype == dy.dtype and out.is_contiguous():
                torch.mm(dy.T, rounded, out=out)
            else:
                out.copy_(dy.T @ rounded)
        if self.projection.d_bias is not None:
            self.projection.d_bias[self.index] = dy.sum(0)


def _rounded(projection: Projection, x: Tensor) -> Tensor | None:
    """Return an input as it was multiplied, if the weight's gradient needs that."""
    return None if projection.d_weight is None else projection.round_input(x)


def linear(dy: Tensor, x: Tensor, projection: Projection) -> Tensor:
    """Write a stack's gradient, and return that of its input. Each matrix takes a slice of that."""
    first = _Matrix(projection, 0)
    outputs, inputs = first.shape
    rounded = _rounded(projection, x)
    dx = []
    for index, dy_slice in enumerate(dy.split(outputs, 1)):
        matrix = _Matrix(projection, index) if index else first
        dx.append(matrix.multiply_transposed(dy_slice))
        if rounded is not None:
            matrix.write_gradients(dy_slice, rounded.narrow(1, index * inputs, inputs))
    return torch.cat(dx, 1) if len(dx) > 1 else dx[0]


def adapter_gradients(
    projection: Projection, index: int | slice, dy: Tensor, x: Tensor, dx: Tensor | None
) -> None:
    """Write the gradients of the adapters at an index of a stack, and add their share to `dx`."""
    assert projection.adapter
    assert projection.d_adapter
    a, b, scale = projection.adapter.a[index], projection.adapter.b[index], projection.adapter.scale
    d_a, d_b = (grad[index] for grad in projection.d_adapter)
    inner, d_inner = (x @ a.mT).mul_(scale), (dy @ b.mT).mul_(scale)
    torch.matmul(d_inner.mT, x, out=d_a)
    torch.matmul(inner.mT, dy, out=d_b)
    if dx is not None:
        (dx.addmm_ if dx.ndim == 2 else dx.baddbmm_)(d_inner, a)


def experts(
    dy: Tensor, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights
) -> tuple[Tensor, Tensor]:
    """Write a block's gradients, and return those of its input and of its topk_weights."""
    projections = [each for each in (block.gate, block.up, block.down) if each]
    rooms = ((p.d_weight, p.d_bias, *(p.d_adapter or ())) for p in projections)
    grads = [grad for room in rooms for grad in room if grad is not None]
    dx = torch.zeros_like(x)
    d_weights = weights.new_zeros(weights.numel())
    # Experts go one at a time, so that what one computes stays in the processor's cache.
    order = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=len(grads[0]) if grads else 0)
    for expert, pairs in enumerate(order.split(counts.tolist())):
        if not len(pairs):
            for grad in grads:
                grad[expert].zero_()
            continue
        tokens = pairs // ids.shape[1]
        own = weights.flatten()[pairs, None], dy.index_select(0, tokens), x.index_select(0, tokens)
        dxs, d_weights[pairs] = _expert_backward(expert, block, *own)
        dx.index_add_(0, tokens, dxs)
    return dx, d_weights.view_as(weights)


def _expert_backward(
    expert: int, block: ExpertWeights, topk_weights: Tensor, dy: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """Write one expert's gradients, and return those of its tokens and of their topk_weights."""
    *gate_up, down = (_Matrix(each, expert) for each in (block.gate, block.up, block.down) if each)
    outputs = [matrix.multiply(x).requires_grad_() for matrix in gate_up]
    with torch.enable_grad():
        activated = activate(outputs[0], outputs[-1], block.function, torch.float32)
    hidden = activated.detach()
    rounded = block.down.round_input(hidden)
    d_hidden = down.multiply_transposed(dy)
    d_topk_weights = torch.linalg.vecdot(d_hidden, rounded)
    if down.bias is not None:
        d_topk_weights += dy @ down.bias
    if block.down.d_weight is not None or block.down.d_bias is not None:
        down.write_gradients(dy * topk_weights, rounded)
    if adapter := block.down.adapter:
        a, b, (d_a, d_b) = adapter.a[expert], adapter.b[expert], block.down.d_adapter
        inner, d_inner = hidden @ a.T, (dy @ b.T).mul_(adapter.scale)
        d_topk_weights += torch.linalg.vecdot(d_inner, inner)
        d_hidden.addmm_(d_inner, a)
        torch.mm(d_inner.mul_(topk_weights).T, hidden, out=d_a[expert])
        torch.mm(inner.mul_(adapter.scale * topk_weights).T, dy, out=d_b[expert])

    d_outputs = torch.autograd.grad(activated, outputs, d_hidden.mul_(topk_weights))
    dx = gate_up[0].multiply_transposed(d_outputs[0])
    if block.gate:
        dx += gate_up[1].multiply_transposed(d_outputs[1])
    for matrix, d_output in zip(gate_up, d_outputs, strict=True):
        matrix.write_gradients(d_output, _rounded(matrix.projection, x))
        if matrix.projection.adapter:
            adapter_gradients(matrix.projection, expert, d_output, x, dx)
    return dx, d_topk_weights
