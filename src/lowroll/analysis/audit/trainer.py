"""An audit's trainer: the transformers model, which shares no kernel with the engine."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from lowroll.checkpoint import Checkpoint
from lowroll.engine.loading import is_quantized
from lowroll.formats import QuantizedTensor
from lowroll.planning import Plan, expert_stacks, make_plan, meta_model, read_config
from lowroll.policy import trainer_model
from lowroll.policy.scoring import full_logprobs, rollout_batches
from lowroll.rollout import Rollout
from lowroll.weights.shards import split_parts

Evaluation = tuple[Tensor, Tensor | None]
"""A rollout's logprobs [sampled tokens, V] and its experts, as `Engine.evaluate` gives them."""


def trainer_dtype(device: torch.device) -> torch.dtype:
    """Choose BF16, as in training, if the device is fast at it, and otherwise fp32."""
    return torch.bfloat16 if trainer_model.has_bf16_matmul(device) else torch.float32


def trainer_bytes(plan: Plan, device: torch.device) -> int:
    """Estimate the trainer's memory: its weights, and 1 GiB to work in."""
    parameters = sum(math.prod(entry.shape) for entry in plan.entries)
    return parameters * trainer_dtype(device).itemsize + 2**30


def _load_decoded(model: str, dtype: torch.dtype) -> PreTrainedModel:
    """Load a quantized checkpoint with the weights that converting it to BF16 would give.

    Those of a tower that transformers rearranges stay zero, as no text reaches them.
    """
    config = read_config(model, download=True)
    on_meta = meta_model(config)
    plan = make_plan(on_meta)
    with no_init_weights():
        hf_model = type(on_meta)._from_config(config, dtype=dtype)
    built, in_fp32 = hf_model.state_dict(), hf_model._keep_in_fp32_modules_strict or ()
    weights: dict[str, Tensor] = {}
    for entry in plan.entries:
        is_wide = any(re.search(pattern, entry.name) for pattern in in_fp32)
        own_dtype = torch.float32 if is_wide else built[entry.name].dtype
        tensor = torch.zeros(entry.shape, dtype=own_dtype)
        weights |= dict.fromkeys((entry.name, *entry.tied), tensor)
    for shard in Checkpoint(model).shards(plan):
        entry, values = shard.entry, shard.values
        target = weights[entry.name]
        if isinstance(values, QuantizedTensor):
            values = values.dequantize().to(entry.kept_as)
        if entry.is_matrix:
            stack = target.view(-1, *entry.shape[-2:])
            part = split_parts(entry, stack.mT if entry.transposed else stack)[shard.part]
            target = part[shard.first_expert : shard.first_expert + len(values)]
        target.copy_(values)
    hf_model.load_state_dict(weights, assign=True)
    return hf_model.eval()


class ReferenceTrainer:
    """The unmodified transformers model, with hooks that record the experts it chooses.

    A quantized model is decoded.
    """

    def __init__(self, model: str, plan: Plan, device: torch.device) -> None:
        load = _load_decoded if is_quantized(model, read_config(model)) else trainer_model.load
        self._hf_model = load(model, trainer_dtype(device)).to(device)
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
