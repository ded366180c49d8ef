"""Building a model: room for its weights, and its layers on top of a source of them."""

import torch
from transformers import PreTrainedModel

from lowroll.kernels import choose_kernels
from lowroll.model.inference import InferenceModel
from lowroll.model.source import WeightSource
from lowroll.model.weights import ModelWeights
from lowroll.planning import Plan, family_of, moe_blocks, requirements_of
from lowroll.utils.devices import device_type


def empty_weights(
    hf_model: PreTrainedModel, plan: Plan, backend: str, device: str | torch.device, kv_format: str
) -> ModelWeights:
    """Choose the kernels for a planned model, and return their weights, yet to be loaded."""
    requirements = requirements_of(plan, moe_blocks(hf_model, plan), device_type(device))
    return ModelWeights(plan, choose_kernels(backend, requirements, device), kv_format)


def build_model(hf_model: PreTrainedModel, weights: WeightSource) -> InferenceModel:
    """Turn a transformers model on the meta device into one that runs on these weights.

    Build it before loading them, as some layers ask for theirs to be rearranged.
    """
    return InferenceModel(
        hf_model, family_of(hf_model.config), moe_blocks(hf_model, weights.plan), weights
    )
