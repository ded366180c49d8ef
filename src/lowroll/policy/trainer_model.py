"""Preparing a transformers model for training: fp32 compute, and activation checkpointing."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from lowroll.checkpoint.pretrained import load as load


def has_bf16_matmul(device: torch.device) -> bool:
    """Say whether a device has BF16 matmuls. Without them, backward in BF16 is 100× slower."""
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type != "cpu" or bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def decoder_layers(model: nn.Module) -> list[Any]:
    """List a model's decoder layers, which are what activation checkpointing runs again."""
    return [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]


def is_checkpointed(model: nn.Module) -> bool:
    """Say whether activation checkpointing is on: transformers' own, or torch's wrapper."""
    layers = decoder_layers(model)
    return any(layer.gradient_checkpointing and layer.training for layer in layers) or any(
        "_checkpoint_wrapped_module" in module._modules for module in model.modules()
    )


class _Upcast:
    """Hooks that give a module fp32 copies of its parameters while it runs. Gradients flow back."""

    def __init__(self) -> None:
        self._stored: list[tuple[nn.Module, str, Tensor]] = []

    def enter(self, unit: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        for module in unit.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                self._stored.append((module, name, parameter))
                module._parameters[name] = parameter.float()  # type: ignore[assignment]
        # Some models round an input to the type that they saw a weight in.
        return tuple(x.float() if getattr(x, "dtype", None) is torch.bfloat16 else x for x in args)

    def leave(self, *call: object) -> None:
        while self._stored:
            module, name, parameter = self._stored.pop()
            # PEFT's adapters on experts put the copy back as a plain attribute, or as a buffer.
            vars(module).pop(name, None)
            module._buffers.pop(name, None)
            module._parameters[name] = parameter  # type: ignore[assignment]


def compute_in_fp32(module: nn.Module, is_unit: bool = False) -> None:
    """Let a model that is stored in BF16 compute in fp32, upcasting half a layer at a time.

    A whole layer's hooks would not run again under activation checkpointing. Its children's do,
    so each of them is a unit that is upcast whole.
    """
    if is_unit or list(module.parameters(recurse=False)):
        upcast = _Upcast()
        module.register_forward_pre_hook(upcast.enter)
        module.register_forward_hook(upcast.leave, always_call=True)
        return
    for child in module.children():
        compute_in_fp32(child, isinstance(module, GradientCheckpointingLayer))


def checkpoint_activations(model: PreTrainedModel) -> None:
    """Turn activation checkpointing on.

    Only the layers themselves are put in training mode, so dropout and jitter stay off.
    """
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    for layer in decoder_layers(model):
        layer.training = True
