"""Matmuls on quantized weights, whose gradients go to the high-precision parameters.

Quantization counts as the identity. So an input's gradient uses the weights as they were
quantized, and a weight's gradient uses the input as it was quantized.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowroll.kernels import ActivationQuantizer, Backend, ExpertWeights, Weight
from lowroll.kernels.gradients import MatmulGradients, Projection
from lowroll.kernels.interface import MoeKernels
from lowroll.policy.exact.indexing import sum_rows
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

    def rows(self, indices: Tensor) -> Tensor:
        """Look up an embedding's rows, differentiably."""
        return _Lookup.apply(self, indices, self.parameter())


class _WeightGrads:
    """The gradients of some weights, which `kernels` write into their parameters' own layouts."""

    def __init__(self, kernels: MatmulGradients, weights: list[TrainedMatrix]) -> None:
        self.kernels = kernels
        self._weights = weights
        self._sources = list(dict.fromkeys(weight.parameter for weight in weights))
        # Each parameter's shape and type, or None if it needs no gradient.
        self._layouts: list[tuple[torch.Size, torch.dtype] | None] = []

    def parameters(self) -> list[Tensor]:
        """Return the parameters to tie into the graph. None is merged without a graph."""
        parameters = [source() for source in self._sources] if torch.is_grad_enabled() else []
        self._layouts = [(p.shape, p.dtype) if p.requires_grad else None for p in parameters]
        return parameters

    def allocate(self, device: torch.device) -> tuple[list[Any], dict[TrainedMatrix, Projection]]:
        """Return room for each gradient that is needed, and each weight with its view of that."""
        grads = [
            torch.empty(layout[0], dtype=layout[1], device=device) if layout else None
            for layout in self._layouts
        ]
        views = {}
        for source, grad in zip(self._sources, grads, strict=True):
            if grad is not None:
                parts = {w: w.view(grad) for w in self._weights if w.parameter is source}
                if sum(map(Tensor.numel, parts.values())) < grad.numel():
                    grad.zero_()  # the rest belongs to another matmul, as in MLA's `kv_b_proj`
                views.update(parts)
        return grads, {
            weight: Projection(weight.packed, weight.input_quantizer, views.get(weight))
            for weight in self._weights
        }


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
        sums = sum_rows(dy, inverse, len(rows)).to(dtype)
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
        ctx.weight.restore()
        grads, projections = ctx.grads.allocate(dy.device)
        dx = ctx.grads.kernels.linear(dy, ctx.saved_tensors[0].detach(), projections[ctx.weight])
        return None, None, None, dx, *grads


def linear(
    backend: Backend, gradients: MatmulGradients, x: Tensor, weight: TrainedMatrix
) -> Tensor:
    """Run `backend.linear`, with gradients for the input and the weight's parameter."""
    grads = _WeightGrads(gradients, [weight])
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
        grads, projections = ctx.grads.allocate(x.device)
        d_biases = [
            bias.new_empty(bias.shape) if needs_grad else None
            for bias, needs_grad in zip(biases, ctx.needs_input_grad[6:9], strict=True)
        ]
        stacks = ctx.block.gate, ctx.block.up, ctx.block.down
        gate, up, down = (
            stack and replace(projections[stack], bias=_by_expert(bias), d_bias=_by_expert(d_bias))
            for stack, bias, d_bias in zip(stacks, biases, d_biases, strict=True)
        )
        block = ExpertWeights(gate, up, down, ctx.block.function)
        dx, d_topk_weights = ctx.grads.kernels.experts(dy, x, topk_ids, topk_weights, block)
        return None, None, None, dx, None, d_topk_weights, *d_biases, *grads


def _by_expert(bias: Tensor | None) -> Tensor | None:
    """View a bias as [E, N]. A dense MLP's has no axis for experts."""
    return None if bias is None else torch.atleast_2d(bias)


def experts(
    kernels: MoeKernels,
    gradients: MatmulGradients,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    block: ExpertWeights,
) -> Tensor:
    """Run `kernels.experts` on a block of `TrainedMatrix`, with gradients."""
    grads = _WeightGrads(gradients, [each for each in (block.gate, block.up, block.down) if each])
    tensors = x, topk_ids, topk_weights, *block.biases, *grads.parameters()
    return _RoutedExperts.apply(kernels, block, grads, *tensors)
