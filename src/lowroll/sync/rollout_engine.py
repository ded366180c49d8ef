"""The interface through which a trainer samples and syncs, wherever its engine runs."""

from typing import Any, Protocol

from lowroll.rollout import Rollout
from lowroll.weights import Policy


class RolloutEngine(Protocol):
    """An `Engine`, a server that `lowroll.connect` reached, or a set of Ray replicas."""

    @property
    def version(self) -> int:
        """The version of the weights that new rollouts are sampled from."""

    def generate(self, *arguments: Any, **options: Any) -> list[Rollout]:
        """Sample from the model. `Engine.generate` describes the arguments."""

    def sync(self, policy: Policy, *, running: str = "wait") -> int:
        """Replace the weights with the policy's, and return their version."""
