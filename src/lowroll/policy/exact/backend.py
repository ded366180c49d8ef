"""The engine's kernels with gradients, which the layers of an exact policy call."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lowroll.formats import Scheme
from lowroll.kernels import ExpertWeights, Kernels, reference
from lowroll.kernels.gradients import MatmulGradients, gradient_kernels
from lowroll.kernels.reference.routing import weigh_experts
from lowroll.policy.exact import linear, torch_matmuls
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.policy.exact.ste import straight_through, with_gradients
from lowroll.routing import Routing


def _rms_norm_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Compute those of x and of the weight, in a few passes over the rows."""
    factor = torch.linalg.vecdot(x, x)[..., None].div_(len(weight)).add_(epsilon).rsqrt_()
    normalized = x * factor
    products = dy * normalized
    along = (products @ weight)[..., None].div_(-len(weight))
    dx = normalized.mul_(along).addcmul_(dy, weight).mul_(factor)
    return dx, products.reshape(-1, len(weight)).sum(0)


class DifferentiableBackend:
    """A backend whose values are the kernels', and whose gradients are the reference backend's.

    It has the operations within a token. Those across tokens are in `TreeBatch`. With `routed`,
    `experts` runs on the kernels for routed experts, which may be a third party's. Gradients come
    from the backend's `GradientKernels` if it has them, and otherwise from torch.
    """

    def __init__(self, kernels: Kernels, routed: bool = False) -> None:
        self._base = kernels.base
        self._router = kernels.router
        self._experts = kernels.moe if routed else kernels.base
        self._backward = gradient_kernels(kernels.base)
        self._matmuls: MatmulGradients = self._backward or torch_matmuls

    def linear(self, x: Tensor, weight: TrainedMatrix) -> Tensor:
        return linear.linear(self._base, self._matmuls, x, weight)

    def linears(self, x: Tensor, weights: Sequence[TrainedMatrix]) -> list[Tensor]:
        return [self.linear(x, weight) for weight in weights]

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
        # A backend's gradient kernels read only the weights that it has allocated itself.
        matmuls: MatmulGradients = self._matmuls if self._experts is self._base else torch_matmuls
        return linear.experts(self._experts, matmuls, x, ids, weights, block)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        bias = None if bias is None else bias.detach()
        ids, weights = self._router.route(logits.detach(), routing, bias)
        if backward := self._backward:
            return ids, with_gradients(
                lambda _: weights.clone(),
                lambda dy, x: [backward.route(dy, x, ids, routing)],
                logits,
            )
        return ids, straight_through(
            lambda _: weights.clone(), lambda x: weigh_experts(x, ids, routing), logits
        )

    def round_inputs(self, x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
        return straight_through(
            lambda x: self._base.round_inputs(x, scheme, overall), Tensor.clone, x
        )

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        kernel = partial(self._base.rms_norm, epsilon=epsilon)
        gradients = self._backward.rms_norm if self._backward else _rms_norm_gradients
        return with_gradients(kernel, partial(gradients, epsilon=epsilon), x, weight)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        kernel = partial(self._base.layer_norm, epsilon=epsilon)
        if self._backward:
            gradients = partial(self._backward.layer_norm, epsilon=epsilon)
            return with_gradients(kernel, gradients, x, weight, bias)
        in_torch = partial(reference.layer_norm, epsilon=epsilon)
        return straight_through(kernel, in_torch, x, weight, bias)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rotary = self._base.rotary  # the gradient is rotated by the opposite angle
        return with_gradients(
            lambda x: rotary(x, cos, sin), lambda dy, _: [rotary(dy, cos, -sin)], x
        )

    def pointwise(self, x: Tensor, function: str) -> Tensor:
        kernel = partial(self._base.pointwise, function=function)
        return straight_through(kernel, partial(reference.pointwise, function=function), x)
