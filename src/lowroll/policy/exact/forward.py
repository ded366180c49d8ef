"""`lowroll.make_exact`, and the forward pass that it gives a model."""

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

from lowroll.engine import Engine, core_of
from lowroll.errors import LowrollError, NotCopyable, check_choice, short_list
from lowroll.kernels import KV_FORMATS
from lowroll.model import InferenceModel, ModelWeights, build_model, empty_weights
from lowroll.planning import (
    Format,
    Precision,
    family_of,
    make_plan,
    meta_model,
    read_config,
    unwrap_model,
)
from lowroll.policy.exact.attention import tree_batch
from lowroll.policy.exact.tree import build_prefix_tree
from lowroll.policy.exact.weights import TrainedWeights
from lowroll.policy.trainer_model import layers_of
from lowroll.utils.isolation import isolated

Module = TypeVar("Module", bound=nn.Module)

_IGNORED = ("use_cache", "return_dict", "num_items_in_batch", "cache_position", "shift_labels")


@isolated()
def make_exact(
    policy: Module,
    format: Format | Engine = "fp8_block",
    *,
    activations: str | None = None,
    keep: Iterable[str] | None = None,
    quantize_router: bool = False,
    kv_format: str = "bf16",
    backend: str = "auto",
) -> Module:
    """Make the policy's forward pass the engine's, in place, and return the policy.

    `score` then equals the logprobs of an engine with these settings, bit for bit. The weights are
    quantized whenever they have changed, and gradients pass straight through every rounding to the
    parameters, whose names and types stay as they are.

    Args:
        policy: a transformers model, which PEFT or DDP may wrap before or after.
        format: a format or a plan, with the other settings as for `Engine`. Or an engine, which
            gives all of them, and its calibrated scales too.
    """
    model = unwrap_model(policy)
    config = read_config(model)
    family_of(config)  # refuses a model that the engine does not run
    precision = Precision(
        activations=activations, keep=keep, quantize_router=quantize_router, kv_format=kv_format
    )
    if isinstance(format, Engine):
        if activations or precision.selects_tensors or (kv_format, backend) != ("bf16", "auto"):
            raise LowrollError("The engine settles every setting, so give make_exact no other.")
        weights = core_of(format).weights
    else:
        check_choice("kv_format", kv_format, KV_FORMATS)
        hf_model = meta_model(config)
        plan = make_plan(hf_model, replace(precision, format=format))
        weights = empty_weights(hf_model, plan, backend, model.device, kv_format)
        if weights.input_scales:
            raise LowrollError(
                "Static activations need calibrated scales. Pass the engine that has them, as in "
                "make_exact(policy, engine)."
            )
    forward = ExactForward(model, weights.blank(model))
    forward.follow()
    model.forward = forward
    return policy


class ExactForward:
    """Takes the place of a model's `forward`. `like` gives the plan, kernels and static scales."""

    def __init__(self, model: PreTrainedModel, like: ModelWeights) -> None:
        self._model, self._held, self.backend = model, like.blank(), like.backend
        self._weights = TrainedWeights(self._held)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExactForward":
        return ExactForward(copy.deepcopy(self._model, memo), self._held)

    def __getstate__(self) -> NoReturn:
        raise NotCopyable(
            "An exact policy cannot be pickled, as it holds compiled kernels. Save its "
            "state_dict() or call save_pretrained, and call make_exact again on the model that you "
            "load. copy.deepcopy works."
        )

    @cached_property
    def _swapped(self) -> InferenceModel:
        hf_model = meta_model(read_config(self._model))
        if {e.name for e in self._held.plan.entries} - hf_model.state_dict().keys():
            raise LowrollError("The engine holds another model than the policy.")
        for layer in layers_of(hf_model):
            layer.forward = partial(self._run_layer, layer.forward)
        return build_model(hf_model, self._weights)

    def _run_layer(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self._checkpoints:
            return forward(*arguments, **options)
        restore = self._restore

        @isolated()
        def run(*arguments: Any) -> Any:
            restore()  # the backward pass runs this again, perhaps after a pass on other weights
            return forward(*arguments, **options)

        return checkpoint(run, *arguments, use_reentrant=False)

    def follow(self) -> InferenceModel:
        """The engine's model, on the policy's present weights."""
        if self._model.device != self._held.device:
            raise LowrollError(
                f"The policy is on {self._model.device}, and its kernels on {self._held.device}. "
                "Move it to the engine's device before calling make_exact."
            )
        swapped = self._swapped  # its layers say how some weights are to be held
        self._restore = self._weights.follow(self._model)
        self._checkpoints = torch.is_grad_enabled() and any(
            layer.gradient_checkpointing and layer.training for layer in layers_of(self._model)
        )
        return swapped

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
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """As a causal LM's, with fp32 logits that are zero at padding.

        Given a mask `logits_at` [B, T], the logits are only those at its places: [count, V].
        """
        given = (
            name for name, value in options.items() if value is not None and value is not False
        )
        if unknown := [name for name in given if name not in _IGNORED]:
            raise LowrollError(
                f"An exact policy takes no {short_list(unknown)}: it reads token ids, keeps no "
                "cache "
                "and returns only logits. To sample, use the engine."
            )
        valid = self._valid(input_ids, attention_mask)
        assert input_ids is not None
        columns = torch.arange(valid.shape[1], device=valid.device)
        columns = columns[-logits_to_keep:] if isinstance(logits_to_keep, int) else logits_to_keep
        wanted = valid & (
            torch.zeros_like(valid).index_fill_(1, columns, True)
            if logits_at is None
            else logits_at
        )

        swapped = self.follow()
        sequences = _sequences(input_ids, valid, position_ids)
        tree = build_prefix_tree(sequences, share=not swapped.state_shapes, device=input_ids.device)
        step = tree_batch(swapped, tree, self.backend, KV_FORMATS[self._held.kv_format])
        distinct, copies = tree.places[wanted[valid]].unique(return_inverse=True)
        logits, _ = swapped(tree.ids, step, distinct)
        logits = logits.index_select(0, copies)
        if logits_at is not None:
            return CausalLMOutputWithPast(logits=logits)
        padded = logits.new_zeros(*valid.shape, logits.shape[1]).index_put_((wanted,), logits)
        logits = padded if len(columns) == valid.shape[1] else padded[:, columns]
        if labels is None:
            return CausalLMOutputWithPast(logits=logits)
        loss = self._model.loss_function(logits, labels, logits.shape[-1], **options)
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def _valid(self, ids: Tensor | None, mask: Tensor | None) -> Tensor:
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise LowrollError("An exact policy needs input_ids, as integers [batch, tokens].")
        if mask is not None and getattr(mask, "shape", None) != ids.shape:
            raise LowrollError("An exact policy's attention_mask must have the shape of input_ids.")
        valid = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        vocabulary = self._model.config.get_text_config().vocab_size
        if not valid.any() or not 0 <= ids[valid].min() <= ids[valid].max() < vocabulary:
            raise LowrollError(f"input_ids must hold tokens, each from 0 to {vocabulary - 1}.")
        return valid


def _sequences(ids: Tensor, valid: Tensor, positions: Tensor | None) -> list[list[int]]:
    """Each row without its padding. Rows are packed where `positions` start again at 0."""
    counted = valid.cumsum(1) - 1
    positions = (counted if positions is None else positions.expand_as(ids))[valid]
    starts = (positions == 0) | (counted[valid] == 0)
    if (positions != (positions.roll(1) + 1).masked_fill(starts, 0)).any():
        raise LowrollError("An exact policy's position_ids must count up from 0 in each sequence.")
    return [run.tolist() for run in ids[valid].tensor_split(starts.nonzero()[1:, 0].tolist())]
