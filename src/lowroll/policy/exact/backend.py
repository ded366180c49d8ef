"""The engine's kernels with gradients: what the layers of an exact policy call."""

from functools import partial

from torch import Tensor

from lowroll.formats import Scheme
from lowroll.kernels import ExpertWeights, Kernels, reference
from lowroll.kernels.reference.routing import weigh
from lowroll.policy.exact import linear
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.policy.exact.ste import straight_through
from lowroll.routing import Routing


class DifferentiableBackend:
    """Each value is the kernel's, and each gradient that of its reference twin.

    Operations across tokens are those of `TreeStep`.
    """

    def __init__(self, kernels: Kernels, routed: bool = False) -> None:
        self._base, self._router = kernels.base, kernels.router
        self._experts = kernels.moe if routed else kernels.base

    def linear(self, x: Tensor, weight: TrainedMatrix) -> Tensor:
        return linear.linear(self._base, x, weight)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
        return linear.experts(self._experts, x, ids, weights, block)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        bias = None if bias is None else bias.detach()
        ids, shares = self._router.route(logits.detach(), routing, bias)
        return ids, straight_through(
            lambda _: shares.clone(), lambda x: weigh(x, ids, routing), logits
        )

    def round_inputs(self, x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
        return straight_through(
            lambda x: self._base.round_inputs(x, scheme, overall), Tensor.clone, x
        )

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        pair = (partial(each.rms_norm, epsilon=epsilon) for each in (self._base, reference))
        return straight_through(next(pair), next(pair), x, weight)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return straight_through(self._base.rotary, reference.rotary, x, cos, sin)

    def pointwise(self, x: Tensor, function: str) -> Tensor:
        pair = (partial(each.pointwise, function=function) for each in (self._base, reference))
        return straight_through(next(pair), next(pair), x)
