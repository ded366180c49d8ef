"""The gap between the rollout model and the trainer: measured, and corrected."""

from lowroll.offpolicy.correction import correct
from lowroll.offpolicy.metrics import mismatch
