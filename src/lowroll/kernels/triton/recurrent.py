"""Layers that carry a state along each sequence. A program takes one sequence, token by token."""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels import cases
from lowroll.kernels.interface import PagedBatch
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import sigmoid
from lowroll.kernels.triton.rowwise import aligned
from lowroll.kernels.triton.runtime import ceil_div, pid64, power_of_two
from lowroll.kernels.triton.selftest import checked

_CHANNELS, _VALUES = 256, 32


def _spans(batch: PagedBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sequence's first token, the tokens' positions, and the rows of the states."""
    return batch.starts, aligned(batch.positions), aligned(batch.states)


@triton.jit
def _window(
    x: tl.tensor,
    state: tl.tensor,
    sources: tl.tensor,
    span: tl.tuple,
    valid: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """Load these tokens' inputs: from this step, from the state before it, or zero before that."""
    origin, first, end = span
    fresh = tl.load(x + sources * width, (first <= sources) & (sources < end) & valid, 0.0)
    older = (origin <= sources) & (sources < first) & valid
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
    SILU: tl.constexpr,
) -> None:
    """Convolve some channels of one sequence, and bring its state up to date."""
    sequence = pid64(0)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    first, end = tl.load(bounds + sequence), tl.load(bounds + sequence + 1)
    taps = tl.arange(0, TAPS)[:, None]
    valid = channels < width
    weights = tl.load(all_taps + taps * width + channels, (taps < count) & valid, 0.0)
    state_end = states + (tl.load(rows + sequence) + 1) * ((count - 1) * width) + channels
    origin = first - tl.load(positions + first)
    back = taps - (count - 1)
    for token in range(first, end):
        span = (origin, first, token + 1)
        window = _window(x + channels, state_end, token + back, span, valid, width)
        total = tl.sum(window * weights, 0)
        if bias is not None:
            total += tl.load(bias + channels, valid)
        tl.store(out + token * width + channels, total * sigmoid(total) if SILU else total, valid)
    latest = _window(x + channels, state_end, end + back, (origin, first, end), valid, width)
    tl.debug_barrier()  # other threads read the rows that this one overwrites
    tl.store(state_end + back * width, latest, (back < 0) & valid)


@checked(
    cases.convolve_case,
    lambda x, taps, bias, states, batch, silu=True: (*taps.shape, bias is not None, silu),
)
def convolve(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    states: Tensor,
    batch: PagedBatch,
    silu: bool = True,
) -> Tensor:
    out = x.new_empty(x.shape)
    count, width = taps.shape
    grid = len(batch.states), ceil_div(width, _CHANNELS)
    inputs = aligned(x), aligned(taps), None if bias is None else aligned(bias)
    sizes = width, count, power_of_two(count), _CHANNELS
    runtime.launch(_convolve, grid, out, *inputs, states, *_spans(batch), *sizes, silu)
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
    """Run the recurrence on a few columns of one head's state, which stay in registers."""
    sequence, head = pid64(0), tl.program_id(1)
    first, end = tl.load(bounds + sequence), tl.load(bounds + sequence + 1)
    down, across = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    matrix = tl.load(rows + sequence) * heads + head
    pointers = states + (matrix * key_size + down) * size + across
    mask = (down < key_size) & (across < size)
    state = tl.where(tl.load(positions + first) > 0, tl.load(pointers, mask, 0.0), 0.0)
    for token in range(first, end):
        own = token * heads + head
        shared = (token * key_heads + head // (heads // key_heads)) * key_size + down
        key = tl.load(keys + shared, down < key_size, 0.0)
        state *= tl.load(decays + own)
        update = tl.load(values + own * size + across, across < size, 0.0)
        if DELTA:
            update -= tl.sum(state * key, 0)
        state += key * (tl.load(rates + own) * update)[None, :]
        result = tl.sum(state * tl.load(queries + shared, down < key_size, 0.0), 0)
        tl.store(out + own * size + across, result, across < size)
    tl.store(pointers, state, mask)


@checked(cases.scan_case, lambda q, k, v, gates, delta, *_: (k.shape[1:], v.shape[1:], delta))
def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: tuple[Tensor, Tensor],
    delta: bool,
    states: Tensor,
    batch: PagedBatch,
) -> Tensor:
    out = values.new_empty(values.shape)
    _, heads, size = values.shape
    grid = len(batch.states), heads, ceil_div(size, _VALUES)
    inputs = map(aligned, (queries, keys, values, *gates))
    constants = *keys.shape[1:], heads, size, delta, power_of_two(keys.shape[2]), _VALUES
    runtime.launch(_scan, grid, out, *inputs, states, *_spans(batch), *constants)
    return out
