"""Exact mode's entry point, `lowroll.make_exact`, which gives a model the engine's forward pass."""

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from lowroll import planning
from lowroll.engine import Engine, core_of
from lowroll.engine.core import EngineCore
from lowroll.errors import LowrollError, check_choice
from lowroll.kernels import KV_FORMATS
from lowroll.model import InferenceModel, ModelWeights, check_layers, empty_weights
from lowroll.planning import Format, Precision, meta_model, read_config
from lowroll.policy.exact.forward import EngineForward
from lowroll.policy.exact.sharded import Peers
from lowroll.policy.exact.weights import TrainedWeights
from lowroll.policy.trainer_model import is_checkpointed
from lowroll.rollout import Rollout
from lowroll.utils.batching import split_evenly
from lowroll.utils.isolation import isolated

Module = TypeVar("Module", bound=nn.Module)


@isolated()
def make_exact(
    policy: Module,
    format: Format | Engine = "fp8_block",
    *,
    activations: str | None = None,
    keep: Iterable[str] | None = None,
    quantize_router: bool = False,
    quantize_head: bool = False,
    kv_format: str = "bf16",
    backend: str = "auto",
) -> Module:
    """Make the policy's forward pass the engine's, in place, and return the policy.

    `score` then equals the logprobs of an engine with these settings, bit for bit. Gradients pass
    straight through each quantizer to the parameters, whose names and types stay as they are.

    Args:
        policy: a transformers model, which PEFT, DDP or FSDP2 may wrap before or after.
        format: a format or a plan, with the other settings as for `Engine`. Or an engine, which
            gives all of them, and its calibrated scales too. While that engine holds the policy's
            present weights, the policy reads them. Otherwise it quantizes a copy of its own.
    """
    model = planning.unwrap_model(policy)
    config = read_config(model)
    planning.family_of(config)  # refuses a model that the engine does not run
    hf_model = meta_model(config)
    precision = Precision(
        activations=activations,
        keep=keep,
        quantize_router=quantize_router,
        quantize_head=quantize_head,
        kv_format=kv_format,
    )
    engine = core_of(format) if isinstance(format, Engine) else None
    if isinstance(format, Engine):
        is_adjusted = activations or precision.selects_tensors or quantize_head
        if is_adjusted or (kv_format, backend) != ("bf16", "auto"):
            raise LowrollError("The engine settles every setting, so give make_exact no other.")
        weights = core_of(format).weights
    else:
        check_choice("kv_format", kv_format, KV_FORMATS)
        plan = planning.make_plan(hf_model, replace(precision, format=format))
        blocks = planning.moe_blocks(hf_model, plan)
        weights = empty_weights(hf_model, plan, backend, model.device, kv_format, blocks)
        check_layers(config, plan, blocks)
        if weights.input_scales:
            raise LowrollError(
                "Static activations need calibrated scales. Pass the engine that has them, as in "
                "make_exact(policy, engine)."
            )
    forward = ExactForward(model, weights.empty_like(hf_model.state_dict().keys()), engine)
    forward.refresh()
    model.forward = forward
    return policy


class ExactForward(EngineForward):
    """The replacement for a policy's `forward`: the engine's model, run on the policy's weights.

    `quantized` gives the plan, kernels and static scales. It holds the packed weights only while
    the engine, if there is one, does not.
    """

    _not_copyable = (
        "An exact policy cannot be pickled, as it holds compiled kernels. Save its "
        "state_dict() or call save_pretrained, and call make_exact again on the model that you "
        "load. copy.deepcopy works."
    )
    _weights: TrainedWeights

    def __init__(
        self, policy: PreTrainedModel, quantized: ModelWeights, engine: EngineCore | None = None
    ) -> None:
        super().__init__(TrainedWeights(policy, quantized, engine))
        self._policy = policy

    @wraps(EngineForward.__call__)  # trainers read the signature
    def __call__(self, *args: Any, **kwargs: Any) -> CausalLMOutputWithPast:
        with self._weights.in_use():
            return super().__call__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExactForward":
        names = {entry.name for entry in self.quantized.plan.entries}
        policy, engine = copy.deepcopy(self._policy, memo), self._weights.packed.engine
        return ExactForward(policy, self.quantized.empty_like(names), engine)

    def _meta_model(self) -> PreTrainedModel:
        hf_model = meta_model(read_config(self._policy))
        if {entry.name for entry in self.quantized.plan.entries} - hf_model.state_dict().keys():
            raise LowrollError("The engine holds another model than the policy.")
        return hf_model

    def refresh(self) -> InferenceModel:
        """Return the engine's model, on the policy's present weights."""
        if self._policy.device != (device := self.quantized.device):
            raise LowrollError(
                f"The policy is on {self._policy.device}, and its kernels on {device}. "
                "Move it to the engine's device before calling make_exact."
            )
        model = self._model  # first, as its layers say how some weights are to be held
        with self._weights.in_use():
            self._restore_weights = self._weights.refresh()
        self._checkpointing = torch.is_grad_enabled() and is_checkpointed(self._policy)
        return model

    def syncing(self, weights: object) -> AbstractContextManager[None]:
        """Surround a sync of the policy into an engine's weights. The receiver calls this."""
        return self._weights.packed.syncing(self._policy, weights)

    def in_step(self, batches: list[list[Rollout]]) -> list[list[Rollout]]:
        """Join batches, so that every rank of a sharded policy makes as many passes."""
        peers = Peers.of(self._policy.state_dict(keep_vars=True).values())
        counts = peers.gather([len(batches)])
        if not any(counts):
            return batches
        if not all(counts):
            raise LowrollError("Every rank of a sharded policy must score at least one rollout.")
        runs = split_evenly(len(batches), min(counts))
        return [[rollout for index in run for rollout in batches[index]] for run in runs]
