"""Exact mode's entry point, `lowroll.make_exact`, and the forward pass that it installs."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from lowroll import planning
from lowroll.engine import Engine, core_of
from lowroll.errors import LowrollError, NotCopyable, check_choice, short_list
from lowroll.kernels import KV_FORMATS
from lowroll.model import InferenceModel, ModelWeights, build_model, check_layers, empty_weights
from lowroll.planning import Format, Precision, meta_model, read_config
from lowroll.policy.exact.attention import tree_batch
from lowroll.policy.exact.indexing import gather_rows
from lowroll.policy.exact.tree import build_prefix_tree
from lowroll.policy.exact.weights import TrainedWeights
from lowroll.policy.trainer_model import decoder_layers
from lowroll.utils.isolation import isolated

Module = TypeVar("Module", bound=nn.Module)

# Trainers pass these keywords, which change no logit.
_IGNORED = ("use_cache", "return_dict", "num_items_in_batch", "cache_position", "shift_labels")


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

    `score` then equals the logprobs of an engine with these settings, bit for bit. The weights are
    quantized whenever they have changed, and gradients pass straight through each quantizer to the
    parameters, whose names and types stay as they are.

    Args:
        policy: a transformers model, which PEFT or DDP may wrap before or after.
        format: a format or a plan, with the other settings as for `Engine`. Or an engine, which
            gives all of them, and its calibrated scales too.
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
    forward = ExactForward(model, weights.empty_like(hf_model.state_dict().keys()))
    forward.refresh()
    model.forward = forward
    return policy


class ExactForward:
    """The replacement for a policy's `forward`: the engine's model, run on the policy's weights.

    It quantizes them into `quantized`, which also gives the plan, kernels and static scales.
    """

    def __init__(self, policy: PreTrainedModel, quantized: ModelWeights) -> None:
        self.backend = quantized.kernels.base
        self._policy = policy
        self._quantized = quantized
        self._weights = TrainedWeights(quantized)
        # `refresh` sets these two for each forward pass.
        self._restore_weights: Callable[[], None] = lambda: None
        self._checkpointing = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExactForward":
        names = {entry.name for entry in self._quantized.plan.entries}
        return ExactForward(copy.deepcopy(self._policy, memo), self._quantized.empty_like(names))

    def __getstate__(self) -> NoReturn:
        raise NotCopyable(
            "An exact policy cannot be pickled, as it holds compiled kernels. Save its "
            "state_dict() or call save_pretrained, and call make_exact again on the model that you "
            "load. copy.deepcopy works."
        )

    @cached_property
    def _model(self) -> InferenceModel:
        """The engine's model. It is built late, as a policy that is being copied is not whole."""
        hf_model = meta_model(read_config(self._policy))
        if {entry.name for entry in self._quantized.plan.entries} - hf_model.state_dict().keys():
            raise LowrollError("The engine holds another model than the policy.")
        for layer in decoder_layers(hf_model):
            layer.forward = partial(self._run_layer, layer.forward)
        return build_model(hf_model, self._weights)

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a decoder layer, under activation checkpointing if the policy asks for that."""
        if not self._checkpointing:
            return forward(*args, **kwargs)
        restore = self._restore_weights

        @isolated()
        def run(*args: Any) -> Any:
            restore()  # the backward pass runs this again, perhaps after a pass on other weights
            return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    def refresh(self) -> InferenceModel:
        """Return the engine's model, on the policy's present weights."""
        if self._policy.device != (device := self._quantized.device):
            raise LowrollError(
                f"The policy is on {self._policy.device}, and its kernels on {device}. "
                "Move it to the engine's device before calling make_exact."
            )
        model = self._model  # first, as its layers say how some weights are to be held
        self._restore_weights = self._weights.refresh(self._policy)
        layers = decoder_layers(self._policy) if torch.is_grad_enabled() else []
        self._checkpointing = any(m.gradient_checkpointing and m.training for m in layers)
        return model

    @isolated()
    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        logits_at: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Run a causal LM's forward pass. The logits are fp32, and zero at padding.

        Given a mask `logits_at` [B, T], the logits are only those that it selects: [count, V].
        """
        given = (key for key, value in kwargs.items() if value is not None and value is not False)
        if unknown := [key for key in given if key not in _IGNORED]:
            raise LowrollError(
                f"An exact policy takes no {short_list(unknown)}: it reads token ids, keeps no "
                "cache and returns only logits. To sample, use the engine."
            )
        mask = self._token_mask(input_ids, attention_mask)
        assert input_ids is not None
        columns = torch.arange(mask.shape[1], device=mask.device)
        columns = columns[-logits_to_keep:] if isinstance(logits_to_keep, int) else logits_to_keep
        in_columns = torch.zeros_like(mask).index_fill_(1, columns, True)
        logits_mask = mask & (in_columns if logits_at is None else logits_at)

        model = self.refresh()
        sequences = _unpack(input_ids, mask, position_ids)
        tree = build_prefix_tree(sequences, share=not model.state_shapes, device=input_ids.device)
        batch = tree_batch(model, tree, self.backend, KV_FORMATS[self._quantized.kv_format])
        logits_indices, inverse = tree.indices[logits_mask[mask]].unique(return_inverse=True)
        logits, _ = model(tree.ids, batch, logits_indices)
        logits = gather_rows(logits, inverse)
        if logits_at is not None:
            return CausalLMOutputWithPast(logits=logits)
        padded = logits.new_zeros(*mask.shape, logits.shape[1]).index_put_((logits_mask,), logits)
        logits = padded if len(columns) == mask.shape[1] else padded[:, columns]
        if labels is None:
            return CausalLMOutputWithPast(logits=logits)
        loss = self._policy.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def _token_mask(self, ids: Tensor | None, mask: Tensor | None) -> Tensor:
        """Check the input, and return a boolean mask of what is not padding."""
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise LowrollError("An exact policy needs input_ids, as integers [batch, tokens].")
        if mask is not None and getattr(mask, "shape", None) != ids.shape:
            raise LowrollError("An exact policy's attention_mask must have the shape of input_ids.")
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        vocab_size = self._policy.config.get_text_config().vocab_size
        if not mask.any() or not 0 <= ids[mask].min() <= ids[mask].max() < vocab_size:
            raise LowrollError(f"input_ids must hold tokens, each from 0 to {vocab_size - 1}.")
        return mask


def _unpack(ids: Tensor, mask: Tensor, position_ids: Tensor | None) -> list[list[int]]:
    """List a batch's sequences without padding. Within a row, one begins at each position 0."""
    counted = mask.cumsum(1) - 1
    positions = (counted if position_ids is None else position_ids.expand_as(ids))[mask]
    starts = (positions == 0) | (counted[mask] == 0)
    if (positions != (positions.roll(1) + 1).masked_fill(starts, 0)).any():
        raise LowrollError("An exact policy's position_ids must count up from 0 in each sequence.")
    return [run.tolist() for run in ids[mask].tensor_split(starts.nonzero()[1:, 0].tolist())]
