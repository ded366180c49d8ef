"""Matmuls on quantized weights, whose gradients go to the high-precision parameters.

Quantization counts as the identity. So an input's gradient uses the weights as they were
quantized, and a weight's gradient uses the input as it was quantized.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowroll.kernels import ActivationQuantizer, Backend, ExpertWeights, LowRank, Weight
from lowroll.kernels.gradients import MatmulGradients, Projection
from lowroll.kernels.interface import MoeKernels
from lowroll.policy.exact.indexing import sum_rows
from lowroll.policy.exact.ste import detached, save_early
from lowroll.policy.exact.torch_matmuls import adapter_gradients
from lowroll.utils.isolation import isolated


@dataclass(eq=False)
class TrainedMatrix:
    """A weight as the kernels hold it, tied to the parameter that it was made from.

    Attributes:
        packed: what the kernels read.
        parameter: returns the whole tensor in the policy, differentiably. Gate and up may share it.
            It is None if the weight is frozen.
        view: picks this weight's [E, N, K] out of a tensor of the parameter's shape.
        input_quantizer: what is done to its input, if anything is.
        padding_idx: the row of an embedding that gets no gradient, if there is one.
        restore: makes `packed` hold what it held in the forward pass, or refuses.
        in_use: makes a context within which `packed` stays as it is.
        adapter: the adapter that `packed` has, if it has one, as differentiable views.
    """

    packed: Weight
    parameter: Callable[[], Tensor] | None = None
    view: Callable[[Tensor], Tensor] = lambda tensor: tensor
    input_quantizer: ActivationQuantizer | None = None
    padding_idx: int | None = None
    restore: Callable[[], None] = lambda: None
    in_use: Callable[[], AbstractContextManager[None]] = nullcontext
    adapter: LowRank | None = None

    def rows(self, indices: Tensor) -> Tensor:
        """Look up an embedding's rows, differentiably."""
        if not self.parameter:
            return self.packed.rows(indices)
        return _Lookup.apply(self, indices, self.parameter())


class _WeightGrads:
    """The gradients of some weights, which `kernels` write into their parameters' own layouts."""

    def __init__(self, kernels: MatmulGradients, weights: list[TrainedMatrix]) -> None:
        self.kernels = kernels
        self._weights = weights
        self._sources = list(dict.fromkeys(w.parameter for w in weights if w.parameter))
        self._factors = [x for w in weights if w.adapter for x in (w.adapter.a, w.adapter.b)]
        # Each parameter's shape and type, or None if it needs no gradient.
        self._layouts: list[tuple[torch.Size, torch.dtype] | None] = []

    def parameters(self) -> list[Tensor]:
        """Return the parameters, then the factors, for the graph. None is merged without one."""
        parameters = [source() for source in self._sources] if torch.is_grad_enabled() else []
        self._layouts = [(p.shape, p.dtype) if p.requires_grad else None for p in parameters]
        return parameters + self._factors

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
        projections = {}
        for weight in self._weights:
            projection = Projection(weight.packed, weight.input_quantizer, views.get(weight))
            if adapter := weight.adapter:
                d_a, d_b = (x.new_empty(x.shape) for x in (adapter.a, adapter.b))
                projection = replace(projection, adapter=adapter.detach(), d_adapter=(d_a, d_b))
                grads += [d_a, d_b]
            projections[weight] = projection
        return grads, projections


def _on_restored_weights(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """Run a backward pass on the weights that `ctx.weight` had in the forward pass."""

    def run(ctx: Any, dy: Tensor) -> Any:
        with ctx.weight.in_use():
            ctx.weight.restore()
            return backward(ctx, dy)

    return run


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
    @_on_restored_weights
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        grads, projections = ctx.grads.allocate(dy.device)
        x, projection = ctx.saved_tensors[0].detach(), projections[ctx.weight]
        dx = None
        if ctx.needs_input_grad[3] or projection.d_weight is not None:
            dx = ctx.grads.kernels.linear(dy, x, projection)
        if projection.adapter:
            stacked = partial(_by_matrix, count=len(projection.adapter.a))
            adapter_gradients(projection, slice(None), *map(stacked, (dy, x, dx)))
        return None, None, None, dx, *grads


def _by_matrix(x: Tensor | None, count: int) -> Any:
    """View [T, E × width] as [E, T, width], as a stack's matrices each take a slice."""
    return None if x is None else x.unflatten(1, (count, -1)).transpose(0, 1)


def linear(
    backend: Backend, gradients: MatmulGradients, x: Tensor, weight: TrainedMatrix
) -> Tensor:
    """Run `backend.linear`, with gradients for the input and the weight's parameter."""
    grads = _WeightGrads(gradients, [weight])
    return _Linear.apply(backend, weight, grads, x, *grads.parameters())


class _RoutedExperts(torch.autograd.Function):
    """A block of experts. It saves only its input, and recomputes gate and up in backward.

    Its tensors are x, topk_ids, topk_weights, the three biases, the parameters, and last what
    `save_early` gave for the first six.
    """

    @staticmethod
    def forward(
        ctx: Any, kernels: MoeKernels, block: ExpertWeights, grads: _WeightGrads, *tensors: Any
    ) -> Tensor:
        ctx.weight = block.up
        ctx.block = replace(block, biases=())
        ctx.grads = grads
        ctx.inputs = tensors[-1] is not None and tensors[-1].grad_fn
        x, topk_ids, topk_weights, *biases = detached(*tensors[:6])
        gate, up, down = (each and each.packed for each in (block.gate, block.up, block.down))
        packed = ExpertWeights(gate, up, down, block.function, tuple(biases))
        return kernels.experts(x, topk_ids, topk_weights, packed)

    @staticmethod
    @once_differentiable
    @isolated()
    @_on_restored_weights
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, topk_ids, topk_weights, *biases = ctx.inputs.saved_tensors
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
        return None, None, None, dx, None, d_topk_weights, *d_biases, *grads, None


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
    saved = None
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        saved = save_early(*tensors[:6])
    return _RoutedExperts.apply(kernels, block, grads, *tensors, saved)
