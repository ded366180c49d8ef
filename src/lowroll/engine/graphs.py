"""Decode steps as CUDA graphs, one for each of a few batch sizes.

A step is padded up to the next size with tokens that write to a spare page and a spare state. The
kernels are batch-invariant, so that changes no bit of the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowroll.engine.cache import KVCache
from lowroll.kernels import PAGE_SIZE


class ModelInputs(NamedTuple):
    """A step's tokens, the indices of those that need logits, and the fields of a `PagedBatch`."""

    input_ids: Tensor
    logits_indices: Tensor
    positions: Tensor
    sequences: Tensor
    slots: Tensor
    block_tables: Tensor
    states: Tensor


def padded_size(batch_size: int) -> int:
    """Round a batch size up to a captured one: a power of two up to 16, then a multiple of 16."""
    return 1 << (batch_size - 1).bit_length() if batch_size <= 16 else -(-batch_size // 16) * 16


class _CapturedGraph(NamedTuple):
    """A graph's inputs on the device, its replay function, and the logits that it fills."""

    buffer: Tensor
    replay: Callable[[], Any]
    logits: Tensor


class GraphCapturer:
    """Captures graphs into one memory pool, which they can share as only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Callable[[], Tensor]) -> tuple[Callable[[], Any], Tensor]:
        """Capture a step. Return the function that replays it, and the tensor that this fills."""
        with torch.cuda.device(self._device):
            step()  # Triton compiles and loads a kernel at its first launch, which no graph holds
            graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream()
            # Other threads may be staging a sync.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                result = step()
        return graph.replay, result


class CudaGraphRunner:
    """Runs decode steps by replay, and captures the graph for a batch size when it first meets it.

    A graph's inputs are views of one buffer, so that one copy to the device sets them all.
    """

    def __init__(self, forward: Callable[[ModelInputs], Tensor], kv_cache: KVCache) -> None:
        self._forward = forward
        self._kv_cache = kv_cache
        self._max_pages = 0
        self._graphs: dict[int, _CapturedGraph] = {}

    def clear(self) -> None:
        """Drop the graphs. They hold static scales by value, and position tables by address."""
        self._graphs.clear()

    def run(self, inputs: ModelInputs, max_pages: int) -> Tensor:
        """Replay a step. No block table exceeds `max_pages` until the position tables next grow."""
        if max_pages != self._max_pages:
            self.clear()
            self._max_pages = max_pages
        size = padded_size(len(inputs.input_ids))
        if size not in self._graphs:
            self._capture(size)
        graph = self._graphs[size]
        host_buffer = self._padding(size)
        for view, tensor in zip(self._views(host_buffer, size), inputs, strict=True):
            view[tuple(map(slice, tensor.shape))] = tensor  # the rest of it stays padding
        graph.buffer.copy_(host_buffer)
        graph.replay()
        return graph.logits[: len(inputs.input_ids)]

    def _capture(self, size: int) -> None:
        """Capture the graph for a padded batch size, on inputs that are all padding."""
        if not self._graphs:  # a memory pool is freed with its last graph
            self._capturer = GraphCapturer(self._kv_cache.device)
        buffer = self._padding(size).to(self._kv_cache.device)
        inputs = self._views(buffer, size)
        replay, logits = self._capturer(lambda: self._forward(inputs))
        self._graphs[size] = _CapturedGraph(buffer, replay, logits)

    def _views(self, buffer: Tensor, size: int) -> ModelInputs:
        """Cut a buffer into six vectors [size], followed by the block tables [size, max_pages]."""
        stride = size + size % 2  # which keeps each on a 16-byte boundary
        *vectors, states = buffer[: 6 * stride].view(6, stride)[:, :size]
        block_tables = buffer[6 * stride :].view(size, -1)
        return ModelInputs._make([*vectors, block_tables, states])

    def _padding(self, size: int) -> Tensor:
        """Make a host buffer in which every token writes to the spare page and the spare state."""
        buffer = torch.zeros(6 * (size + size % 2) + size * self._max_pages, dtype=torch.int64)
        inputs = self._views(buffer, size)
        inputs.logits_indices[:] = inputs.sequences[:] = torch.arange(size)
        inputs.block_tables[:, 0] = self._kv_cache.num_pages
        inputs.slots[:] = self._kv_cache.num_pages * PAGE_SIZE
        inputs.states[:] = self._kv_cache.num_states
        return buffer
