"""One step of the model: chunks of sequences, packed into a batch."""

import numpy as np
import torch
from torch import Tensor

from lowroll.engine.cache import Memory
from lowroll.engine.sequence import Chunk
from lowroll.errors import LowrollError
from lowroll.kernels import PAGE, PagedBatch
from lowroll.model import Step, SwappedModel


def run(model: SwappedModel, memory: Memory, chunks: list[Chunk]) -> Tensor:
    """Compute the chunks, and return their wanted logits in order."""
    ids: list[int] = []
    wanted: list[int] = []
    tables = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int64)
    for row, chunk in enumerate(chunks):
        ids += chunk.sequence.ids[chunk.positions.start : chunk.positions.stop]
        wanted += range(len(ids) - len(chunk.wanted), len(ids))
        tables[row, : len(chunk.sequence.pages)] = chunk.sequence.pages
    positions = np.concatenate([np.arange(c.positions.start, c.positions.stop) for c in chunks])
    sequences = np.repeat(np.arange(len(chunks)), [len(c.positions) for c in chunks])
    slots = tables[sequences, positions // PAGE] * PAGE + positions % PAGE
    states = np.array([state for chunk in chunks for state in chunk.sequence.state], np.int64)
    batch = PagedBatch(*map(torch.from_numpy, (positions, sequences, slots, tables, states)))

    step, rows = Step(batch, memory.pages, memory.states), torch.tensor(wanted, dtype=torch.int64)
    logits, experts = model(torch.tensor(ids), step, rows)
    memory.routes.flatten(0, 1)[batch.slots] = experts.to(torch.int16)
    if not np.isfinite(logits.numpy()).all():
        raise LowrollError(
            "The model's logits are not finite: its weights are so large that they overflow."
        )
    return logits
