"""The straight-through estimator: the value of one function with the gradient of another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowroll.utils.isolation import isolated


class _StraightThrough(torch.autograd.Function):
    """The estimator as an autograd function, since `y + (q - y).detach()` changes bits of q."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, reference: Any, *inputs: Tensor | None) -> Tensor:
        ctx.reference = reference
        ctx.save_for_backward(*inputs)
        return kernel(*detached(*inputs))

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs = detached(*ctx.saved_tensors)
        needs_grad = ctx.needs_input_grad[2:]
        leaves = [x.requires_grad_() for x, needs in zip(inputs, needs_grad, strict=True) if needs]
        with torch.enable_grad():
            grads = iter(torch.autograd.grad(ctx.reference(*inputs), leaves, dy))
        return None, None, *(next(grads) if needs else None for needs in needs_grad)


def detached(*tensors: Tensor | None) -> list[Any]:
    """Detach each tensor, and pass None through."""
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def straight_through(
    kernel: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor | None
) -> Tensor:
    """Return `kernel(*inputs)` with the gradient of `reference(*inputs)`.

    Only the inputs are saved: the backward pass runs the reference.
    """
    return _StraightThrough.apply(kernel, reference, *inputs)
