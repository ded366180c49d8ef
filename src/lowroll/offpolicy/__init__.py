"""Measuring and correcting the mismatch between the rollout model and the trainer's policy."""

from lowroll.offpolicy.correction import correct
from lowroll.offpolicy.metrics import mismatch
