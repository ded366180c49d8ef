"""The memory that sequences keep between steps: pages of keys and values, and recurrent states."""

import math
from functools import partial

import torch
from torch import Tensor

from lowroll.engine.sequence import Sequence
from lowroll.kernels import KV_FORMATS, PAGE_SIZE, Backend
from lowroll.model import InferenceModel, ModelWeights
from lowroll.utils import memory

_DEFAULT_BYTES = 2**30
_DEFAULT_TOKENS = (4096, 2**20)
_WORKSPACE_BYTES = 2**28


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _page_bytes(model: InferenceModel, backend: Backend, dtype: torch.dtype) -> int:
    """What one page costs: keys and values, and experts in int16."""
    values = sum(math.prod(backend.page_shape(*shape)) for shape in model.kv_shapes.values())
    return values * dtype.itemsize + 2 * PAGE_SIZE * math.prod(model.routing_shape)


def _state_bytes(model: InferenceModel) -> int:
    """What one sequence's recurrent states cost, in fp32."""
    return 4 * sum(math.prod(shape) for shapes in model.state_shapes.values() for shape in shapes)


class KVCache:
    """Left uninitialized, a page or a state takes no memory until it is used.

    A token's experts are kept beside its keys and values, so that a cached prefix has them too.
    The last page and the last state are spare: they take what padding writes.
    """

    def __init__(
        self, model: InferenceModel, backend: Backend, dtype: torch.dtype, pages: int, states: int
    ) -> None:
        self.page_count, self.state_count = pages, states if model.state_shapes else 0
        self.device, empty = model.device, partial(torch.empty, device=model.device)
        self.pages = {
            name: empty(pages + 1, *backend.page_shape(*shape), dtype=dtype)
            for name, shape in model.kv_shapes.items()
        }
        self.states = {
            name: [empty(states + 1, *shape, dtype=torch.float32) for shape in shapes]
            for name, shapes in model.state_shapes.items()
        }
        self.routes = empty(pages + 1, PAGE_SIZE, *model.routing_shape, dtype=torch.int16)

    def copy_page(self, source: int, target: int) -> None:
        for pages in (*self.pages.values(), self.routes):
            pages[target] = pages[source]

    def copy_state(self, source: int, target: int) -> None:
        for layer in self.states.values():
            for states in layer:
                states[target] = states[source]

    def experts(self, sequence: Sequence) -> Tensor | None:
        """[computed tokens, MoE layers, top_k]; None for a dense model."""
        if self.routes.numel() == 0:
            return None
        return self.routes[sequence.pages].flatten(0, 1)[: sequence.computed].to("cpu", copy=True)


def allocate_kv_cache(
    model: InferenceModel, weights: ModelWeights, tokens: int | None, sequences: int
) -> KVCache:
    """An engine's memory, once it is clear that it and the weights will fit."""
    dtype, plan = KV_FORMATS[weights.kv_format], weights.plan
    page, state = _page_bytes(model, weights.backend, dtype), _state_bytes(model)
    fixed = plan.bytes_after + _WORKSPACE_BYTES
    room = (memory.available_on(model.device) - fixed) // 3
    if tokens is None:
        least, most = _DEFAULT_TOKENS
        size = min(room, _DEFAULT_BYTES) if model.device.type == "cpu" else room
        tokens = max(least, min(size // max(1, page) * PAGE_SIZE, most))
    states = max(2, min(sequences + 1, room // max(1, state)))
    memory.require(
        fixed + pages_for(tokens) * page + states * state,
        f"this model in {plan.format}, with a KV cache of {tokens:,} tokens,",
        "Choose a smaller model, format or KV cache.",
        model.device,
    )
    return KVCache(model, weights.backend, dtype, pages_for(tokens), states)
