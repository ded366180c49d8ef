"""How an engine divides its device's memory among the weights, a step and the KV cache."""

import math

import torch

from lowroll.engine.cache import KVCache, pages_for
from lowroll.engine.graphs import MAX_GRAPH_TOKENS
from lowroll.engine.scheduler import max_logits
from lowroll.engine.text import context_length
from lowroll.kernels import KV_FORMATS, PAGE_SIZE
from lowroll.model import InferenceModel, ModelWeights
from lowroll.planning import Role, expert_stacks
from lowroll.utils import memory

MIN_DEFAULT_TOKENS = 4096
"""The least that a KV cache shrinks to in order to fit."""

_CPU_CACHE_BYTES, _CPU_CACHE_TOKENS = 2**30, 2**20
_CPU_RESERVE_BYTES = 2**28
_SCRATCH_BYTES = 2**30  # for attention, and for the kernels' checks at first use
_IDLE_GPU_BYTES = 3 * 2**29  # more than one process's CUDA context takes
_FP32 = torch.float32.itemsize
_REMEDY = "Choose a smaller model, format or KV cache (kv_cache_tokens), or lower max_batch_tokens."


def is_shared(device: torch.device) -> bool:
    """Say whether a GPU already holds something else, such as a trainer or another engine."""
    return memory.used_on(device) > _IDLE_GPU_BYTES


class MemoryBudget:
    """The sizes of an engine's step and KV cache. The weights need not be loaded.

    Args:
        model: the model that runs.
        weights: its weights, which give the plan and the cache's type.
        kv_cache_tokens: the cache's size, or None to fit it to the memory.
        max_batch_tokens: the most tokens in a step.
        max_sequences: the most sequences in a step.
        device: the device to budget for, if it is not the model's.

    Attributes:
        page_bytes: what a page takes in all layers, with its tokens' experts.
        state_bytes: what one sequence's recurrent states take.
    """

    def __init__(
        self,
        model: InferenceModel,
        weights: ModelWeights,
        kv_cache_tokens: int | None,
        max_batch_tokens: int,
        max_sequences: int,
        device: torch.device | None = None,
    ) -> None:
        self._model = model
        self._plan = weights.plan
        self._dtype = KV_FORMATS[weights.kv_format]
        self._tokens = kv_cache_tokens
        self._device = device or model.device
        self._on_gpu = self._device != memory.HOST
        self.max_batch_tokens = max_batch_tokens
        self.max_sequences = max_sequences

        pages = (model.backend.page_shape(*shape) for shape in model.kv_shapes.values())
        topk_ids_bytes = PAGE_SIZE * math.prod(model.routing_shape) * torch.int16.itemsize
        self.page_bytes = sum(map(math.prod, pages)) * self._dtype.itemsize + topk_ids_bytes
        states = (shape for layer in model.state_shapes.values() for shape in layer)
        self.state_bytes = sum(map(math.prod, states)) * _FP32

    @property
    def reserve_bytes(self) -> int:
        """The memory that is left free for the graphs, and for a step or for quantizing a sync."""
        if not self._on_gpu:
            return _CPU_RESERVE_BYTES
        matrices = (entry for entry in self._plan.entries if entry.is_matrix)
        quantizing = 2 * _FP32 * max(math.prod(entry.part_shape) for entry in matrices)
        return self.idle_bytes + max(self._step_bytes(self.max_batch_tokens), quantizing)

    @property
    def idle_bytes(self) -> int:
        """The part of a GPU's reserve that stays taken between steps: scratch and graphs."""
        return _SCRATCH_BYTES + self._step_bytes(min(self.max_batch_tokens, MAX_GRAPH_TOKENS))

    def _step_bytes(self, tokens: int) -> int:
        """Estimate a step's peak on a GPU: the widest layer's activations, and the logits."""
        entries = self._plan.entries
        embedding = next(entry for entry in entries if entry.role is Role.EMBEDDING)
        vocab_size, hidden = embedding.shape
        # A dense MLP runs as one expert. Any other linear layer is counted as if it were one.
        linears = [e for e in entries if e.role is Role.LINEAR and e.part_shape[1] == hidden]
        fan_outs = [(1, entry) for entry in linears]
        fan_outs += [
            (self._model.routing_shape[1], s[-1]) for s in expert_stacks(self._plan).values()
        ]
        widest = max(count * (e.part_shape[1] + 2 * e.part_shape[2]) for count, e in fan_outs)
        logits = 3 * max_logits(tokens, self.max_sequences) * vocab_size
        return _FP32 * (tokens * (widest + 12 * hidden) + logits)

    def cache_size(
        self, weight_bytes: int = 0, shared: bool = False, remedy: str = _REMEDY
    ) -> tuple[int, int]:
        """Return the cache's numbers of pages and states, or refuse if it does not fit.

        Args:
            weight_bytes: the weights that have yet to be put on the device.
            shared: whether to leave most of a GPU's free memory to others.
            remedy: ends the refusal.
        """
        fixed_bytes = weight_bytes + self.reserve_bytes
        # What the allocator still caches after `memory.release` lies in gaps between tensors.
        room = memory.available_on(self._device) - memory.cached_on(self._device) - fixed_bytes
        states = max(2, min(self.max_sequences + 1, room // 3 // max(1, self.state_bytes)))
        fixed_bytes += states * self.state_bytes
        takes_all = self._on_gpu and not shared
        share = room - states * self.state_bytes if takes_all else room // 3
        tokens = self._tokens or self._default_tokens(share)
        memory.require(
            fixed_bytes + pages_for(tokens) * self.page_bytes,
            f"this model in {self._plan.format}, with a KV cache of {tokens:,} tokens,",
            remedy,
            self._device,
        )
        return pages_for(tokens), states

    def _default_tokens(self, share: int) -> int:
        """Count the tokens of a cache that may take `share` bytes, up to the device's limit."""
        if self._on_gpu:
            context = context_length(self._model.decoder.config.get_text_config())
            most = self.max_sequences * pages_for(context) * PAGE_SIZE
        else:
            share, most = min(share, _CPU_CACHE_BYTES), _CPU_CACHE_TOKENS
        fitting = share // max(1, self.page_bytes) * PAGE_SIZE
        return min(most, max(MIN_DEFAULT_TOKENS, fitting))

    def allocate_cache(
        self, weight_bytes: int = 0, shared: bool = False, remedy: str = _REMEDY
    ) -> KVCache:
        """Allocate a KV cache of the size that `cache_size` gives for these arguments."""
        return KVCache(self._model, self._dtype, *self.cache_size(weight_bytes, shared, remedy))
