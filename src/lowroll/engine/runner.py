"""One step of the model: chunks of sequences, packed into a batch."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lowroll.engine.cache import KVCache, pages_for
from lowroll.engine.graphs import Graphs, Inputs
from lowroll.engine.sequence import Chunk
from lowroll.errors import LowrollError
from lowroll.kernels import PAGE_SIZE, PagedBatch
from lowroll.model import ForwardBatch, InferenceModel


def _packed(chunks: list[Chunk]) -> Inputs:
    ids: list[int] = []
    wanted: list[int] = []
    tables = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int64)
    for row, chunk in enumerate(chunks):
        ids += chunk.sequence.ids[chunk.positions.start : chunk.positions.stop]
        wanted += range(len(ids) - len(chunk.wanted), len(ids))
        tables[row, : len(chunk.sequence.pages)] = chunk.sequence.pages
    positions = np.concatenate([np.arange(c.positions.start, c.positions.stop) for c in chunks])
    sequences = np.repeat(np.arange(len(chunks)), [len(c.positions) for c in chunks])
    slots = tables[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    states = [state for chunk in chunks for state in chunk.sequence.state]
    arrays = ids, wanted, positions, sequences, slots, tables, states
    return Inputs(*(torch.from_numpy(np.asarray(each, np.int64)) for each in arrays))


def forward(model: InferenceModel, memory: KVCache, inputs: Inputs) -> Tensor:
    """All of a step that runs on the device."""
    batch = PagedBatch(*inputs[2:])
    logits, experts = model(
        inputs.ids, ForwardBatch(batch, memory.pages, memory.states), inputs.wanted
    )
    memory.routes.flatten(0, 1).index_copy_(0, batch.slots, experts.to(torch.int16))
    return logits


class ModelRunner:
    """With `captures`, a step that only decodes is the replay of a CUDA graph."""

    def __init__(self, model: InferenceModel, memory: KVCache, captures: bool = False) -> None:
        self._model, self._forward = model, partial(forward, model, memory)
        self.graphs = Graphs(self._forward, memory) if captures else None

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """Compute the chunks, and return their wanted logits in order, good until the next call."""
        inputs = _packed(chunks)
        reach = self._model.reach(max(chunk.positions.stop for chunk in chunks))
        if self.graphs and len(inputs.ids) == len(inputs.wanted) == len(chunks):
            logits = self.graphs(inputs, pages_for(reach))
        else:
            logits = self._forward(Inputs(*(each.to(self._model.device) for each in inputs)))
        if len(logits) and not all(map(math.isfinite, logits.aminmax())):
            raise LowrollError(
                "The model's logits are not finite: its weights are so large that they overflow."
            )
        return logits
