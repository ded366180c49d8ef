"""The model that the engine runs: a forward pass over a packed batch."""

from typing import Any

import torch
from torch import Tensor

from lowroll.model.attention import Attention
from lowroll.model.fused import fuse_layers
from lowroll.model.layers import ForwardBatch, Layer, LayerContext
from lowroll.model.positions import POSITION_CHUNK, PositionTable
from lowroll.model.recurrent import Recurrent
from lowroll.model.weights import ModelWeights


class InferenceModel:
    """A transformers language model in which all that has weights or state is one of our layers.

    What remains of transformers is the order of the layers, the residuals and the multipliers.

    Attributes:
        config: the configuration of the whole model.
        decoder: the model's text part, without its LM head.
        kv_shapes: each attention layer's arguments for `Backend.page_shape`, by the layer's name.
        state_shapes: the shapes of each recurrent layer's states for one sequence.
        num_experts: how many experts each MoE block has.
        routing_shape: the number of MoE blocks, and top_k; (0, 0) for a dense model.
    """

    def __init__(self, context: LayerContext, config: Any, decoder: Any, lm_head: Layer) -> None:
        layers = list(decoder.modules())
        self.config = config
        self.decoder = decoder
        self.backend = lm_head.backend
        self.device = context.weights.kernels.device
        self.kv_shapes = {m.cache_name: m.kv_shape for m in layers if isinstance(m, Attention)}
        self.state_shapes = {m.name: m.state_shapes for m in layers if isinstance(m, Recurrent)}
        self.num_experts = {
            name: block.requirements.experts for name, block in context.blocks.items()
        }
        top_k = max(
            (block.requirements.routing.top_k for block in context.blocks.values()), default=0
        )
        self.routing_shape = (len(context.blocks), top_k)
        self._context = context
        self._lm_head = lm_head
        self._logits_scaling = getattr(decoder.config, "logits_scaling", 1)
        self._logits_cap = getattr(decoder.config, "final_logit_softcapping", None)
        self._position_tables = [m for m in layers if isinstance(m, PositionTable)]
        self._num_positions = 0

    def fuse_layers(self, weights: ModelWeights) -> None:
        """Replace the decoder layers that the backend can run in one call."""
        fuse_layers(self._context, self.decoder, weights)

    def ensure_positions(self, length: int) -> int:
        """Grow the position tables to cover `length` tokens, and return how many they now cover."""
        if length > self._num_positions:
            count = max(POSITION_CHUNK, 1 << (length - 1).bit_length())
            for table in self._position_tables:
                table.extend(count, self.device)
            self._num_positions = count  # only now, as a device may have run out of memory
        return self._num_positions

    def __call__(
        self, input_ids: Tensor, batch: ForwardBatch, logits_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run the tokens [T] of any number of sequences.

        Returns the logits [len(logits_indices), V] of the tokens at those indices, and every
        token's experts [T, MoE layers, top_k].
        """
        hidden_states, topk_ids = self.decode(input_ids, batch, logits_indices)
        return self.logits(hidden_states), topk_ids

    def decode(
        self, input_ids: Tensor, batch: ForwardBatch, logits_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Do all of a call but the LM head, and return that one's input in place of the logits."""
        hidden_states = self.decoder(
            input_ids=input_ids[None],
            position_ids=batch.paged.positions[None],
            # transformers takes a 4-D mask as final, and so builds none. Our attention needs none.
            attention_mask=torch.empty(1, 1, 0, 0),
            use_cache=False,
            # Gemma 4 would cut its inputs to a count of logits. It leaves them whole for indices.
            logits_to_keep=logits_indices,
            batch=batch,
            seq_idx=batch,  # In transformers 5.19, LFM2 hands its convolutions no other keyword.
        )[0]
        hidden_states = hidden_states[0].index_select(0, logits_indices)
        if topk_ids := [self._context.topk_ids.pop(name) for name in self._context.blocks]:
            return hidden_states, torch.stack(topk_ids, 1)
        return hidden_states, input_ids.new_empty(len(input_ids), 0, 0)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the LM head to [T, K], with any scaling and soft cap."""
        logits = self._lm_head.linear(hidden_states)
        if self._logits_scaling != 1:
            logits = logits.div_(self._logits_scaling)
        if cap := self._logits_cap:
            logits = self.backend.pointwise(logits.div_(cap), "tanh") * cap
        return logits
