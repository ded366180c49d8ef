"""The KV cache's memory, and one step of the model over it."""

import math

import numpy as np
import torch
from torch import Tensor

from lowroll.engine.sequence import Chunk, Sequence
from lowroll.errors import LowrollError
from lowroll.kernels import PAGE, Backend, PagedBatch
from lowroll.model import Step, SwappedModel


def page_bytes(model: SwappedModel, backend: Backend, dtype: torch.dtype) -> int:
    """What one page costs: keys and values, and experts in int16."""
    layers, *head = model.kv_shape
    keys_and_values = layers * math.prod(backend.page_shape(*head)) * dtype.itemsize
    return keys_and_values + 2 * PAGE * math.prod(model.routing_shape)


class Runner:
    """A token's experts are cached beside its keys and values, so a cached prefix has them too."""

    def __init__(
        self, model: SwappedModel, backend: Backend, pages: int, dtype: torch.dtype
    ) -> None:
        self.model = model
        layers, *head = model.kv_shape
        # Left uninitialized, a page takes no memory until it is used.
        self._kv = torch.empty(layers, pages, *backend.page_shape(*head), dtype=dtype)
        self._experts = torch.empty(pages, PAGE, *model.routing_shape, dtype=torch.int16)

    def copy_page(self, source: int, target: int) -> None:
        self._kv[:, target] = self._kv[:, source]
        self._experts[target] = self._experts[source]

    def experts(self, sequence: Sequence) -> Tensor | None:
        """[computed tokens, MoE layers, top_k]; None for a dense model."""
        if self._experts.numel() == 0:
            return None
        return self._experts[sequence.pages].flatten(0, 1)[: sequence.computed].clone()

    def run(self, chunks: list[Chunk]) -> Tensor:
        """Compute the chunks as one packed batch, and return their wanted logits in order."""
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
        batch = PagedBatch(*map(torch.from_numpy, (positions, sequences, slots, tables)))

        rows = torch.tensor(wanted, dtype=torch.int64)
        logits, experts = self.model(torch.tensor(ids), Step(batch, self._kv), rows)
        self._experts.flatten(0, 1)[batch.slots] = experts.to(torch.int16)
        if not np.isfinite(logits.numpy()).all():
            raise LowrollError(
                "The model's logits are not finite: its weights are so large that they overflow."
            )
        return logits
