"""A model's twin: one decoder layer of each kind, on random weights that take next to no memory.

It keeps the model's hidden size, heads and experts, so it runs the same code as the model does.
"""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from lowroll.kernels import Kernels, StaticScale, reference
from lowroll.kernels.reference.linear import PlainWeight
from lowroll.model.adapters import Rearrangement
from lowroll.planning import Plan, Role, meta_model
from lowroll.weights.shards import split_parts

VOCABULARY = 64
_INNER_WIDTH = 16
# These lengths are cut down, so that a few tokens go beyond them.
_LENGTHS = (
    "sliding_window",
    "attention_chunk_size",
    "floor_scale",
    "chunk_size",
    "mamba_chunk_size",
)
_LENGTH = 3
_GAIN = 3  # A matrix's outputs are large enough to reach the clamps and soft caps in use.


def build_twin(config: PreTrainedConfig, seed: int) -> PreTrainedModel:
    """Build transformers' own model for the twin, on the CPU and in fp32."""
    twin = meta_model(_shrink(config))
    twin.set_attn_implementation("eager")
    twin.set_experts_implementation("eager")
    decoder = twin.get_decoder()
    _bypass_repeated_layers(decoder)

    for module in decoder.modules():
        if computed := module._non_persistent_buffers_set:  # such as rotary frequencies
            for key in computed:
                setattr(module, key, torch.empty_like(getattr(module, key), device="cpu"))
            decoder._init_weights(module)
    generator = torch.Generator().manual_seed(seed)
    state = twin.state_dict(keep_vars=True)
    values = {tensor: _random(tensor.shape, generator) for tensor in dict.fromkeys(state.values())}
    for name, tensor in state.items():
        module, _, key = name.rpartition(".")
        value = values[tensor]
        is_parameter = isinstance(tensor, nn.Parameter)
        setattr(
            twin.get_submodule(module), key, nn.Parameter(value, False) if is_parameter else value
        )
    return twin


def _shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """Copy a configuration, with a small vocabulary, narrow MLPs and short windows."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if isinstance(value, int) and value > 0:
            if "intermediate_size" in key:
                setattr(text, key, _INNER_WIDTH)
            elif key in _LENGTHS:
                setattr(text, key, _LENGTH)
    text.vocab_size, text.pad_token_id = VOCABULARY, 0
    config.dtype = text.dtype = torch.float32
    return config


def _bypass_repeated_layers(decoder: Any) -> None:
    """Empty each decoder layer that is of the same kind as an earlier one."""
    layer_types = getattr(decoder.config, "layer_types", None)
    layers = [m for m in decoder.modules() if isinstance(m, GradientCheckpointingLayer)]
    seen = set()
    for index, layer in enumerate(layers):
        kind = layer_types and layer_types[index], *map(_kind, layer.modules())
        if kind in seen:
            for members in (layer._modules, layer._parameters, layer._buffers):
                members.clear()
            layer.forward = lambda hidden_states, *args, **kwargs: hidden_states
        seen.add(kind)


def _kind(module: nn.Module) -> Hashable:
    """Return a module's class and its plain settings, apart from its place in the model."""
    settings = vars(module).items()
    plain = (item for item in settings if isinstance(item[1], int | float | str | None))
    return type(module), *(item for item in plain if item[0] != "layer_idx")


def _random(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Draw a tensor. Each row of a matrix is the one before, shifted, so they share memory."""
    noise = torch.randn(sum(shape) + 1, generator=generator, dtype=torch.float32)
    is_matrix = sum(size > 1 for size in shape) > 1
    noise = noise * _GAIN * shape[-1] ** -0.5 if is_matrix else 0.7 + 0.3 * noise
    return noise.as_strided(shape, (1,) * len(shape))


class _ViewedWeight(PlainWeight):
    """A stack for the reference kernels that stays a view, and is multiplied in fp32."""

    def __init__(self, stack: Tensor) -> None:
        self.matrices = list(stack)

    def multiply(self, x: Tensor, index: int) -> Tensor:
        return nn.functional.linear(x, self.decoded(index))


class TwinWeights:
    """A `WeightSource` that gives the reference kernels a twin's tensors, unquantized."""

    def __init__(self, twin: PreTrainedModel, plan: Plan) -> None:
        base: Any = reference
        self.plan = plan
        self.kernels = Kernels("reference", base, base, base, torch.device("cpu"))
        self.vectors: dict[str, Tensor] = twin.state_dict()
        self.matrices: dict[str, list[_ViewedWeight]] = {}
        for entry in plan.entries:
            if entry.name in self.vectors and (entry.is_matrix or entry.role is Role.SHARED_GATE):
                tensor = self.vectors[entry.name]
                stack = tensor if tensor.ndim == 3 else tensor[None]
                parts = split_parts(entry, stack.mT if entry.transposed else stack)
                weights = list(map(_ViewedWeight, parts))
                self.matrices |= dict.fromkeys((entry.name, *entry.tied), weights)

    def round_input(self, name: str, x: Tensor) -> Tensor:
        return x

    def cache_scales(self, attention: str, owner: str) -> tuple[StaticScale, ...]:
        return ()

    def rearrange(self, name: str, into_stacks: Rearrangement) -> None:
        self.matrices[name] = list(map(_ViewedWeight, into_stacks(self.vectors[name])))
