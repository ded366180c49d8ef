"""The KV cache: pages of keys and values, and the states of recurrent layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowroll.engine.sequence import Sequence
from lowroll.kernels import PAGE_SIZE
from lowroll.model import InferenceModel
from lowroll.utils.memory import HOST, host_zeros


def pages_for(tokens: int) -> int:
    """Count the pages that this many tokens take."""
    return -(-tokens // PAGE_SIZE)


def slot_mapping(block_tables: Any, rows: Any, positions: Any) -> Any:
    """Find each token's slot in the cache, by its row of the tables. Takes arrays or tensors."""
    return block_tables[rows, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


class KVCache:
    """The tensors that sequences keep between steps. On the CPU they take memory once used.

    One more page and one more state are allocated than asked for. They take what the padding of a
    CUDA graph writes.

    Attributes:
        pages: each attention layer's keys and values.
        states: each recurrent layer's states, a row for each sequence.
        topk_ids: int16 [pages, PAGE_SIZE, MoE layers, top_k]. A token's experts are kept beside its
            keys and values, so that a cached prefix has them too.
    """

    def __init__(self, model: InferenceModel, dtype: torch.dtype, pages: int, states: int) -> None:
        self.num_pages = pages
        self.num_states = states if model.state_shapes else 0
        self.device = model.device
        empty = partial(torch.empty, device=model.device)
        allocate = host_zeros if model.device == HOST else empty
        self.pages = {
            name: allocate((pages + 1, *model.backend.page_shape(*shape)), dtype=dtype)
            for name, shape in model.kv_shapes.items()
        }
        self.states = {
            name: [empty(states + 1, *shape, dtype=torch.float32) for shape in shapes]
            for name, shapes in model.state_shapes.items()
        }
        self.topk_ids = empty(pages + 1, PAGE_SIZE, *model.routing_shape, dtype=torch.int16)

    def copy_page(self, source: int, target: int) -> None:
        """Copy a page in every layer, with its tokens' experts."""
        for pages in (*self.pages.values(), self.topk_ids):
            pages[target] = pages[source]

    def copy_state(self, source: int, target: int) -> None:
        """Copy a row of the states in every recurrent layer."""
        for layer in self.states.values():
            for states in layer:
                states[target] = states[source]

    def routed_experts(self, sequence: Sequence) -> Tensor | None:
        """Return a sequence's experts [computed tokens, MoE layers, top_k]; None if it has none."""
        if self.topk_ids.numel() == 0:
            return None
        topk_ids = self.topk_ids[sequence.block_table].flatten(0, 1)
        return topk_ids[: sequence.num_computed_tokens].to("cpu", copy=True)

    def free(self) -> None:
        """Drop the tensors, whoever still refers to this cache. It cannot be used again."""
        self.pages.clear()
        self.states.clear()
        self.topk_ids = torch.empty(0, dtype=torch.int16)
