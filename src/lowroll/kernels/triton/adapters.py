"""Low-rank adapters, applied beside the packed weights in two halves.

`shrink` multiplies each pair's input by A, in a launch of its own. `expand` multiplies that by B,
and adds it to a matmul's tile before any bias and activation function. Both read the factors in
fp32 where they lie, so a CUDA graph sees whatever has been copied there.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.interface import LowRank
from lowroll.kernels.triton import runtime, tiles
from lowroll.kernels.triton.numerics import dot, halves, wait_for
from lowroll.kernels.triton.pairs import Dispatch, cut_into_tiles, locate, pairs_at
from lowroll.kernels.triton.runtime import ceil_div

_RANKS = tl.constexpr(16)  # the fewest that the tensor cores take
_TOKENS = 16
# A few tokens are only a few programs, so each warp of those sums its own runs of inputs.
_WARPS, _RUN = tl.constexpr(8), tl.constexpr(32)


class Factor(NamedTuple):
    """A or B, as [E, rank, width] with whole rows."""

    data: Any
    matrix_stride: Any
    rank_stride: Any


class Expansion(NamedTuple):
    """What `expand` adds to a weight's outputs.

    Attributes:
        inner: [pairs, rank], from `shrink`.
        b: the adapter's B.
        rank: a constant.
    """

    inner: Any
    b: Factor
    rank: Any


def _factor(x: Tensor) -> Factor:
    return Factor(x, x.stride(0) if len(x) > 1 else 0, x.stride(1) if x.shape[1] > 1 else 0)


@triton.jit
def either(is_second: tl.tensor, first: Factor, second: Factor) -> Factor:
    """Choose between two factors, where one launch serves several weights."""
    return Factor(
        tl.where(is_second, second.data, first.data),
        tl.where(is_second, second.matrix_stride, first.matrix_stride),
        tl.where(is_second, second.rank_stride, first.rank_stride),
    )


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    outs: tl.tuple,
    factors: tl.tuple,
    scales: tl.tuple,
    x: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    rank: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Compute some ranks of a tile of pairs, for one adapter. Neighbours read the same inputs."""
    BLOCKS: tl.constexpr = (rank + _RANKS - 1) // _RANKS
    tile, which = tl.program_id(0) // (BLOCKS * len(outs)), tl.program_id(0) // BLOCKS % len(outs)
    matrix, first, end = locate(tile, spans, rows, COUNT, SPAN, TOKENS)
    out, a, scale = outs[0], factors[0], scales[0]
    for index in tl.static_range(1, len(outs)):
        out = tl.where(which == index, outs[index], out)
        scale = tl.where(which == index, scales[index], scale)
        a = either(which == index, a, factors[index])
    if first < end:
        places = first + tl.arange(0, TOKENS)
        pairs = pairs_at(places, matrix, end, order, COUNT).to(tl.int64)
        ranks = tl.program_id(0) % BLOCKS * _RANKS + tl.arange(0, _RANKS)
        columns = tl.arange(0, _WARPS)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
        across, down = columns[:, None, :], columns[:, :, None]
        left = x + (pairs // TOP_K * width)[None, :, None] + across
        right = a.data + matrix.to(tl.int64) * a.matrix_stride
        right += (ranks * a.rank_stride)[None, None, :] + down
        has_row, has_rank = (places < end)[None, :, None], (ranks < rank)[None, None, :]
        total = tl.zeros((_WARPS, TOKENS, _RANKS), tl.float32)
        for k in range(0, width, _WARPS * _RUN):
            x_high, x_low = halves(tl.load(left + k, has_row & (across < width - k), 0.0))
            a_high, a_low = halves(tl.load(right + k, has_rank & (down < width - k), 0.0))
            total = dot(x_high, a_high, dot(x_high, a_low, dot(x_low, a_high, total)))
        mask = (places < end)[:, None] & (ranks < rank)
        tl.store(out + pairs[:, None] * rank + ranks, tl.sum(total, 0) * scale, mask)


def shrink(
    x: Tensor, adapters: Sequence[LowRank], dispatch: Dispatch | None
) -> tuple[Expansion, ...]:
    """Multiply [T, K] by the A of some adapters of one shape, and by their scales, in one launch.

    Adapters that share their A, as gate and up do, share the result.
    """
    count, rank, width = adapters[0].a.shape
    keys = [(_place_of(adapter.a), adapter.scale) for adapter in adapters]
    distinct = dict(zip(keys, adapters, strict=True))
    pairs = len(dispatch.order) if dispatch else len(x)
    inner = {key: x.new_empty(pairs, rank, dtype=torch.float32) for key in distinct}
    down, layout = cut_into_tiles(x, count, dispatch, _TOKENS)
    runtime.launch(
        _shrink,
        (down * len(inner) * ceil_div(rank, _RANKS.value),),
        tuple(inner.values()),
        tuple(_factor(adapter.a) for adapter in distinct.values()),
        tuple(float(adapter.scale) for adapter in distinct.values()),
        x.contiguous(),
        width=width,
        rank=rank,
        **layout,
        num_warps=_WARPS.value,
        num_stages=tiles.shrink_stages(x.device),
    )
    each = zip(keys, adapters, strict=True)
    return tuple(Expansion(inner[key], _factor(one.b), tl.constexpr(rank)) for key, one in each)


def _place_of(x: Tensor) -> tuple[int, ...]:
    """Tell views of the same values from others, also on a device that has no addresses."""
    return id(x.untyped_storage()), int(x.storage_offset()), *x.stride()


@triton.jit
def _add_product(
    total: tl.tensor, b: tl.tensor, inner: tl.tensor, OUTPUT_AXIS: tl.constexpr
) -> tl.tensor:
    if OUTPUT_AXIS == 0:
        return dot(tl.trans(b), tl.trans(inner), total)
    else:
        return dot(inner, b, total)


@triton.jit
def expand(
    total: tl.tensor,
    adapter: Expansion,
    matrix: tl.tensor,
    pairs: tl.tensor,
    outputs: tl.tensor,
    height: tl.tensor,
    OUTPUT_AXIS: tl.constexpr,
) -> tl.tensor:
    """Add an adapter's share to a tile, in the same order whichever way round the tile lies."""
    for first in tl.range(0, adapter.rank, _RANKS, num_stages=1):
        ranks = first + tl.arange(0, _RANKS)
        exists = ranks < adapter.rank
        inner = tl.load(adapter.inner + pairs[:, None] * adapter.rank + ranks, exists[None, :], 0.0)
        rows = adapter.b.data + matrix * adapter.b.matrix_stride + ranks * adapter.b.rank_stride
        b = tl.load(rows[:, None] + outputs, exists[:, None] & (outputs < height), 0.0)
        inner_high, inner_low = halves(inner)
        b_high, b_low = halves(b)
        total = _add_product(total, b_low, inner_high, OUTPUT_AXIS)
        total = _add_product(total, b_high, inner_low, OUTPUT_AXIS)
        total = wait_for(_add_product(total, b_high, inner_high, OUTPUT_AXIS))
    return total
