"""A `LoraPolicy` with as much of a transformers model's surface as its `Trainer` and TRL use."""

from typing import Any

from torch import nn
from transformers import GenerationConfig

from lowroll.policy.lora import LoraPolicy


class TrainerPolicy(nn.Module):
    """The model that a trainer is given in a `LoraPolicy`'s place. Its parameters are the policy's.

    As with transformers' models, activation checkpointing is off until the trainer turns it on.
    """

    input_modalities = ("text",)

    def __init__(self, policy: LoraPolicy) -> None:
        super().__init__()
        self.policy = policy
        self.config = policy.config
        self.generation_config = GenerationConfig.from_model_config(policy.config)
        policy.gradient_checkpointing_disable()

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.policy(*arguments, **options)

    def add_model_tags(self, tags: list[str]) -> None:
        """Ignore the tags for the Hub, which an adapter's files have no place for."""

    @property
    def is_gradient_checkpointing(self) -> bool:
        return self.policy.is_gradient_checkpointing

    def gradient_checkpointing_enable(self, *_: object, **__: object) -> None:
        self.policy.gradient_checkpointing_enable()

    def gradient_checkpointing_disable(self) -> None:
        self.policy.gradient_checkpointing_disable()

    # transformers has these names since 5.23.
    is_activation_checkpointing = is_gradient_checkpointing
    activation_checkpointing_enable = gradient_checkpointing_enable
    activation_checkpointing_disable = gradient_checkpointing_disable


class ReferencePolicy(nn.Module):
    """A policy with its adapters switched off, which is the reference model of a KL penalty."""

    def __init__(self, policy: LoraPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *arguments: Any, **options: Any) -> Any:
        with self.policy.disable_adapter():
            return self.policy(*arguments, **options)
