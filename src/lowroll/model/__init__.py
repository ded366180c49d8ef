"""A transformers model that runs on lowroll's kernels."""

from lowroll.model.building import build_model, empty_weights
from lowroll.model.inference import InferenceModel
from lowroll.model.layer_check import check_layers
from lowroll.model.layers import ForwardBatch
from lowroll.model.source import WeightSource
from lowroll.model.weights import ModelWeights
