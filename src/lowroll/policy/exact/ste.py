"""The value of one function with the gradient of another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowroll.utils.isolation import isolated


class _Straight(torch.autograd.Function):
    """`y + (q - y).detach()` would not do: its rounding changes some of q's bits."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, twin: Any, *inputs: Tensor | None) -> Tensor:
        ctx.twin = twin
        ctx.save_for_backward(*inputs)
        return kernel(*detached(*inputs))

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = detached(*ctx.saved_tensors), ctx.needs_input_grad[2:]
        wanted = [x.requires_grad_() for x, need in zip(inputs, needed, strict=True) if need]
        with torch.enable_grad():
            found = iter(torch.autograd.grad(ctx.twin(*inputs), wanted, gradient))
        return None, None, *(next(found) if need else None for need in needed)


def detached(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def straight_through(
    kernel: Callable[..., Tensor], twin: Callable[..., Tensor], *inputs: Tensor | None
) -> Tensor:
    """kernel(*inputs). Only the inputs are kept, and the backward pass differentiates the twin."""
    return _Straight.apply(kernel, twin, *inputs)
