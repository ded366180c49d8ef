"""Building a model: choosing its kernels, and replacing its transformers modules by our layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from lowroll.errors import LowrollError, short_list
from lowroll.kernels import choose_kernels
from lowroll.model.attention import GroupedAttention, LatentAttention
from lowroll.model.inference import InferenceModel
from lowroll.model.layers import (
    Activation,
    Embedding,
    Layer,
    LayerContext,
    LayerNorm,
    Linear,
    RMSNorm,
)
from lowroll.model.moe import Experts, MergedMlp, Mlp, Moe, Router, mlp_projections
from lowroll.model.positions import RotaryEmbedding
from lowroll.model.recurrent import GatedDeltaNet, Mamba2, ShortConvolution
from lowroll.model.source import WeightSource
from lowroll.model.weights import ModelWeights
from lowroll.planning import MoeBlock, Plan, family_of, moe_blocks, requirements_of
from lowroll.utils.devices import device_type

LAYER_TYPES: dict[type[Layer], Callable[[Any], bool]] = {
    LatentAttention: lambda module: hasattr(module, "kv_b_proj"),
    GroupedAttention: lambda module: hasattr(module, "q_proj"),
    Mamba2: lambda module: hasattr(module, "conv1d") and hasattr(module, "D"),
    GatedDeltaNet: lambda module: hasattr(module, "conv1d"),
    ShortConvolution: lambda module: isinstance(getattr(module, "conv", None), nn.Conv1d),
    Mlp: lambda module: bool(mlp_projections(module)),
    MergedMlp: lambda module: hasattr(module, "input_linear"),
    RMSNorm: lambda module: type(module).__name__.endswith(("RMSNorm", "L2Norm")),
    LayerNorm: lambda module: isinstance(module, nn.LayerNorm),
    RotaryEmbedding: lambda module: hasattr(module, "rope_type"),
    Embedding: lambda module: isinstance(module, nn.Embedding),
    Linear: lambda module: isinstance(module, nn.Linear),
    Activation: lambda module: type(module).__module__ == "transformers.activations",
}
"""Each of our layers, with the test for a module that it replaces. The first match wins.

A new kind of layer needs a row here. MoE blocks have none, as the plan names them.
"""

# The layers that another may hold. It applies its other children itself, by their names.
_INNER_TYPES = (Mlp, RMSNorm)


def empty_weights(
    hf_model: PreTrainedModel,
    plan: Plan,
    backend: str,
    device: str | torch.device,
    kv_format: str,
    blocks: dict[str, MoeBlock] | None = None,
) -> ModelWeights:
    """Choose the kernels for a planned model, and return their weights, yet to be loaded.

    A caller that has the model's `moe_blocks` passes them, which saves tracing them again.
    """
    requirements = requirements_of(plan, blocks or moe_blocks(hf_model, plan), device_type(device))
    return ModelWeights(plan, choose_kernels(backend, requirements, device), kv_format)


def build_model(
    hf_model: PreTrainedModel, weights: WeightSource, blocks: dict[str, MoeBlock] | None = None
) -> InferenceModel:
    """Turn a transformers model on the meta device into one that runs on these weights.

    Build it before loading them, as some layers ask for theirs to be rearranged. `blocks` are as
    for `empty_weights`.
    """
    blocks = blocks or moe_blocks(hf_model, weights.plan)
    context = LayerContext(weights, family_of(hf_model.config), blocks)
    names = {module: name for name, module in hf_model.named_modules()}
    # A multimodal model's text part is the module that holds its embedding.
    decoder_name = names[hf_model.get_input_embeddings()].rpartition(".")[0]
    decoder = hf_model.get_submodule(decoder_name)
    decoder.config.output_router_logits = decoder.config.output_hidden_states = False
    hf_head = hf_model.get_output_embeddings()

    _replace_children(context, decoder_name, decoder)
    if left := [name for name, _ in (*decoder.named_parameters(), *decoder.named_buffers())]:
        raise LowrollError(
            f"Unsupported architecture: the engine has no operation for {short_list(left)}."
        )
    return InferenceModel(
        context, hf_model.config, decoder, Layer(context, names[hf_head], hf_head)
    )


def _replace_children(
    context: LayerContext, parent_name: str, parent: nn.Module, is_replaced: bool = False
) -> None:
    """Replace every module below `parent` for which we have a layer, the innermost first."""
    for key, child in parent.named_children():
        name = f"{parent_name}.{key}"
        layer_type = _layer_type(context, name, child)
        if is_replaced and layer_type not in _INNER_TYPES:
            continue
        _replace_children(context, name, child, layer_type is not None)
        if layer_type:
            setattr(parent, key, layer_type(context, name, child))
        elif isinstance(child, GradientCheckpointingLayer):
            _bind_vectors(context.weights, name, child)


def _layer_type(context: LayerContext, name: str, module: nn.Module) -> type[Layer] | None:
    """Choose the layer that replaces a module, if any does."""
    if block := context.blocks.get(name):
        return None if block.is_layer else Moe
    if (block := context.blocks.get(name.rpartition(".")[0])) and block.is_layer:
        for layer_type, entry in ((Router, block.router), (Experts, block.stacks[0])):
            if entry.name.startswith(f"{name}."):
                return layer_type
    return next((layer_type for layer_type, test in LAYER_TYPES.items() if test(module)), None)


def _bind_vectors(weights: WeightSource, name: str, layer: nn.Module) -> None:
    """Have a decoder layer look up its own tensors at every call, such as its output's factor."""
    keys = [key for key in layer.state_dict() if "." not in key]

    def look_up(layer: nn.Module, args: object) -> None:
        vars(layer).update({key: weights.vectors[f"{name}.{key}"] for key in keys})

    for key in keys:
        delattr(layer, key)
    if keys:
        layer.register_forward_pre_hook(look_up)
