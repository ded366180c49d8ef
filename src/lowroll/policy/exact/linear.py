"""Matrix products on quantized weights, whose gradients go to the high-precision parameters.

Rounding counts as the identity. So an input's gradient uses the weights as they were quantized,
and a weight's gradient uses the input as it was rounded.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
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
        parameter: gives the whole tensor in the policy, differentiably. Gate and up may share it.
        view: picks this weight's [E, N, K] out of a tensor of the parameter's shape.
        rounding: what is done to its input.
        padding: the row of an embedding that gets no gradient, if there is one.
        restore: makes `packed` hold what it held in the forward pass, or refuses.
    """

    packed: Weight
    parameter: Callable[[], Tensor]
    view: Callable[[Tensor], Tensor]
    rounding: ActivationQuantizer | None
    padding: int | None
    restore: Callable[[], None] = lambda: None

    def rounded(self, x: Tensor) -> Tensor:
        return self.rounding(x) if self.rounding else x

    def rows(self, indices: Tensor) -> Tensor:
        return _Rows.apply(self, indices, self.parameter())


class _Gradients:
    """Room for the gradients of some weights' parameters, in the parameters' own layouts."""

    def __init__(self, weights: list[TrainedMatrix]) -> None:
        self._weights = weights
        self._sources = list(dict.fromkeys(weight.parameter for weight in weights))

    def parameters(self) -> list[Tensor]:
        """For the graph alone, so they are not even made where there is none."""
        found = [source() for source in self._sources] if torch.is_grad_enabled() else []
        self._layouts = [(p.shape, p.dtype) if p.requires_grad else None for p in found]
        return found

    def allocate(self, device: torch.device) -> tuple[list[Any], dict[TrainedMatrix, Tensor]]:
        """Zeros for each parameter that wants a gradient, and each weight's view of them."""
        whole = [x and torch.zeros(x[0], dtype=x[1], device=device) for x in self._layouts]
        homes = ((weight, whole[self._sources.index(weight.parameter)]) for weight in self._weights)
        return whole, {weight: weight.view(home) for weight, home in homes if home is not None}


def _write_product(target: Tensor, a: Tensor, b: Tensor) -> None:
    if target.dtype == a.dtype and target.is_contiguous():
        torch.mm(a, b, out=target)
    else:
        target.copy_(a @ b)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: TrainedMatrix, indices: Tensor, table: Tensor) -> Tensor:
        ctx.indices, ctx.shape, ctx.dtype = indices, table.shape, table.dtype
        ctx.padding = weight.padding
        return weight.packed.rows(indices)

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rows, places = ctx.indices.unique(return_inverse=True)
        sums = dy.new_zeros(len(rows), dy.shape[1]).index_add_(0, places, dy).to(ctx.dtype)
        if ctx.padding is not None:
            sums[rows == ctx.padding] = 0
        return None, None, sums.new_zeros(ctx.shape).index_copy_(0, rows, sums)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, weight: TrainedMatrix, room: _Gradients, x: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.weight, ctx.room = weight, room
        ctx.save_for_backward(x)
        return backend.linear(x.detach(), weight.packed)

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, (x,) = ctx.weight, detached(*ctx.saved_tensors)
        weight.restore()
        gradients, views = ctx.room.allocate(x.device)
        first = weight.packed.decoded(0)
        dx, outputs, inputs = (
            [],
            dy.split(first.shape[0], 1),
            weight.rounded(x).split(first.shape[1], 1),
        )
        for index, (own_dy, own_x) in enumerate(zip(outputs, inputs, strict=True)):
            dx.append(own_dy @ (weight.packed.decoded(index) if index else first))
            if views:
                _write_product(views[weight][index], own_dy.T, own_x)
        return None, None, None, torch.cat(dx, 1) if len(dx) > 1 else dx[0], *gradients


def linear(backend: Backend, x: Tensor, weight: TrainedMatrix) -> Tensor:
    room = _Gradients([weight])
    return _Linear.apply(backend, weight, room, x, *room.parameters())


class _Experts(torch.autograd.Function):
    """Only the block's input is kept. The backward pass computes gate and up again."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: MoeKernels,
        block: ExpertWeights,
        room: _Gradients,
        *tensors: Tensor | None,
    ) -> Tensor:
        ctx.block, ctx.room = replace(block, biases=()), room
        ctx.save_for_backward(*tensors[:6])
        x, ids, shares, *biases = detached(*tensors[:6])
        gate, up, down = (each and each.packed for each in (block.gate, block.up, block.down))
        return kernels.experts(
            x, ids, shares, ExpertWeights(gate, up, down, block.function, (*biases,))
        )

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, shares, *biases = detached(*ctx.saved_tensors)
        ctx.block.up.restore()
        gradients, views = ctx.room.allocate(x.device)
        d_biases = [None if bias is None else torch.zeros_like(bias) for bias in biases]
        backward = _ExpertsBackward(ctx.block, x, views, biases, d_biases)
        dx, d_shares = torch.zeros_like(x), shares.new_zeros(shares.numel())
        order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount().tolist()
        for expert, pairs in enumerate(order.split(counts)):
            if len(pairs):
                tokens, share = pairs // ids.shape[1], shares.flatten()[pairs, None]
                own_dx, d_shares[pairs] = backward(
                    expert, tokens, share, dy.index_select(0, tokens)
                )
                dx.index_add_(0, tokens, own_dx)
        return None, None, None, dx, None, d_shares.view_as(shares), *d_biases, *gradients


class _ExpertsBackward:
    """One expert at a time, so that its decoded weights stay in the processor's cache."""

    def __init__(
        self,
        block: ExpertWeights,
        x: Tensor,
        views: dict[TrainedMatrix, Tensor],
        biases: list[Tensor | None],
        d_biases: list[Tensor | None],
    ) -> None:
        self._weights, self._function = (block.gate, block.up, block.down), block.function
        self._views, self._biases, self._d_biases = views, biases, d_biases
        self._firsts = (0, 1) if block.gate else (1,)
        self._inputs = {which: self._weights[which].rounded(x) for which in self._firsts}

    def _bias(self, which: int, expert: int) -> Tensor | None:
        bias = self._biases[which]
        return None if bias is None else torch.atleast_2d(bias)[expert]

    def _record(self, which: int, expert: int, dy: Tensor, x: Tensor) -> None:
        if (view := self._views.get(self._weights[which])) is not None:
            _write_product(view[expert], dy.T, x)
        if (d_bias := self._d_biases[which]) is not None:
            torch.atleast_2d(d_bias)[expert] = dy.sum(0)

    def __call__(
        self, expert: int, tokens: Tensor, share: Tensor, dy: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Records its weights' gradients, and returns those of its tokens and of their shares."""
        firsts, down = self._firsts, self._weights[2]
        xs = [self._inputs[which].index_select(0, tokens) for which in firsts]
        matrices = [self._weights[which].packed.decoded(expert) for which in firsts]
        before = [
            torch.nn.functional.linear(x, matrix, self._bias(which, expert)).requires_grad_()
            for which, x, matrix in zip(firsts, xs, matrices, strict=True)
        ]
        with torch.enable_grad():
            hidden = activate(before[0], before[-1], self._function, torch.float32)
        rounded, d_hidden = down.rounded(hidden.detach()), dy @ down.packed.decoded(expert)
        d_share, bias = (d_hidden * rounded).sum(1), self._bias(2, expert)
        self._record(2, expert, dy * share, rounded)

        d_before = torch.autograd.grad(hidden, before, d_hidden.mul_(share))
        for which, d, x in zip(firsts, d_before, xs, strict=True):
            self._record(which, expert, d, x)
        dx = d_before[0] @ matrices[0]
        dx = dx.addmm_(d_before[1], matrices[1]) if len(firsts) > 1 else dx
        return dx, d_share if bias is None else d_share + dy @ bias


def experts(
    kernels: MoeKernels, x: Tensor, ids: Tensor, shares: Tensor, block: ExpertWeights
) -> Tensor:
    room = _Gradients([weight for weight in (block.gate, block.up, block.down) if weight])
    return _Experts.apply(kernels, block, room, x, ids, shares, *block.biases, *room.parameters())
