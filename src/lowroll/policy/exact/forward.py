"""A policy's forward pass that is the engine's model, with gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from lowroll.errors import LowrollError, NotCopyable, short_list
from lowroll.kernels import KV_FORMATS
from lowroll.model import InferenceModel, build_model
from lowroll.policy.exact.attention import tree_batch
from lowroll.policy.exact.indexing import gather_rows
from lowroll.policy.exact.source import DifferentiableWeights
from lowroll.policy.exact.tree import build_prefix_tree
from lowroll.policy.trainer_model import decoder_layers
from lowroll.rollout import Rollout
from lowroll.utils.isolation import isolated

PerToken = Callable[[Tensor, slice], Tensor]
"""A function from some selected tokens' logits, and which tokens those are, to values for each."""

# Trainers pass these keywords, which change no logit.
_IGNORED = ("use_cache", "return_dict", "num_items_in_batch", "cache_position", "shift_labels")
_HOST_LOGITS, _DEVICE_LOGITS = 2**24, 2**27


def logits_at_once(device: torch.device) -> int:
    """Count the most logits that exist at a time on a device, given a `PerToken`."""
    return _HOST_LOGITS if device.type == "cpu" else _DEVICE_LOGITS


class EngineForward(ABC):
    """The base of a policy's `forward` that runs the engine's model on differentiable weights.

    Attributes:
        quantized: the packed weights, with their plan, kernels and static scales.
    """

    _not_copyable: ClassVar[str]

    def __init__(self, weights: DifferentiableWeights) -> None:
        self.quantized = weights.quantized
        self.backend = weights.quantized.kernels.base
        self._weights = weights
        # `refresh` sets these two for each forward pass.
        self._restore_weights: Callable[[], None] = lambda: None
        self._checkpointing = False

    def __getstate__(self) -> NoReturn:
        raise NotCopyable(self._not_copyable)

    @abstractmethod
    def _meta_model(self) -> PreTrainedModel:
        """Build the policy's transformers model on the meta device."""

    @abstractmethod
    def refresh(self) -> InferenceModel:
        """Return the engine's model, on the policy's present weights."""

    def in_step(self, batches: list[list[Rollout]]) -> list[list[Rollout]]:
        """Regroup rollouts into the forward passes that this rank is to make."""
        return batches

    @cached_property
    def _hf_model(self) -> PreTrainedModel:
        """What `_model` is made of. It is built late, as a policy being copied is not whole."""
        return self._meta_model()

    @cached_property
    def _model(self) -> InferenceModel:
        """The engine's model."""
        for layer in decoder_layers(self._hf_model):
            layer.forward = partial(self._run_layer, layer.forward)
        return build_model(self._hf_model, self._weights)

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a decoder layer, under activation checkpointing if the policy asks for that."""
        run = partial(forward, **kwargs)
        return self._checkpointed(run, *args) if self._checkpointing else run(*args)

    def _checkpointed(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function, and let the backward pass call it again for what that needs."""
        restore = self._restore_weights

        @isolated()
        def run(*args: Any) -> Any:
            with self._weights.in_use():
                restore()  # there may have been a pass on other weights since
                return function(*args)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    def _per_token(self, function: PerToken, hidden_states: Tensor) -> Tensor:
        """Run the LM head and a function on a few tokens at a time, and keep no logits."""
        step = max(1, logits_at_once(hidden_states.device) // self._vocab_size)

        def run(hidden_states: Tensor, first: int) -> Tensor:
            return function(self._model.logits(hidden_states), slice(first, first + step))

        call = partial(self._checkpointed, run) if torch.is_grad_enabled() else run
        return torch.cat([call(part, i * step) for i, part in enumerate(hidden_states.split(step))])

    @property
    def _vocab_size(self) -> int:
        return self._hf_model.config.get_text_config().vocab_size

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
        per_token: PerToken | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Run a causal LM's forward pass. The logits are fp32, and zero at padding.

        Given a mask `logits_at` [B, T], the logits are only those that it selects: [count, V].
        Given `per_token` too, its results take their place: [count, ...].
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
        batch = tree_batch(model, tree, self.backend, KV_FORMATS[self.quantized.kv_format])
        logits_indices, inverse = tree.indices[logits_mask[mask]].unique(return_inverse=True)
        hidden_states, _ = model.decode(tree.ids, batch, logits_indices)
        if per_token:
            values: Any = self._per_token(per_token, gather_rows(hidden_states, inverse))
            return CausalLMOutputWithPast(logits=values)
        logits: Any = gather_rows(model.logits(hidden_states), inverse)
        if logits_at is not None:
            return CausalLMOutputWithPast(logits=logits)
        padded = logits.new_zeros(*mask.shape, logits.shape[1]).index_put_((logits_mask,), logits)
        logits = padded if len(columns) == mask.shape[1] else padded[:, columns]
        if labels is None:
            return CausalLMOutputWithPast(logits=logits)
        loss = self._hf_model.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def _token_mask(self, ids: Tensor | None, mask: Tensor | None) -> Tensor:
        """Check the input, and return a boolean mask of what is not padding."""
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise LowrollError("An exact policy needs input_ids, as integers [batch, tokens].")
        if mask is not None and getattr(mask, "shape", None) != ids.shape:
            raise LowrollError("An exact policy's attention_mask must have the shape of input_ids.")
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        vocab_size = self._vocab_size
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
