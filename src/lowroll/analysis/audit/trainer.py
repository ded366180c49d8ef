"""The trainer's side: the stock transformers model, which shares no kernel with the engine."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowroll.planning import Plan, Role
from lowroll.policy import trainer_model
from lowroll.policy.scoring import batches, distributions
from lowroll.rollout import Rollout


def trainer_dtype() -> torch.dtype:
    """BF16, as in training, where that is fast."""
    return torch.bfloat16 if trainer_model.multiplies_bf16(torch.device("cpu")) else torch.float32


def trainer_bytes(plan: Plan) -> int:
    """Its weights, and room to work in."""
    return sum(math.prod(entry.shape) for entry in plan.entries) * trainer_dtype().itemsize + 2**30


class Trainer:
    def __init__(self, model: str, plan: Plan) -> None:
        self._model = trainer_model.load(model, trainer_dtype())
        self._chosen: list[Tensor] = []
        stacks = (entry.name for entry in plan.entries if entry.role is Role.EXPERTS)
        for name in dict.fromkeys(stack.rpartition(".")[0] for stack in stacks):
            self._model.get_submodule(name).register_forward_pre_hook(self._record)

    def _record(self, experts: Any, arguments: tuple[Any, ...]) -> None:
        # Routers change the order of their results between releases; the experts' input does not.
        if len(arguments) > 1:
            self._chosen.append(arguments[1])
            return
        # Llama 4 hands every expert every token, times a weight that is zero if it was not chosen.
        sizes = arguments[0].abs().amax(-1).view(experts.num_experts, -1)
        top_k = self._model.config.get_text_config().num_experts_per_tok
        self._chosen.append(sizes.T.topk(top_k).indices)

    @torch.no_grad()
    def evaluate(self, rollouts: list[Rollout]) -> Iterator[tuple[Tensor, Tensor | None]]:
        """For each rollout, what `Engine.evaluate` gives: full logprobs, and experts."""
        for batch in batches(self._model, rollouts):
            self._chosen.clear()
            for row, logprobs in enumerate(distributions(self._model, batch)):
                fed = len(batch[row].fed_ids)
                layers = [
                    ids.view(len(batch), -1, ids.shape[-1])[row, :fed] for ids in self._chosen
                ]
                yield logprobs, torch.stack(layers, dim=1) if layers else None
