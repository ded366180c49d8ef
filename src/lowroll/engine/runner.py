"""Running one step of the model: the scheduler's chunks, packed into one batch."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lowroll.engine.cache import KVCache, pages_for, slot_mapping
from lowroll.engine.graphs import MAX_GRAPH_TOKENS, CudaGraphRunner, ModelInputs
from lowroll.engine.sequence import Chunk
from lowroll.errors import LowrollError
from lowroll.kernels import PagedBatch
from lowroll.model import ForwardBatch, InferenceModel


def _prepare_inputs(chunks: list[Chunk]) -> ModelInputs:
    """Pack the chunks' tokens end to end, on the host."""
    input_ids: list[int] = []
    logits_indices: list[int] = []
    tables = np.zeros((len(chunks), max(len(c.sequence.block_table) for c in chunks)), np.int64)
    for row, chunk in enumerate(chunks):
        input_ids += chunk.sequence.ids[chunk.positions.start : chunk.positions.stop]
        logits_indices += range(len(input_ids) - len(chunk.logits_positions), len(input_ids))
        tables[row, : len(chunk.sequence.block_table)] = chunk.sequence.block_table
    positions = np.concatenate([np.arange(c.positions.start, c.positions.stop) for c in chunks])
    rows = np.repeat(np.arange(len(chunks)), [len(c.positions) for c in chunks])
    slots = slot_mapping(tables, rows, positions)
    state_rows = [row for chunk in chunks for row in chunk.sequence.state_rows]
    arrays = input_ids, logits_indices, positions, rows, slots, tables, state_rows
    return ModelInputs._make(torch.from_numpy(np.asarray(array, np.int64)) for array in arrays)


def forward(model: InferenceModel, kv_cache: KVCache, inputs: ModelInputs) -> Tensor:
    """Run the part of a step that is on the device, and that a CUDA graph can capture."""
    input_ids, logits_indices, *layout = inputs
    batch = ForwardBatch(model.backend, PagedBatch(*layout), kv_cache.pages, kv_cache.states)
    logits, topk_ids = model(input_ids, batch, logits_indices)
    kv_cache.topk_ids.flatten(0, 1).index_copy_(0, batch.paged.slots, topk_ids.to(torch.int16))
    return logits


class ModelRunner:
    """Runs steps of a model on its KV cache. With `use_graphs`, most replay a CUDA graph."""

    def __init__(self, model: InferenceModel, kv_cache: KVCache, use_graphs: bool = False) -> None:
        self._model = model
        self._forward = partial(forward, model, kv_cache)
        self.graphs = CudaGraphRunner(self._forward, kv_cache) if use_graphs else None

    def run(self, chunks: list[Chunk]) -> Tensor:
        """Start the chunks. Return the logits that they need, valid until the next call."""
        inputs = _prepare_inputs(chunks)
        max_length = self._model.ensure_positions(max(chunk.positions.stop for chunk in chunks))
        if self.graphs and len(inputs.input_ids) <= MAX_GRAPH_TOKENS:
            return self.graphs.run(inputs, pages_for(max_length))
        return self._forward(ModelInputs._make(x.to(self._model.device) for x in inputs))


def check_logits(logits: Tensor) -> None:
    """Refuse logits that are not finite. This is where the host waits for a step."""
    if len(logits) and not all(map(math.isfinite, torch.stack(logits.aminmax()).tolist())):
        raise LowrollError(
            "The model's logits are not finite: its weights are so large that they overflow."
        )
