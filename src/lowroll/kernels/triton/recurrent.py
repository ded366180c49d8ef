"""Layers that carry a state along each sequence. A program takes one sequence, token by token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.interface import PagedBatch
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numbers import program, sigmoid
from lowroll.kernels.triton.rowwise import aligned
from lowroll.kernels.triton.runtime import ceil_div, power_of_two

_CHANNELS, _VALUES = 256, 32


def _spans(batch: PagedBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's tokens begin, their positions, and each sequence's row of states."""
    sequences = torch.arange(len(batch.states) + 1, device=batch.states.device)
    bounds = torch.searchsorted(batch.sequences.contiguous(), sequences)
    return bounds, aligned(batch.positions), aligned(batch.states)


@triton.jit
def _window(
    x: tl.tensor,
    state: tl.tensor,
    sources: tl.tensor,
    span: tl.tuple,
    there: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """The inputs of these tokens: from this step, from the state before it, or zero before that."""
    origin, first, end = span
    fresh = tl.load(x + sources * width, (first <= sources) & (sources < end) & there, 0.0)
    older = (origin <= sources) & (sources < first) & there
    return fresh + tl.load(state + (sources - first) * width, older, 0.0)


@triton.jit
def _convolve(
    out: tl.tensor,
    x: tl.tensor,
    all_taps: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    bounds: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    count: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    sequence, channels = program(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    first, end = tl.load(bounds + sequence), tl.load(bounds + sequence + 1)
    taps, there = tl.arange(0, TAPS)[:, None], channels < width
    weights = tl.load(all_taps + taps * width + channels, (taps < count) & there, 0.0)
    state_end = states + (tl.load(rows + sequence) + 1) * ((count - 1) * width) + channels
    origin, back = first - tl.load(positions + first), taps - (count - 1)
    for token in range(first, end):
        span = (origin, first, token + 1)
        total = tl.sum(
            _window(x + channels, state_end, token + back, span, there, width) * weights, 0
        )
        if bias is not None:
            total += tl.load(bias + channels, there)
        tl.store(out + token * width + channels, total * sigmoid(total), there)
    latest = _window(x + channels, state_end, end + back, (origin, first, end), there, width)
    tl.debug_barrier()  # other threads read the rows that this one overwrites
    tl.store(state_end + back * width, latest, (back < 0) & there)


def convolve(
    x: Tensor, taps: Tensor, bias: Tensor | None, states: Tensor, batch: PagedBatch
) -> Tensor:
    out, (count, width) = x.new_empty(x.shape), taps.shape
    runtime.launch(
        _convolve,
        (len(batch.states), ceil_div(width, _CHANNELS)),
        *(out, aligned(x), aligned(taps), None if bias is None else aligned(bias), states),
        *(*_spans(batch), width, count, power_of_two(count), _CHANNELS),
    )
    return out


@triton.jit
def _scan(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    bounds: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    DELTA: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The state's columns never mix, so each program keeps a few of one head's in registers."""
    sequence, head = program(0), tl.program_id(1)
    first, end = tl.load(bounds + sequence), tl.load(bounds + sequence + 1)
    down, across = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    home = states + ((tl.load(rows + sequence) * heads + head) * key_size + down) * size + across
    inside = (down < key_size) & (across < size)
    state = tl.where(tl.load(positions + first) > 0, tl.load(home, inside, 0.0), 0.0)
    for token in range(first, end):
        own = token * heads + head
        shared = (token * key_heads + head // (heads // key_heads)) * key_size + down
        key = tl.load(keys + shared, down < key_size, 0.0)
        state *= tl.load(decays + own)
        news = tl.load(values + own * size + across, across < size, 0.0)
        if DELTA:
            news -= tl.sum(state * key, 0)
        state += key * (tl.load(rates + own) * news)[None, :]
        result = tl.sum(state * tl.load(queries + shared, down < key_size, 0.0), 0)
        tl.store(out + own * size + across, result, across < size)
    tl.store(home, state, inside)


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: tuple[Tensor, Tensor],
    delta: bool,
    states: Tensor,
    batch: PagedBatch,
) -> Tensor:
    out, (_, heads, size) = values.new_empty(values.shape), values.shape
    runtime.launch(
        _scan,
        (len(batch.states), heads, ceil_div(size, _VALUES)),
        *(out, *map(aligned, (queries, keys, values, *gates)), states, *_spans(batch)),
        *(*keys.shape[1:], heads, size, delta, power_of_two(keys.shape[2]), _VALUES),
    )
    return out
