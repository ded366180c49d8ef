"""The engine's kernels with gradients, which the layers of an exact policy call."""

from functools import partial

from torch import Tensor

from lowroll.formats import Scheme
from lowroll.kernels import ExpertWeights, Kernels, reference
from lowroll.kernels.reference.routing import weigh_experts
from lowroll.policy.exact import linear
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.policy.exact.ste import straight_through
from lowroll.routing import Routing


class DifferentiableBackend:
    """A backend whose values are the kernels', and whose gradients are the reference backend's.

    It has the operations within a token. Those across tokens are in `TreeBatch`. With `routed`,
    `experts` runs on the kernels for routed experts, which may be a third party's.
    """

    def __init__(self, kernels: Kernels, routed: bool = False) -> None:
        self._base = kernels.base
        self._router = kernels.router
        self._experts = kernels.moe if routed else kernels.base

    def linear(self, x: Tensor, weight: TrainedMatrix) -> Tensor:
        return linear.linear(self._base, x, weight)

    def linears(self, x: Tensor, weights: list[TrainedMatrix]) -> list[Tensor]:
        return [self.linear(x, weight) for weight in weights]

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
        return linear.experts(self._experts, x, ids, weights, block)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        bias = None if bias is None else bias.detach()
        topk_ids, topk_weights = self._router.route(logits.detach(), routing, bias)
        return topk_ids, straight_through(
            lambda _: topk_weights.clone(), lambda x: weigh_experts(x, topk_ids, routing), logits
        )

    def round_inputs(self, x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
        return straight_through(
            lambda x: self._base.round_inputs(x, scheme, overall), Tensor.clone, x
        )

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        kernel = partial(self._base.rms_norm, epsilon=epsilon)
        return straight_through(kernel, partial(reference.rms_norm, epsilon=epsilon), x, weight)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return straight_through(self._base.rotary, reference.rotary, x, cos, sin)

    def pointwise(self, x: Tensor, function: str) -> Tensor:
        kernel = partial(self._base.pointwise, function=function)
        return straight_through(kernel, partial(reference.pointwise, function=function), x)
