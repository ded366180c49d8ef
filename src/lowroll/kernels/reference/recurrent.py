"""Layers that carry a state along each sequence, one token at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lowroll.kernels.interface import PagedBatch


def _steps(batch: PagedBatch, states: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each token with its sequence's state, which is cleared at position 0."""
    for token, sequence in enumerate(batch.sequences):
        state = states[batch.states[sequence]]
        yield token, state.zero_() if batch.positions[token] == 0 else state


def convolve(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    states: Tensor,
    batch: PagedBatch,
    silu: bool = True,
) -> Tensor:
    out = torch.empty_like(x)
    for token, state in _steps(batch, states):
        window = torch.cat([state, x[token, None]])
        total = (window.double() * taps).sum(0) + (0 if bias is None else bias)
        out[token] = F.silu(total) if silu else total
        state.copy_(window[1:])
    return out


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: tuple[Tensor, Tensor],
    delta: bool,
    states: Tensor,
    batch: PagedBatch,
) -> Tensor:
    out = torch.empty_like(values)
    decays, rates = gates
    group = values.shape[1] // keys.shape[1]
    queries, keys = (x.double().repeat_interleave(group, dim=1) for x in (queries, keys))
    for token, state in _steps(batch, states):
        key = keys[token, :, :, None]
        decayed = state.double() * decays[token, :, None, None]
        update = values[token] - (decayed * key).sum(1) * delta
        state.copy_(decayed + key * (rates[token, :, None] * update)[:, None])
        out[token] = (state * queries[token, :, :, None]).sum(1)
    return out
