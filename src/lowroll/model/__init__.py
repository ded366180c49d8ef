"""A transformers model that runs on lowroll's kernels, and scoring with a stock one."""

from lowroll.model.layers import Step
from lowroll.model.scoring import score
from lowroll.model.swap import SwappedModel
from lowroll.model.weights import Weights

__all__ = ["Step", "SwappedModel", "Weights", "score"]
