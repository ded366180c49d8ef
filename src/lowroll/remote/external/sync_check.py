"""The check that a server which says it took new weights now computes what the policy does."""

from collections.abc import Callable
from dataclasses import dataclass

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
MAX_TOKENS = 256

# A gap is a mean distance of logprobs, in nats. docs/engines.md says how the limits were chosen.
_CEILING_BY_BITS = {16: 0.25, 8: 0.75, 4: 1.5}
_GROWTH = 2  # a gap may be this many times the last accepted one,
_SLACK = 0.02  # plus this
_MIN_CHANGE = 0.01  # when the policy's logprobs change by more, the server's must change too


class WrongWeights(LowrollError):
    """The server reported success, but holds other weights than the policy's."""


def mean_distance(first: Tensor, second: Tensor) -> float:
    """Return the gap between two sets of logprobs, which is infinite if either is not finite."""
    return float((first - second).abs().mean().nan_to_num(torch.inf, torch.inf))


def fewest_bits(plan: Plan) -> int:
    """Return the width of a plan's coarsest format, which decides how large a gap may be."""
    return min(entry.scheme.bits if entry.scheme else 16 for entry in plan.entries)


def policy_logprobs(policy: Policy, ids: list[int], url: str) -> Tensor | None:
    """Score the text's tokens with the policy. Every rank of a sharded policy must call this."""
    if not isinstance(policy, nn.Module):
        warn(
            f"Tensors cannot be run, so a sync into {url} is only checked for finite "
            "logprobs. Pass the model to have them compared with its own."
        )
        return None
    rollout = Rollout(prompt_ids=ids[:1], token_ids=ids[1:], logprobs=Tensor())
    with torch.no_grad():
        return score(policy, [rollout])[0].cpu()


@dataclass
class SyncCheck:
    """A comparison of a server's logprobs for a fixed text with the policy's, after each sync.

    Attributes:
        name: the server's address or name, for messages.
        fetch_logprobs: returns the server's logprob for each of the text's tokens but the first.
        tolerance: the largest gap that is accepted, if the user gave one.
        last_served: the server's logprobs at the last accepted sync, or before the first.
        last_expected: the policy's logprobs at that sync.
    """

    name: str
    fetch_logprobs: Callable[[], Tensor]
    tolerance: float | None
    last_served: Tensor | None = None
    last_expected: Tensor | None = None

    def record_baseline(self) -> None:
        """Fetch the logprobs from before the first update, which bound how far off it may be."""
        if self.last_served is None:
            self.last_served = self.fetch_logprobs()

    def verify(self, expected: Tensor | None, plan: Plan, served: Tensor | None = None) -> None:
        """Raise `WrongWeights` unless the server's logprobs are finite, new and near enough.

        They are fetched, unless they are given as `served`.
        """
        served = self.fetch_logprobs() if served is None else served
        prefix = f"{self.name} reported success, but its logprobs"
        if not served.isfinite().all():
            raise WrongWeights(f"{prefix} are not finite.")
        if expected is not None:
            if self._is_stale(served, expected):
                raise WrongWeights(f"{prefix} are those of the old weights.")
            if (gap := mean_distance(served, expected)) > (limit := self._limit(expected, plan)):
                raise WrongWeights(
                    f"{prefix} lie {gap:.3g} from the policy's on average, where at most "
                    f"{limit:.3g} was expected. Its weights are wrong; or, if {plan.format} "
                    "really costs this model so much, set a larger tolerance."
                )
        self.last_served = served
        self.last_expected = expected

    @property
    def last_gap(self) -> float:
        """The gap at the last accepted sync."""
        assert self.last_served is not None
        assert self.last_expected is not None
        return mean_distance(self.last_served, self.last_expected)

    def _is_stale(self, served: Tensor, expected: Tensor) -> bool:
        """Say whether the server's logprobs stayed the same although the policy's changed."""
        if self.last_served is None or self.last_expected is None:
            return False
        has_changed = mean_distance(expected, self.last_expected) > _MIN_CHANGE
        return has_changed and torch.equal(served, self.last_served)

    def _limit(self, expected: Tensor, plan: Plan) -> float:
        """Return the largest gap that this sync may leave."""
        if self.tolerance:
            return self.tolerance
        bits = fewest_bits(plan)
        if self.last_served is None:
            return _CEILING_BY_BITS[bits]
        reference = expected if self.last_expected is None else self.last_expected
        return min(
            _CEILING_BY_BITS[bits], _GROWTH * mean_distance(self.last_served, reference) + _SLACK
        )
