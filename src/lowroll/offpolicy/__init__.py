"""The gap between the rollout model and the trainer."""

from lowroll.offpolicy.metrics import mismatch

__all__ = ["mismatch"]
