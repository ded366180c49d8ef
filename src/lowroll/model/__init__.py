"""A transformers model that runs on lowroll's kernels."""

from lowroll.model.layers import Step
from lowroll.model.swap import SwappedModel
from lowroll.model.weights import Weights

__all__ = ["Step", "SwappedModel", "Weights"]
