"""Decode steps as CUDA graphs, one for each of a few batch sizes.

A step is padded up to the next size with tokens that write to a spare page and a spare state. The
kernels are batch-invariant, so that changes no bit of the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowroll.engine.cache import KVCache
from lowroll.kernels import PAGE_SIZE


class Inputs(NamedTuple):
    """A step's tokens, which of them need logits, and then the fields of a `PagedBatch`."""

    ids: Tensor
    wanted: Tensor
    positions: Tensor
    sequences: Tensor
    slots: Tensor
    tables: Tensor
    states: Tensor


def padded_size(count: int) -> int:
    return 1 << (count - 1).bit_length() if count <= 16 else -(-count // 16) * 16


class Recorder:
    """Graphs that share their temporary memory, as only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def __call__(self, step: Callable[[], Tensor]) -> tuple[Callable[[], Any], Tensor]:
        """What replays the step, and the tensor that each replay fills."""
        with torch.cuda.device(self._device):
            step()  # Triton compiles and loads a kernel at its first launch, which no graph holds
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            # Other threads may be staging a sync.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                result = step()
        return graph.replay, result


@dataclass(frozen=True)
class _Graph:
    """Its inputs are views of `buffer`, so that one copy to the device sets them all."""

    buffer: Tensor
    replay: Callable[[], Any]
    logits: Tensor


class Graphs:
    def __init__(self, forward: Callable[[Inputs], Tensor], memory: KVCache) -> None:
        self._forward, self._memory = forward, memory
        self._width, self._graphs = 0, dict[int, _Graph]()

    def clear(self) -> None:
        """A graph holds static scales by value, and tables of positions by their address."""
        self._graphs.clear()

    def __call__(self, inputs: Inputs, width: int) -> Tensor:
        """`width` is the most pages that a sequence can have until those tables next grow."""
        if width != self._width:
            self.clear()
        count, self._width = len(inputs.ids), width
        size = padded_size(count)
        if size not in self._graphs:
            self._graphs[size] = self._captured(size)
        graph, host = self._graphs[size], self._padding(size)
        for view, given in zip(self._views(host, size), inputs, strict=True):
            view[tuple(map(slice, given.shape))] = given
        graph.buffer.copy_(host)
        graph.replay()
        return graph.logits[:count]

    def _captured(self, size: int) -> _Graph:
        if not self._graphs:  # a pool goes with its last graph
            self._record = Recorder(self._memory.device)
        buffer = self._padding(size).to(self._memory.device)
        inputs = self._views(buffer, size)
        return _Graph(buffer, *self._record(lambda: self._forward(inputs)))

    def _views(self, buffer: Tensor, size: int) -> Inputs:
        row = size + size % 2  # which keeps each on a 16-byte boundary
        *rows, states = buffer[: 6 * row].view(6, row)[:, :size]
        return Inputs(*rows, buffer[6 * row :].view(size, self._width), states)  # type: ignore[call-arg]

    def _padding(self, size: int) -> Tensor:
        buffer = torch.zeros(6 * (size + size % 2) + size * self._width, dtype=torch.int64)
        inputs, memory = self._views(buffer, size), self._memory
        inputs.wanted[:] = inputs.sequences[:] = torch.arange(size)
        inputs.slots[:], inputs.tables[:, 0] = memory.page_count * PAGE_SIZE, memory.page_count
        inputs.states[:] = memory.state_count
        return buffer
