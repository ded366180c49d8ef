"""Attention, convolution and recurrence over a whole prefix tree, with gradients.

Their values come from the engine's kernels. Attention's gradients come from the backend's kernels
where it has some that fit. All others come from versions in torch, as the reference kernels go
token by token, too slowly to train.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lowroll.kernels import Backend, LayerCache
from lowroll.kernels.gradients import TreeAttention, gradient_kernels
from lowroll.model import ForwardBatch, InferenceModel
from lowroll.policy.exact.indexing import gather_rows
from lowroll.policy.exact.ste import Gradients, straight_through, with_gradients
from lowroll.policy.exact.torch_attention import as_cached, chunked_gradients
from lowroll.policy.exact.tree import PrefixTree

_SCAN_CHUNK = 32  # the backward pass holds the states of this many positions at a time


@dataclass(frozen=True)
class TreeBatch(ForwardBatch):
    """A differentiable forward batch over a prefix tree.

    Its pages and states are scratch memory that all layers share: nothing outlives an operation.
    """

    tree: PrefixTree

    def attend(
        self, cache: LayerCache, scale: float, window_start: Tensor | None, *inputs: Any
    ) -> Tensor:
        kernel = partial(super().attend, cache, scale, window_start)
        queries, keys, values, _ = inputs
        head_dim = queries.shape[2]
        kv_dtype = cache.pages.dtype
        # Values that are narrower than the keys are read from the stored keys.
        kv_scales = cache.scales if values.shape == keys.shape else (cache.scales[0],) * 2
        tree = self.tree
        attention = TreeAttention(
            tree.batch, tree.paths, tree.ends, kv_dtype, kv_scales, scale, window_start
        )
        backward = gradient_kernels(self.backend)
        if backward and backward.supports_attention(kv_dtype, head_dim):
            gradients = partial(backward.attention, attention)
            return with_gradients(kernel, gradients, *inputs, saves_output=True)
        if own := getattr(self.backend, "attention_gradients", None):
            return with_gradients(kernel, partial(_on_cached, own, attention), *inputs)
        return with_gradients(kernel, partial(chunked_gradients, tree, attention), *inputs)

    def write_kv(self, cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        """Store each branch's whole path, so a shared token is written once for each branch."""
        tokens, slots = self.tree.kv_slots
        self.backend.write_kv(cache, keys[tokens], values[tokens], slots)

    def convolve(
        self, name: str, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool = True
    ) -> Tensor:
        kernel = partial(super().convolve, name, silu=silu)
        in_torch = partial(_convolve, self.paged.positions, silu)
        return straight_through(kernel, in_torch, x, taps, bias)

    def scan(self, name: str, *inputs: Tensor, delta: bool) -> Tensor:
        kernel = partial(super().scan, name, delta=delta)
        return straight_through(kernel, partial(_scan, self.tree, delta), *inputs)


def _on_cached(gradients: Gradients, attention: TreeAttention, *tensors: Any) -> Any:
    """Call a backend's `attention_gradients`, with keys and values as the cache rounds them."""
    dy, queries, keys, values, sinks = tensors
    return gradients(attention, dy, queries, *as_cached(attention, keys, values), sinks)


def tree_batch(
    model: InferenceModel, tree: PrefixTree, backend: Backend, dtype: torch.dtype
) -> TreeBatch:
    """Allocate a tree's batch with a KV cache of this type, and grow the position tables for it."""
    model.ensure_positions(tree.paths.shape[1])
    empty = partial(torch.empty, device=tree.ids.device)
    kv_shapes = set(model.kv_shapes.values())
    pages = {s: empty(tree.num_pages, *backend.page_shape(*s), dtype=dtype) for s in kv_shapes}
    state_shapes = {shape for shapes in model.state_shapes.values() for shape in shapes}
    states = {s: empty(len(tree.paths), *s, dtype=torch.float32) for s in state_shapes}
    layer_pages = {name: pages[shape] for name, shape in model.kv_shapes.items()}
    layer_states = {name: [states[s] for s in each] for name, each in model.state_shapes.items()}
    return TreeBatch(backend, tree.batch, layer_pages, layer_states, tree)


def _convolve(
    positions: Tensor, silu: bool, x: Tensor, taps: Tensor, bias: Tensor | None
) -> Tensor:
    """Convolve packed sequences causally. Recurrent models share no prefix, so each is whole."""
    total = x.new_zeros(()) if bias is None else bias
    for lag, tap in enumerate(taps.flip(0)):
        total = total + x.roll(lag, 0) * (positions >= lag)[:, None] * tap
    return F.silu(total) if silu else total


def _scan(tree: PrefixTree, delta: bool, *inputs: Tensor) -> Tensor:
    """Run the recurrence of `Backend.scan` on all branches at once, in checkpointed chunks."""

    def scan_chunk(state: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for q, k, v, decay, rate in zip(*(x.unbind(1) for x in chunk), strict=True):
            state = state * decay[..., None, None]
            update = v - (k[..., None, :] @ state)[..., 0, :] if delta else v
            state = state + k[..., None] * (rate[..., None] * update)[..., None, :]
            outputs.append((q[..., None, :] @ state)[..., 0, :])
        return state, torch.stack(outputs, dim=1)

    queries, keys, values, *gates = inputs
    padded, unpadded = tree.padding
    _, heads, v_dim = values.shape
    queries, keys = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (queries, keys))
    state = keys.new_zeros(len(padded), heads, keys.shape[2], v_dim)
    outputs = []
    for tokens in padded.split(_SCAN_CHUNK, dim=1):
        chunk = (gather_rows(x, tokens) for x in (queries, keys, values, *gates))
        state, output = checkpoint(scan_chunk, state, *chunk, use_reentrant=False)
        outputs.append(output)
    return gather_rows(torch.cat(outputs, dim=1).flatten(0, 1), unpadded)
