"""Attention, convolution and recurrence over a whole prefix tree, with gradients.

Their values come from the engine's kernels. Their gradients come from the torch versions here,
which pad the branches side by side. The reference kernels go token by token, too slowly to train.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lowroll.formats import E4M3
from lowroll.kernels import Backend, LayerCache
from lowroll.model import ForwardBatch, InferenceModel
from lowroll.policy.exact.ste import straight_through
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
        dtype = cache.pages.dtype
        kv_scales = cache.scales
        reference = partial(_attention, self.tree, dtype, kv_scales, scale, window_start)
        return straight_through(kernel, reference, *inputs)

    def write_kv(self, cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        """Store each branch's whole path, so a shared token is written once for each branch."""
        tokens, slots = self.tree.kv_slots
        self.backend.write_kv(cache, keys[tokens], values[tokens], slots)

    def convolve(self, name: str, x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
        kernel = partial(super().convolve, name)
        return straight_through(kernel, partial(_convolve, self.paged.positions), x, taps, bias)

    def scan(self, name: str, *inputs: Tensor, delta: bool) -> Tensor:
        kernel = partial(super().scan, name, delta=delta)
        return straight_through(kernel, partial(_scan, self.tree, delta), *inputs)


def tree_batch(
    model: InferenceModel, tree: PrefixTree, backend: Backend, dtype: torch.dtype
) -> TreeBatch:
    """Allocate a tree's batch with a KV cache of this type, and grow the position tables for it."""
    model.ensure_positions(tree.paths.shape[1])
    empty = partial(torch.empty, device=tree.ids.device)
    num_pages = int(tree.batch.block_tables.max()) + 1
    kv_shapes = set(model.kv_shapes.values())
    pages = {s: empty(num_pages, *backend.page_shape(*s), dtype=dtype) for s in kv_shapes}
    state_shapes = {shape for shapes in model.state_shapes.values() for shape in shapes}
    states = {s: empty(len(tree.paths), *s, dtype=torch.float32) for s in state_shapes}
    layer_pages = {name: pages[shape] for name, shape in model.kv_shapes.items()}
    layer_states = {name: [states[s] for s in each] for name, each in model.state_shapes.items()}
    return TreeBatch(backend, tree.batch, layer_pages, layer_states, tree)


def _as_cached(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """Round keys or values as the KV cache does, with a straight-through gradient."""
    data = x.detach()
    is_fp8 = dtype is torch.uint8
    stored = E4M3.decode(E4M3.encode(data / scale)) * scale if is_fp8 else data.to(dtype)
    return x + (stored - data)


def _attention(
    tree: PrefixTree,
    dtype: torch.dtype,
    kv_scales: tuple[float, float],
    scale: float,
    window_start: Tensor | None,
    *inputs: Any,
) -> Tensor:
    """Attend from each branch's own tokens to its whole path, as [S, heads, tokens, D]."""
    queries, keys, values, sinks = inputs
    padded, unpadded = tree.padding
    paths = tree.paths.clamp(min=0)
    q = _gather(queries, padded).transpose(1, 2)
    k = _gather(_as_cached(keys, dtype, kv_scales[0]), paths).transpose(1, 2)
    v = _gather(_as_cached(values, dtype, kv_scales[1]), paths).transpose(1, 2)
    positions = torch.arange(paths.shape[1], device=paths.device)
    mask = positions <= tree.batch.positions[padded][:, None, :, None]
    if window_start is not None:
        mask &= positions >= window_start[padded][:, None, :, None]
    if sinks is not None:  # one more key and value, both zero, whose score is the sink
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        bias = torch.where(mask, q.new_zeros(()), -torch.inf).expand(*q.shape[:3], -1)
        mask = torch.cat([bias, sinks[:, None, None].expand(*q.shape[:3], 1)], dim=-1)
    output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return _gather(output.transpose(1, 2).flatten(0, 1), unpadded)


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    """Return x[rows], with a gradient that is summed in a fixed order."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _convolve(positions: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve packed sequences causally. Recurrent models share no prefix, so each is whole."""
    total = x.new_zeros(()) if bias is None else bias
    for lag, tap in enumerate(taps.flip(0)):
        total = total + x.roll(lag, 0) * (positions >= lag)[:, None] * tap
    return F.silu(total)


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
        chunk = (_gather(x, tokens) for x in (queries, keys, values, *gates))
        state, output = checkpoint(scan_chunk, state, *chunk, use_reentrant=False)
        outputs.append(output)
    return _gather(torch.cat(outputs, dim=1).flatten(0, 1), unpadded)
