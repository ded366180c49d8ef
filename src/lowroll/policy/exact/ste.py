"""The straight-through estimator: the value of one function with the gradient of another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowroll.utils.isolation import isolated

Gradients = Callable[..., Sequence[Tensor | None]]
"""A function from the gradient of an output, and then the inputs, to the inputs' gradients."""


class _WithGradients(torch.autograd.Function):
    """The estimator as an autograd function, since `y + (q - y).detach()` changes bits of q."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Any, gradients: Gradients, saves_output: bool, *inputs: Tensor | None
    ) -> Tensor:
        ctx.gradients = gradients
        output = kernel(*detached(*inputs))
        ctx.save_for_backward(*[output] * saves_output, *inputs)
        return output

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.gradients(dy, *detached(*ctx.saved_tensors))


class _Saved(torch.autograd.Function):
    """A node that does nothing but save tensors."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor | None]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None]:
        return None, None


def save_early(*tensors: Tensor | None) -> Tensor:
    """Save an operation's inputs before it runs, as the result's `grad_fn.saved_tensors`.

    Activation checkpointing runs a layer again only until its last tensor is saved, and a function
    saves its own once it has run. So this spares the second run of an operation that ends a layer.
    That takes the result as one more input.
    """
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _Saved.apply(anchor, detached(*tensors))


def detached(*tensors: Tensor | None) -> list[Any]:
    """Detach each tensor, and pass None through."""
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def with_gradients(
    kernel: Callable[..., Tensor],
    gradients: Gradients,
    *inputs: Tensor | None,
    saves_output: bool = False,
) -> Tensor:
    """Return `kernel(*inputs)`, whose backward pass calls `gradients(dy, *inputs)`.

    With `saves_output`, it calls `gradients(dy, output, *inputs)`.
    """
    return _WithGradients.apply(kernel, gradients, saves_output, *inputs)


def straight_through(
    kernel: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor | None
) -> Tensor:
    """Return `kernel(*inputs)` with the gradient of `reference(*inputs)`.

    Only the inputs are saved: the backward pass runs the reference.
    """
    needs_grad = [x is not None and x.requires_grad for x in inputs]
    return with_gradients(kernel, partial(_differentiate, reference, needs_grad), *inputs)


def _differentiate(
    function: Callable[..., Tensor], needs_grad: list[bool], dy: Tensor, *inputs: Any
) -> list[Tensor | None]:
    """Run a function under autograd, and return the gradients of the inputs that need one."""
    leaves = [x.requires_grad_() for x, needs in zip(inputs, needs_grad, strict=True) if needs]
    with torch.enable_grad():
        grads = iter(torch.autograd.grad(function(*inputs), leaves, dy))
    return [next(grads) if needs else None for needs in needs_grad]
