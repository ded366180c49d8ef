"""`MatmulGradients` in torch and in fp32, for any backend whose weights can be decoded."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowroll.kernels import ExpertWeights
from lowroll.kernels.gradients import Projection
from lowroll.kernels.reference.linear import activate


def linear(dy: Tensor, x: Tensor, projection: Projection) -> Tensor:
    """Write a stack's gradient, and return that of its input. Each matrix takes a slice of that."""
    x = projection.round_input(x)
    first = projection.weight.decoded(0)
    slices = zip(dy.split(first.shape[0], 1), x.split(first.shape[1], 1), strict=True)
    dx = []
    for index, (dy_slice, x_slice) in enumerate(slices):
        dx.append(dy_slice @ (projection.weight.decoded(index) if index else first))
        _write_grads(projection, index, dy_slice, x_slice)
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
        dx += d_inner @ a


def _adapter_output(projection: Projection, index: int, x: Tensor) -> Tensor | float:
    adapter = projection.adapter
    return adapter.scale * (x @ adapter.a[index].T) @ adapter.b[index] if adapter else 0.0


def experts(
    dy: Tensor, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights
) -> tuple[Tensor, Tensor]:
    """Write a block's gradients, and return those of its input and of its topk_weights."""
    projections = [each for each in (block.gate, block.up, block.down) if each]
    rooms = ((p.d_weight, p.d_bias, *(p.d_adapter or ())) for p in projections)
    grads = [grad for room in rooms for grad in room if grad is not None]
    inputs = [projection.round_input(x) for projection in projections[:-1]]
    dx = torch.zeros_like(x)
    d_weights = weights.new_zeros(weights.numel())
    # Experts go one at a time, so that their decoded weights stay in the processor's cache.
    order = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=len(grads[0]) if grads else 0)
    for expert, pairs in enumerate(order.split(counts.tolist())):
        if not len(pairs):
            for grad in grads:
                grad[expert].zero_()
            continue
        tokens = pairs // ids.shape[1]
        *xs, dys = (each.index_select(0, tokens) for each in (*inputs, x, dy))
        own_weights = weights.flatten()[pairs, None]
        dxs, d_weights[pairs] = _expert_backward(expert, block, xs, own_weights, dys)
        dx.index_add_(0, tokens, dxs)
    return dx, d_weights.view_as(weights)


def _expert_backward(
    expert: int, block: ExpertWeights, xs: list[Tensor], topk_weights: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor]:
    """Write one expert's gradients, and return those of its tokens and of their topk_weights.

    `xs` are the tokens as gate, if there is one, and up read them, and last as they are.
    """
    *xs, unrounded = xs
    gate_up = [block.gate, block.up] if block.gate else [block.up]
    matrices = [projection.weight.decoded(expert) for projection in gate_up]
    biases = [None if each.bias is None else each.bias[expert] for each in gate_up]
    outputs = [F.linear(*each) for each in zip(xs, matrices, biases, strict=True)]
    for output, projection in zip(outputs, gate_up, strict=True):
        output.add_(_adapter_output(projection, expert, unrounded)).requires_grad_()
    with torch.enable_grad():
        hidden = activate(outputs[0], outputs[-1], block.function, torch.float32)
    down_input = block.down.round_input(hidden.detach())
    _write_grads(block.down, expert, dy * topk_weights, down_input)
    d_hidden = dy @ block.down.weight.decoded(expert)
    d_topk_weights = (d_hidden * down_input).sum(1)
    if block.down.bias is not None:
        d_topk_weights = d_topk_weights + dy @ block.down.bias[expert]
    if adapter := block.down.adapter:
        through_adapter = adapter.scale * (dy @ adapter.b[expert].T) @ adapter.a[expert]
        d_topk_weights = d_topk_weights + (through_adapter * hidden.detach()).sum(1)
        d_hidden += through_adapter
        adapter_gradients(block.down, expert, dy * topk_weights, hidden.detach(), None)

    d_outputs = torch.autograd.grad(hidden, outputs, d_hidden.mul_(topk_weights))
    for projection, d_output, x in zip(gate_up, d_outputs, xs, strict=True):
        _write_grads(projection, expert, d_output, x)
    dx = d_outputs[0] @ matrices[0]
    if block.gate:
        dx.addmm_(d_outputs[1], matrices[1])
    for projection, d_output in zip(gate_up, d_outputs, strict=True):
        if projection.adapter:
            adapter_gradients(projection, expert, d_output, unrounded, dx)
    return dx, d_topk_weights


def _write_grads(projection: Projection, index: int, dy: Tensor, x: Tensor) -> None:
    """Write one matrix's gradients, without a temporary where the layout allows."""
    if projection.d_weight is not None:
        out = projection.d_weight[index]
        if out.dtype == dy.dtype and out.is_contiguous():
            torch.mm(dy.T, x, out=out)
        else:
            out.copy_(dy.T @ x)
    if projection.d_bias is not None:
        projection.d_bias[index] = dy.sum(0)
