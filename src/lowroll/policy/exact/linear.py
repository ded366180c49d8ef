"""Matmuls on quantized weights, whose gradients go to the high-precision parameters.

Quantization counts as the identity. So an input's gradient uses the weights as they were
quantized, and a weight's gradient uses the input as it was quantized.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowroll.kernels import ActivationQuantizer, Backend, ExpertWeights, Weight
from lowroll.kernels.interface import MoeKernels
from lowroll.kernels.reference.linear import activate
from lowroll.policy.exact.ste import detached
from lowroll.utils.isolation import isolated


@dataclass(eq=False)
class TrainedMatrix:
    """A weight as the kernels hold it, tied to the parameter that it was made from.

    Attributes:
        packed: what the kernels read.
        parameter: returns the whole tensor in the policy, differentiably. Gate and up may share it.
        view: picks this weight's [E, N, K] out of a tensor of the parameter's shape.
        input_quantizer: what is done to its input, if anything is.
        padding_idx: the row of an embedding that gets no gradient, if there is one.
        restore: makes `packed` hold what it held in the forward pass, or refuses.
    """

    packed: Weight
    parameter: Callable[[], Tensor]
    view: Callable[[Tensor], Tensor]
    input_quantizer: ActivationQuantizer | None
    padding_idx: int | None
    restore: Callable[[], None] = lambda: None

    def round_input(self, x: Tensor) -> Tensor:
        """Return an input as the kernel multiplies it."""
        return self.input_quantizer(x) if self.input_quantizer else x

    def rows(self, indices: Tensor) -> Tensor:
        """Look up an embedding's rows, differentiably."""
        return _Lookup.apply(self, indices, self.parameter())


class _WeightGrads:
    """The gradients of some weights, which are written straight into their parameters' layouts."""

    def __init__(self, weights: list[TrainedMatrix]) -> None:
        self._weights = weights
        self._sources = list(dict.fromkeys(weight.parameter for weight in weights))
        # Each parameter's shape and type, or None if it needs no gradient.
        self._layouts: list[tuple[torch.Size, torch.dtype] | None] = []

    def parameters(self) -> list[Tensor]:
        """Return the parameters to tie into the graph. None is merged without a graph."""
        parameters = [source() for source in self._sources] if torch.is_grad_enabled() else []
        self._layouts = [(p.shape, p.dtype) if p.requires_grad else None for p in parameters]
        return parameters

    def allocate(self, device: torch.device) -> tuple[list[Any], dict[TrainedMatrix, Tensor]]:
        """Return zeros for each parameter that needs a gradient, and each weight's view of them."""
        grads = [
            torch.zeros(layout[0], dtype=layout[1], device=device) if layout else None
            for layout in self._layouts
        ]
        pairs = ((weight, grads[self._sources.index(weight.parameter)]) for weight in self._weights)
        return grads, {weight: weight.view(grad) for weight, grad in pairs if grad is not None}


def _matmul_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    """Write a @ b into `out`, without a temporary where its layout allows."""
    if out.dtype == a.dtype and out.is_contiguous():
        torch.mm(a, b, out=out)
    else:
        out.copy_(a @ b)


class _Lookup(torch.autograd.Function):
    """An embedding's look-up. Its gradient is summed in fp32, and rounded once."""

    @staticmethod
    def forward(ctx: Any, weight: TrainedMatrix, indices: Tensor, table: Tensor) -> Tensor:
        ctx.saved = (indices, table.shape, table.dtype, weight.padding_idx)
        return weight.packed.rows(indices)

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        indices, shape, dtype, padding_idx = ctx.saved
        rows, inverse = indices.unique(return_inverse=True)
        sums = dy.new_zeros(len(rows), dy.shape[1]).index_add_(0, inverse, dy).to(dtype)
        if padding_idx is not None:
            sums[rows == padding_idx] = 0
        return None, None, sums.new_zeros(shape).index_copy_(0, rows, sums)


class _Linear(torch.autograd.Function):
    """A linear layer. Each matrix of a stack takes its own slice of the input."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, weight: TrainedMatrix, grads: _WeightGrads, x: Tensor, *_: Any
    ) -> Tensor:
        ctx.weight = weight
        ctx.grads = grads
        ctx.save_for_backward(x)
        return backend.linear(x.detach(), weight.packed)

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight
        weight.restore()
        x = weight.round_input(ctx.saved_tensors[0].detach())
        grads, views = ctx.grads.allocate(x.device)
        first = weight.packed.decoded(0)
        slices = zip(dy.split(first.shape[0], 1), x.split(first.shape[1], 1), strict=True)
        dx = []
        for index, (dy_slice, x_slice) in enumerate(slices):
            dx.append(dy_slice @ (weight.packed.decoded(index) if index else first))
            if views:
                _matmul_into(views[weight][index], dy_slice.T, x_slice)
        return None, None, None, torch.cat(dx, 1) if len(dx) > 1 else dx[0], *grads


def linear(backend: Backend, x: Tensor, weight: TrainedMatrix) -> Tensor:
    """Run `backend.linear`, with gradients for the input and the weight's parameter."""
    grads = _WeightGrads([weight])
    return _Linear.apply(backend, weight, grads, x, *grads.parameters())


class _RoutedExperts(torch.autograd.Function):
    """A block of experts. It saves only its input, and recomputes gate and up in backward.

    Its tensors are x, topk_ids, topk_weights, the three biases, and then the parameters.
    """

    @staticmethod
    def forward(
        ctx: Any, kernels: MoeKernels, block: ExpertWeights, grads: _WeightGrads, *tensors: Any
    ) -> Tensor:
        ctx.block = replace(block, biases=())
        ctx.grads = grads
        ctx.save_for_backward(*tensors[:6])
        x, topk_ids, topk_weights, *biases = detached(*tensors[:6])
        gate, up, down = (each and each.packed for each in (block.gate, block.up, block.down))
        packed = ExpertWeights(gate, up, down, block.function, tuple(biases))
        return kernels.experts(x, topk_ids, topk_weights, packed)

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, topk_ids, topk_weights, *biases = detached(*ctx.saved_tensors)
        ctx.block.up.restore()
        grads, views = ctx.grads.allocate(x.device)
        d_biases = [None if bias is None else torch.zeros_like(bias) for bias in biases]
        stacks = ctx.block.gate, ctx.block.up, ctx.block.down
        gate, up, down = (
            stack and _Projection(stack, views.get(stack), bias, d_bias)
            for stack, bias, d_bias in zip(stacks, biases, d_biases, strict=True)
        )
        block = replace(ctx.block, gate=gate, up=up, down=down)
        inputs = [stack.round_input(x) for stack in stacks[:2] if stack]
        dx = torch.zeros_like(x)
        d_topk_weights = topk_weights.new_zeros(topk_weights.numel())
        # Experts go one at a time, so that their decoded weights stay in the processor's cache.
        order = topk_ids.flatten().argsort(stable=True)
        for expert, pairs in enumerate(order.split(topk_ids.flatten().bincount().tolist())):
            if len(pairs):
                tokens = pairs // topk_ids.shape[1]
                *xs, dys = (each.index_select(0, tokens) for each in (*inputs, dy))
                weights = topk_weights.flatten()[pairs, None]
                dxs, d_topk_weights[pairs] = _expert_backward(expert, block, xs, weights, dys)
                dx.index_add_(0, tokens, dxs)
        return None, None, None, dx, None, d_topk_weights.view_as(topk_weights), *d_biases, *grads


@dataclass
class _Projection:
    """A block's gate, up or down projection in the backward pass, with room for its gradients."""

    weight: TrainedMatrix
    d_weight: Tensor | None
    bias: Tensor | None
    d_bias: Tensor | None

    def bias_of(self, expert: int) -> Tensor | None:
        """Return one expert's bias. A dense MLP's has no axis for experts."""
        return None if self.bias is None else torch.atleast_2d(self.bias)[expert]

    def write_grads(self, expert: int, dy: Tensor, x: Tensor) -> None:
        """Write one expert's gradients, given its input and the gradient of its output."""
        if self.d_weight is not None:
            _matmul_into(self.d_weight[expert], dy.T, x)
        if self.d_bias is not None:
            torch.atleast_2d(self.d_bias)[expert] = dy.sum(0)


def _expert_backward(
    expert: int, block: ExpertWeights, xs: list[Tensor], topk_weights: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor]:
    """Write one expert's gradients, and return those of its tokens and of their topk_weights.

    `block` holds `_Projection`s. `xs` are the tokens as gate, if there is one, and up read them.
    """
    gate_up = [block.gate, block.up] if block.gate else [block.up]
    matrices = [projection.weight.packed.decoded(expert) for projection in gate_up]
    outputs = [
        F.linear(x, matrix, projection.bias_of(expert)).requires_grad_()
        for projection, x, matrix in zip(gate_up, xs, matrices, strict=True)
    ]
    with torch.enable_grad():
        hidden = activate(outputs[0], outputs[-1], block.function, torch.float32)
    down_input = block.down.weight.round_input(hidden.detach())
    block.down.write_grads(expert, dy * topk_weights, down_input)
    d_hidden = dy @ block.down.weight.packed.decoded(expert)
    d_topk_weights = (d_hidden * down_input).sum(1)
    if (bias := block.down.bias_of(expert)) is not None:
        d_topk_weights = d_topk_weights + dy @ bias

    d_outputs = torch.autograd.grad(hidden, outputs, d_hidden.mul_(topk_weights))
    for projection, d_output, x in zip(gate_up, d_outputs, xs, strict=True):
        projection.write_grads(expert, d_output, x)
    dx = d_outputs[0] @ matrices[0]
    if block.gate:
        dx.addmm_(d_outputs[1], matrices[1])
    return dx, d_topk_weights


def experts(
    kernels: MoeKernels, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, block: ExpertWeights
) -> Tensor:
    """Run `kernels.experts` on a block of `TrainedMatrix`, with gradients."""
    grads = _WeightGrads([weight for weight in (block.gate, block.up, block.down) if weight])
    tensors = x, topk_ids, topk_weights, *block.biases, *grads.parameters()
    return _RoutedExperts.apply(kernels, block, grads, *tensors)
