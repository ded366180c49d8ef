"""Steps as CUDA graphs, one for each of a few shapes.

A step is padded up to the next shape with tokens that write to a spare page and a spare state. The
kernels are batch-invariant, so that changes no bit of the others.
"""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowroll.engine.cache import KVCache
from lowroll.kernels import PAGE_SIZE

MAX_GRAPH_TOKENS = 4096
"""The most tokens in a captured step. A larger one keeps the GPU busy while the host launches."""


class ModelInputs(NamedTuple):
    """A step's tokens, the indices of those that need logits, and the fields of a `PagedBatch`."""

    input_ids: Tensor
    logits_indices: Tensor
    positions: Tensor
    sequences: Tensor
    slots: Tensor
    block_tables: Tensor
    states: Tensor


class StepShape(NamedTuple):
    """A graph's number of tokens, and its number of sequences, which is also that of its logits."""

    tokens: int
    rows: int


def _power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _round_up(size: int, step: int) -> int:
    """Round up to a power of two as far as `step`, and from there on to a multiple of it."""
    return _power_of_two(size) if size <= step else -(-size // step) * step


def padded_shape(inputs: ModelInputs) -> StepShape:
    """Round a step up to a captured shape. If it pads the tokens, it has a sequence for those."""
    tokens, sequences = len(inputs.input_ids), len(inputs.block_tables)
    if tokens == sequences:  # most steps only decode, so those are padded little
        return StepShape(_round_up(tokens, 16), _round_up(tokens, 16))
    rows = max(sequences + 1, len(inputs.logits_indices))
    return StepShape(_round_up(max(tokens, 64), 1024), _power_of_two(rows, least=32))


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
        self._stream = torch.cuda.Stream(device)  # a pool's memory is reused only within a stream

    def __call__(self, step: Callable[[], Tensor]) -> tuple[Callable[[], Any], Tensor]:
        """Capture a step. Return the function that replays it, and the tensor that this fills."""
        graph = torch.cuda.CUDAGraph()
        collects = gc.isenabled()
        with torch.cuda.device(self._device):
            step()  # Triton compiles and loads a kernel at its first launch, which no graph holds
            gc.disable()  # freeing another graph during a capture would break it
            try:
                # Other threads may be staging a sync.
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    result = step()
            finally:
                if collects:
                    gc.enable()
        return graph.replay, result


class CudaGraphRunner:
    """Runs steps by replay, and captures the graph for a shape when it first meets it.

    A graph's inputs are views of one buffer, so that one copy to the device sets them all.
    """

    def __init__(self, forward: Callable[[ModelInputs], Tensor], kv_cache: KVCache) -> None:
        self._forward = forward
        self._kv_cache = kv_cache
        self._max_pages = 0
        self._graphs: dict[StepShape, _CapturedGraph] = {}
        self._logits: dict[int, Tensor] = {}  # by their rows, a power of two; graphs share them

    def clear(self) -> None:
        """Drop the graphs. They hold static scales by value, and position tables by address."""
        self._graphs.clear()
        self._logits.clear()

    def run(self, inputs: ModelInputs, max_pages: int) -> Tensor:
        """Replay a step. No block table exceeds `max_pages` until the position tables next grow."""
        if max_pages != self._max_pages:
            self.clear()
            self._max_pages = max_pages
        shape = padded_shape(inputs)
        if shape not in self._graphs:
            self._capture(shape)
        graph = self._graphs[shape]
        host_buffer = self._padding(shape, len(inputs.block_tables))
        for view, tensor in zip(self._views(host_buffer, shape), inputs, strict=True):
            view[tuple(map(slice, tensor.shape))] = tensor  # the rest of it stays padding
        graph.buffer.copy_(host_buffer)
        graph.replay()
        return graph.logits[: len(inputs.logits_indices)]

    def _capture(self, shape: StepShape) -> None:
        """Capture the graph for a padded shape, on inputs that are all padding."""
        if not self._graphs:  # a memory pool is freed with its last graph
            self._capturer = GraphCapturer(self._kv_cache.device)
        buffer = self._padding(shape, 0).to(self._kv_cache.device)
        inputs = self._views(buffer, shape)
        rows = _power_of_two(shape.rows)

        def step() -> Tensor:
            logits = self._forward(inputs)
            if rows not in self._logits:
                self._logits[rows] = logits.new_empty(rows, logits.shape[1])
            return self._logits[rows][: shape.rows].copy_(logits)

        self._graphs[shape] = _CapturedGraph(buffer, *self._capturer(step))

    def _sizes(self, shape: StepShape) -> list[int]:
        """Count the numbers in each of a graph's inputs."""
        tokens, rows = shape
        return [tokens, rows, tokens, tokens, tokens, rows * self._max_pages, rows]

    def _views(self, buffer: Tensor, shape: StepShape) -> ModelInputs:
        """Cut a buffer into the inputs, each on a 16-byte boundary."""
        sizes = self._sizes(shape)
        parts = buffer.split([size + size % 2 for size in sizes])
        inputs = ModelInputs._make(part[:size] for part, size in zip(parts, sizes, strict=True))
        return inputs._replace(block_tables=inputs.block_tables.view(shape.rows, -1))

    def _padding(self, shape: StepShape, sequence: int) -> Tensor:
        """Make a host buffer whose tokens are all of this sequence, on the spare page and state."""
        length = sum(size + size % 2 for size in self._sizes(shape))
        buffer = torch.zeros(length, dtype=torch.int64)
        inputs = self._views(buffer, shape)
        inputs.sequences[:] = sequence
        inputs.block_tables[:, 0] = self._kv_cache.num_pages
        inputs.slots[:] = self._kv_cache.num_pages * PAGE_SIZE
        inputs.states[:] = self._kv_cache.num_states
        return buffer
