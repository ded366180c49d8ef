"""An audit's trainer: the transformers model, which shares no kernel with the engine."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowroll.engine.loading import is_quantized
from lowroll.errors import LowrollError
from lowroll.planning import Plan, expert_stacks, read_config
from lowroll.policy import trainer_model
from lowroll.policy.scoring import full_logprobs, rollout_batches
from lowroll.rollout import Rollout

Evaluation = tuple[Tensor, Tensor | None]
"""A rollout's logprobs [sampled tokens, V] and its experts, as `Engine.evaluate` gives them."""


def check_unquantized(model: str) -> None:
    """Refuse a quantized checkpoint, which no trainer would hold."""
    if is_quantized(model, read_config(model)):
        raise LowrollError(
            f"{model} is already quantized. An audit needs the model that is trained."
        )


def trainer_dtype(device: torch.device) -> torch.dtype:
    """Choose BF16, as in training, if the device is fast at it, and otherwise fp32."""
    return torch.bfloat16 if trainer_model.has_bf16_matmul(device) else torch.float32


def trainer_bytes(plan: Plan, device: torch.device) -> int:
    """Estimate the trainer's memory: its weights, and 1 GiB to work in."""
    parameters = sum(math.prod(entry.shape) for entry in plan.entries)
    return parameters * trainer_dtype(device).itemsize + 2**30


class ReferenceTrainer:
    """The unmodified transformers model, with hooks that record the experts it chooses."""

    def __init__(self, model: str, plan: Plan, device: torch.device) -> None:
        self._hf_model = trainer_model.load(model, trainer_dtype(device)).to(device)
        self._topk_ids: list[Tensor] = []
        for stacks in expert_stacks(plan).values():
            experts = self._hf_model.get_submodule(stacks[0].name.rpartition(".")[0])
            experts.register_forward_pre_hook(self._record_topk_ids)

    def _record_topk_ids(self, experts: Any, arguments: tuple[Any, ...]) -> None:
        # Routers change the order of their results between releases; the experts' input does not.
        if len(arguments) > 1:
            self._topk_ids.append(arguments[1])
            return
        # Llama 4 hands every expert every token, times a weight that is zero if it was not chosen.
        sizes = arguments[0].abs().amax(-1).view(experts.num_experts, -1)
        top_k = self._hf_model.config.get_text_config().num_experts_per_tok
        self._topk_ids.append(sizes.T.topk(top_k).indices)

    @torch.no_grad()
    def evaluate(self, rollouts: list[Rollout]) -> Iterator[Evaluation]:
        """Run rollouts through the model, and yield an evaluation for each, on the host."""
        for batch in rollout_batches(self._hf_model, rollouts):
            self._topk_ids.clear()
            for row, logprobs in enumerate(full_logprobs(self._hf_model, batch)):
                padded = [ids.view(len(batch), -1, ids.shape[-1]) for ids in self._topk_ids]
                layers = [ids[row, : len(batch[row].fed_ids)] for ids in padded]
                yield logprobs.cpu(), torch.stack(layers, dim=1).cpu() if layers else None
