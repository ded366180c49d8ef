"""The operations that pass something from token to token, over a whole tree at once.

Their values come from the engine's kernels. Their gradients come from the twins here, which pad
the branches side by side; the reference kernels go token by token, which is too slow to train on.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lowroll.formats import E4M3
from lowroll.kernels import Backend, LayerCache
from lowroll.model import ForwardBatch, InferenceModel
from lowroll.policy.exact.ste import straight_through
from lowroll.policy.exact.tree import PrefixTree

_SCAN_STEPS = 32  # the states of this many positions are held at a time


@dataclass(frozen=True)
class TreeBatch(ForwardBatch):
    """Its pages and states are scratch, shared by all layers: nothing outlives an operation."""

    tree: PrefixTree
    backend: Backend

    def attend(
        self,
        kernels: Backend,
        cache: LayerCache,
        inputs: tuple[Tensor, Tensor, Tensor],
        scale: float,
        firsts: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        def kernel(queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
            tokens, slots = self.tree.cached
            self.backend.write_kv(cache, keys[tokens], values[tokens], slots)
            return self.backend.attention(queries, cache, self.batch, scale, firsts, sinks)

        dtype, scales = cache.pages.dtype, cache.scales
        return straight_through(
            kernel, partial(_attention, self.tree, dtype, scales, scale, firsts), *inputs, sinks
        )

    def convolve(
        self, kernels: Backend, name: str, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        kernel = partial(super().convolve, self.backend, name)
        return straight_through(kernel, partial(_convolution, self.batch.positions), x, taps, bias)

    def scan(self, kernels: Backend, name: str, delta: bool, *inputs: Tensor) -> Tensor:
        kernel = partial(super().scan, self.backend, name, delta)
        return straight_through(kernel, partial(_scan, self.tree, delta), *inputs)


def tree_batch(
    model: InferenceModel, tree: PrefixTree, backend: Backend, dtype: torch.dtype
) -> TreeBatch:
    """Makes the model ready for the tree too. `dtype` is the KV cache's."""
    model.reach(tree.paths.shape[1])
    empty, count = partial(torch.empty, device=tree.ids.device), int(tree.batch.tables.max()) + 1
    pages = {
        shape: empty(count, *backend.page_shape(*shape), dtype=dtype)
        for shape in set(model.kv_shapes.values())
    }
    shapes = {shape for layer in model.state_shapes.values() for shape in layer}
    states = {shape: empty(len(tree.paths), *shape, dtype=torch.float32) for shape in shapes}
    return TreeBatch(
        tree.batch,
        {name: pages[shape] for name, shape in model.kv_shapes.items()},
        {name: [states[shape] for shape in layer] for name, layer in model.state_shapes.items()},
        tree,
        backend,
    )


def _as_cached(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    plain = x.detach()
    stored = (
        E4M3.decode(E4M3.encode(plain / scale)) * scale if dtype is torch.uint8 else plain.to(dtype)
    )
    return x + (stored - plain)


def _attention(
    tree: PrefixTree,
    dtype: torch.dtype,
    cache_scales: tuple[float, float],
    scale: float,
    firsts: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    (own, places), paths = tree.grid, tree.paths.clamp(min=0)
    q = _take(queries, own).transpose(1, 2)
    k, v = (
        _take(_as_cached(x, dtype, each), paths).transpose(1, 2)
        for x, each in zip((keys, values), cache_scales, strict=True)
    )
    positions = torch.arange(paths.shape[1], device=paths.device)
    mask = positions <= tree.batch.positions[own][:, None, :, None]
    if firsts is not None:
        mask &= positions >= firsts[own][:, None, :, None]
    if sinks is not None:  # one more key and value, both zero, whose score is the sink
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        bias = torch.where(mask, q.new_zeros(()), -torch.inf).expand(*q.shape[:3], -1)
        mask = torch.cat([bias, sinks[:, None, None].expand(*q.shape[:3], 1)], dim=-1)
    mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return _take(mixed.transpose(1, 2).flatten(0, 1), places)


def _take(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], with a gradient that is summed in a fixed order."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _convolution(positions: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    total = x.new_zeros(()) if bias is None else bias
    for back, tap in enumerate(taps.flip(0)):
        total = total + x.roll(back, 0) * (positions >= back)[:, None] * tap
    return F.silu(total)


def _scan(tree: PrefixTree, delta: bool, queries: Tensor, keys: Tensor, *rest: Tensor) -> Tensor:
    def steps(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        results = []
        for q, k, v, decay, rate in zip(*(x.unbind(1) for x in inputs), strict=True):
            state = state * decay[..., None, None]
            news = v - (k[..., None, :] @ state)[..., 0, :] if delta else v
            state = state + k[..., None] * (rate[..., None] * news)[..., None, :]
            results.append((q[..., None, :] @ state)[..., 0, :])
        return state, torch.stack(results, dim=1)

    (own, places), (_, heads, size) = tree.grid, rest[0].shape
    queries, keys = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (queries, keys))
    state, results = keys.new_zeros(len(own), heads, keys.shape[2], size), []
    for run in own.split(_SCAN_STEPS, dim=1):
        inputs = (_take(x, run) for x in (queries, keys, *rest))
        state, result = checkpoint(steps, state, *inputs, use_reentrant=False)
        results.append(result)
    return _take(torch.cat(results, dim=1).flatten(0, 1), places)
