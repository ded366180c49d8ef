"""Whether a server that says it took new weights now computes what the policy does."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError
from lowroll.planning import Plan
from lowroll.policy import score
from lowroll.rollout import Rollout
from lowroll.utils.isolation import warn
from lowroll.weights import Policy

TEXT = (
    "A farmer has 17 sheep and buys 8 more, so she has 17 + 8 = 25 sheep. She sells a fifth of "
    "them, which leaves 20.\n\ndef mean(values):\n    return sum(values) / len(values)\n\nWater "
    "evaporates from the sea, rises and cools, and falls as rain on the mountains. Rivers carry it "
    "back, and on the way they wear valleys into the rock. The first cities grew beside such "
    "rivers, because the floods left good soil and boats could carry the harvest. To find the area "
    "of a circle, multiply the square of its radius by pi. If the radius is 3, the area is about "
    "28.3. Bonjour, je voudrais un café et un verre d'eau, s'il vous plaît."
)
MOST_TOKENS = 256

# Mean distances of logprobs, in nats. docs/engines.md says how they were chosen.
_CEILINGS = {16: 0.25, 8: 0.75, 4: 1.5}
_GROWTH, _SLACK, _MOVED = 2, 0.02, 0.01


class WrongWeights(LowrollError):
    """The server reported success, and holds something else."""


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean().nan_to_num(torch.inf, torch.inf))


class Probe:
    """`ask` gives the server's logprob for each of the tokens but the first."""

    def __init__(
        self, url: str, ids: list[int], ask: Callable[[list[int]], Tensor], tolerance: float | None
    ) -> None:
        self._url, self._ids, self._ask, self._tolerance = url, ids, ask, tolerance
        self._served: Tensor | None = None
        self._expected: Tensor | None = None

    @torch.no_grad()
    def expected(self, policy: Policy) -> Tensor | None:
        """Every rank of a sharded policy must call this."""
        if not isinstance(policy, nn.Module):
            warn(
                f"Tensors cannot be run, so a sync into {self._url} is only checked for finite "
                "logprobs. Pass the model to have them compared with its own."
            )
            return None
        first, *rest = self._ids
        return score(policy, [Rollout(prompt_ids=[first], token_ids=rest, logprobs=Tensor())])[
            0
        ].cpu()

    def start(self) -> None:
        """Before the first update: the old weights bound how far off the new may be."""
        if self._served is None:
            self._served = self._ask(self._ids)

    def verify(self, expected: Tensor | None, plan: Plan) -> None:
        served, blame = self._ask(self._ids), f"{self._url} reported success, but"
        if not served.isfinite().all():
            raise WrongWeights(f"{blame} its logprobs are not finite.")
        if expected is not None:
            if self._is_unchanged(served, expected):
                raise WrongWeights(f"{blame} its logprobs are those of the old weights.")
            if (gap := _gap(served, expected)) > (limit := self._limit(expected, plan)):
                raise WrongWeights(
                    f"{blame} its logprobs lie {gap:.3g} from the policy's on average, where at "
                    f"most {limit:.3g} was expected. Its weights are wrong; or, if {plan.format} "
                    "really costs this model so much, connect with a larger tolerance."
                )
        self._served, self._expected = served, expected

    def _is_unchanged(self, served: Tensor, expected: Tensor) -> bool:
        if self._served is None or self._expected is None:
            return False
        return torch.equal(served, self._served) and _gap(expected, self._expected) > _MOVED

    def _limit(self, expected: Tensor, plan: Plan) -> float:
        if self._tolerance:
            return self._tolerance
        ceiling = _CEILINGS[min(e.scheme.element.bits if e.scheme else 16 for e in plan.entries)]
        if self._served is None:
            return ceiling
        before = _gap(self._served, expected if self._expected is None else self._expected)
        return min(ceiling, _GROWTH * before + _SLACK)
