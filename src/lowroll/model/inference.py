"""Putting lowroll's layers into a stock transformers model, and running it on a packed batch."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lowroll.errors import LowrollError, short_list
from lowroll.model.attention import Attention, GroupedAttention, LatentAttention
from lowroll.model.fused import FusedLayer, can_fuse
from lowroll.model.layers import Embedding, ForwardBatch, Layer, Norm
from lowroll.model.moe import Mlp, Moe
from lowroll.model.positions import CHUNK, PositionTable, Rotary
from lowroll.model.recurrent import GatedDelta, Mamba2, Recurrent
from lowroll.model.source import WeightSource
from lowroll.model.weights import ModelWeights
from lowroll.planning import Family, MoeBlock


class InferenceModel:
    """A stock language model's forward pass, with all that has weights or state replaced.

    Attributes:
        kv_shapes: each attention layer's KV heads and their size, by its name.
        state_shapes: each recurrent layer's states for one sequence.
        experts: how many each MoE block has.
        routing_shape: MoE layers and experts a token; (0, 0) for a dense model.
    """

    def __init__(
        self,
        hf_model: PreTrainedModel,
        family: Family,
        blocks: dict[str, MoeBlock],
        weights: WeightSource,
    ) -> None:
        """Take over `hf_model`, a model on the meta device."""
        self._family = family
        self._blocks = blocks
        self._weights = weights
        names = {module: name for name, module in hf_model.named_modules()}
        # A multimodal model's text part is the module that holds its embedding.
        text = names[hf_model.get_input_embeddings()].rpartition(".")[0]
        self._decoder = decoder = hf_model.get_submodule(text)
        self._head = Layer(weights, names[hf_model.get_output_embeddings()])
        self._divisor = getattr(decoder.config, "logits_scaling", 1)
        decoder.config.output_router_logits = decoder.config.output_hidden_states = False

        self._swap_children(decoder, f"{text}.")
        if left := [name for name, _ in (*decoder.named_parameters(), *decoder.named_buffers())]:
            raise LowrollError(
                f"Unsupported architecture: the engine has no operation for {short_list(left)}."
            )
        layers = list(decoder.modules())
        self.kv_shapes = {m.name: m.kv_shape for m in layers if isinstance(m, Attention)}
        self.state_shapes = {m.name: m.state_shapes for m in layers if isinstance(m, Recurrent)}
        self.experts = {name: block.needs.experts for name, block in blocks.items()}
        self.device, self._reach = weights.kernels.device, 0
        self._tables = [m for m in layers if isinstance(m, PositionTable)]
        self._moes = [m for m in layers if isinstance(m, Moe)]
        self.routing_shape = (
            len(blocks),
            max((b.needs.routing.top_k for b in blocks.values()), default=0),
        )

    def _swap_children(self, parent: nn.Module, prefix: str) -> None:
        for key, child in parent.named_children():
            if not hasattr(child, "conv1d"):  # a recurrent layer's norm is no plain one
                self._swap_children(child, f"{prefix}{key}.")
            setattr(parent, key, self._replacement(child, prefix + key))

    def _replacement(self, hf_model: Any, name: str) -> nn.Module:
        """For a module whose children have been replaced already."""
        weights, family = self._weights, self._family
        if name in self._blocks:
            return Moe(weights, self._blocks[name], hf_model, family)
        if hasattr(hf_model, "kv_b_proj"):
            return LatentAttention(weights, name, hf_model, family)
        if hasattr(hf_model, "q_proj"):
            return GroupedAttention(weights, name, hf_model, family)
        if hasattr(hf_model, "conv1d"):
            return (Mamba2 if hasattr(hf_model, "D") else GatedDelta)(weights, name, hf_model)
        if isinstance(getattr(hf_model, "up_proj", None), nn.Linear):
            return Mlp(weights, name, family.function(hf_model))
        if type(hf_model).__name__.endswith(("RMSNorm", "L2Norm")):
            return Norm(weights, name, hf_model)
        if hasattr(hf_model, "rope_type"):
            return Rotary(hf_model)
        if isinstance(hf_model, nn.Embedding):
            return Embedding(weights, name)
        return hf_model

    def fuse_layers(self, weights: ModelWeights) -> None:
        """Run each usual layer in one call. That binds it to the weights until their next swap."""
        for name, module in list(self._decoder.named_modules()):
            if can_fuse(module, weights):
                self._decoder.set_submodule(name, FusedLayer(weights, name, module))

    def reach(self, length: int) -> int:
        """Make ready for sequences of this length. Returns the longest that it is now ready for."""
        if length > self._reach:
            self._reach = max(CHUNK, 1 << (length - 1).bit_length())
            for table in self._tables:
                table.reach(self._reach, self.device)
        return self._reach

    def __call__(self, ids: Tensor, step: ForwardBatch, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Run the tokens [T] of any number of sequences.

        Returns the logits [len(wanted), V] of the tokens at `wanted`, and every token's experts
        [T, MoE layers, top_k].
        """
        hidden = self._decoder(
            input_ids=ids[None],
            position_ids=step.batch.positions[None],
            # transformers takes a 4-D mask as final, and so builds none. Our attention needs none.
            attention_mask=torch.empty(1, 1, 0, 0),
            use_cache=False,
            step=step,
        )[0]
        logits = self._head.project(hidden[0].index_select(0, wanted))
        logits = logits if self._divisor == 1 else logits.div_(self._divisor)
        chosen = [moe.chosen.pop() for moe in self._moes]
        return logits, torch.stack(chosen, 1) if chosen else ids.new_empty(len(ids), 0, 0)
