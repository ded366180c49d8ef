"""The gradients of attention over a prefix tree, a tile of scores at a time, as in FlashAttention.

One kernel owns a tile of queries and walks the keys that they see. It also finds each query's
log-sum-exp, which the forward pass does not keep. The other owns a tile of keys and walks their
subtrees. So each sum has one owner. Operands are BF16, and keys and values are as the cache held
them, without its scales.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.gradients import TreeAttention
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import (
    E4M3,
    INFINITY,
    LOG2_E,
    LOWEST,
    decode,
    dot,
    encode,
    narrow,
    wait_for,
    widen,
)
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64, power_of_two

_RUN = tl.constexpr(1024)
# By the padded size of a head: the tokens that a program owns, those of a step, and its warps.
_TILES = {64: (64, 64, 4), 128: (128, 64, 8), 256: (64, 16, 8)}
_SMALL_TILES = {64: (64, 32, 4), 128: (64, 16, 4), 256: (32, 16, 8)}  # for GPUs without wgmma


@triton.jit(do_not_specialize=["count"])
def _round_to_fp8(out: tl.tensor, x: tl.tensor, count: tl.tensor, scale: tl.tensor) -> None:
    offsets = arange64(pid64(0) * _RUN, _RUN)
    values = tl.load(x + offsets, offsets < count, 0.0)
    codes = encode(tl.div_rn(values, tl.zeros_like(values) + scale), E4M3)
    tl.store(out + offsets, narrow(decode(codes, E4M3), out.dtype.element_ty), offsets < count)


@triton.jit
def _head(
    x: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers to one head of some tokens in [count, heads, size], and their mask."""
    channels = tl.arange(0, SIZE)[None, :]
    pointers = x + head * size + tokens.to(tl.int64)[:, None] * (heads * size) + channels
    return pointers, (tokens < count)[:, None] & (channels < size)


@triton.jit
def _load_head(
    x: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    pointers, mask = _head(x, tokens, count, head, heads, size, SIZE)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _load_index(x: tl.tensor, tokens: tl.tensor, count: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.load(x + tokens, tokens < count, other).to(tl.int32)


@triton.jit
def _products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Compute a @ b.T."""
    return dot(a, tl.trans(b), tl.zeros((a.shape[0], b.shape[0]), tl.float32))


@triton.jit(do_not_specialize=["count", "longest"])
def _query_grads(
    d_queries: tl.tensor,
    log_totals: tl.tensor,
    mean_grads: tl.tensor,
    operands: tl.tuple,
    output: tl.tensor,
    sinks: tl.tensor,
    paths: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    ends: tl.tensor,
    window_start: tl.tensor,
    count: tl.tensor,
    longest: tl.tensor,
    score_scale: tl.tensor,
    value_scale: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    v_size: tl.constexpr,
    SIZE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write one head's gradient for a tile of queries, and two statistics [heads, T] of each.

    Those are its log-sum-exp in base 2, and the mean of its probabilities' gradients. All that the
    tile sees is the path to its first token, and then the tile itself.
    """
    queries, keys, values, d_output = operands
    head = tl.program_id(0)
    kv_head = head // (heads // kv_heads)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * OWN  # the longest walks start first
    own = first + tl.arange(0, OWN)
    q = _load_head(queries, own, count, head, heads, size, SIZE)
    dy = _load_head(d_output, own, count, head, heads, v_size, SIZE)
    y = _load_head(output, own, count, head, heads, v_size, SIZE)
    mean_grad = tl.sum(widen(dy) * y, 1) / value_scale
    path = paths + tl.load(sequences + first) * longest
    depth = tl.load(positions + first).to(tl.int32)
    # A query shares the path up to the lowest position among the tile's tokens before it.
    own_positions = _load_index(positions, own, count, 0)
    shared = tl.min(tl.where(own[None, :] <= own[:, None], own_positions[None, :], depth), 1)
    begin = 0
    if window_start is not None:
        starts = _load_index(window_start, own, count, depth)
        begin = tl.min(starts)

    largest = tl.full((OWN,), LOWEST, tl.float32)
    total = tl.zeros((OWN,), tl.float32)
    if sinks is not None:
        largest = tl.maximum(largest, tl.load(sinks + head) * LOG2_E)
        total += 1.0
    acc = tl.zeros((OWN, SIZE), tl.float32)
    for IN_TILE in tl.static_range(2):
        for start in tl.range(
            0 if IN_TILE else begin, OWN if IN_TILE else depth, STEP, num_stages=1 if IN_TILE else 2
        ):
            steps = start + tl.arange(0, STEP)
            if IN_TILE:
                seen = first + steps
                seen_ends = _load_index(ends, seen, count, 0)
                visible = (seen[None, :] <= own[:, None]) & (own[:, None] < seen_ends[None, :])
                steps = _load_index(positions, seen, count, 0)
            else:
                seen = _load_index(path, steps, depth, 0)
                visible = steps[None, :] < shared[:, None]
            if window_start is not None:
                visible &= starts[:, None] <= steps[None, :]
            k = _load_head(keys, seen, count, kv_head, kv_heads, size, SIZE)
            v = _load_head(values, seen, count, kv_head, kv_heads, v_size, SIZE)
            scores = tl.where(visible, _products(q, k) * (score_scale * LOG2_E), -INFINITY)
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            probs = tl.exp2(scores - new_largest[:, None])
            rescale = tl.exp2(largest - new_largest)
            d_scores = probs * (_products(dy, v) - mean_grad[:, None])
            acc = wait_for(dot(narrow(d_scores, keys.dtype.element_ty), k, acc * rescale[:, None]))
            largest = new_largest
            total = total * rescale + tl.sum(probs, 1)

    total = tl.where(own < count, total, 1.0)
    pointers, mask = _head(d_queries, own, count, head, heads, size, SIZE)
    tl.store(pointers, acc * (score_scale * value_scale / total)[:, None], mask)
    tl.store(log_totals + pid64(0) * count + own, largest + tl.log2(total), own < count)
    tl.store(mean_grads + pid64(0) * count + own, mean_grad, own < count)


@triton.jit
def _window_end(
    window_start: tl.tensor, position: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Return the token after the last one below `end` whose window reaches back to `position`."""
    found = tl.zeros((_RUN,), tl.int32)
    for start in range(first, end, _RUN):
        tokens = start + tl.arange(0, _RUN)
        reaches = _load_index(window_start, tokens, end, position + 1) <= position
        found = tl.where(reaches, tokens + 1, found)
    return tl.max(found)


@triton.jit(do_not_specialize=["count"])
def _key_value_grads(
    d_keys: tl.tensor,
    d_values: tl.tensor,
    log_totals: tl.tensor,
    mean_grads: tl.tensor,
    operands: tl.tuple,
    positions: tl.tensor,
    ends: tl.tensor,
    window_start: tl.tensor,
    count: tl.tensor,
    score_scale: tl.tensor,
    key_grad_scale: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    v_size: tl.constexpr,
    SIZE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write what one head of the queries adds to the gradients of a tile of keys and values."""
    queries, keys, values, d_output = operands
    head = tl.program_id(0)
    kv_head = head // (heads // kv_heads)
    first = tl.program_id(1) * OWN
    own = first + tl.arange(0, OWN)
    k = _load_head(keys, own, count, kv_head, kv_heads, size, SIZE)
    v = _load_head(values, own, count, kv_head, kv_heads, v_size, SIZE)
    own_ends = _load_index(ends, own, count, 0)
    end = tl.max(own_ends)
    if window_start is not None:
        own_positions = _load_index(positions, own, count, 0)
        end = _window_end(window_start, tl.max(own_positions), first, end)

    dk = tl.zeros((OWN, SIZE), tl.float32)
    dv = tl.zeros((OWN, SIZE), tl.float32)
    for start in range(first, end, STEP):
        tokens = start + tl.arange(0, STEP)
        q = _load_head(queries, tokens, count, head, heads, size, SIZE)
        dy = _load_head(d_output, tokens, count, head, heads, v_size, SIZE)
        log_total = tl.load(log_totals + pid64(0) * count + tokens, tokens < count, 0.0)
        mean_grad = tl.load(mean_grads + pid64(0) * count + tokens, tokens < count, 0.0)
        visible = (own[:, None] <= tokens[None, :]) & (tokens[None, :] < own_ends[:, None])
        if window_start is not None:
            visible &= (
                _load_index(window_start, tokens, count, 0)[None, :] <= own_positions[:, None]
            )
        scores = _products(k, q) * (score_scale * LOG2_E) - log_total[None, :]
        probs = tl.exp2(tl.where(visible, scores, -INFINITY))
        d_scores = probs * (_products(v, dy) - mean_grad[None, :])
        dv = wait_for(dot(narrow(probs, d_output.dtype.element_ty), dy, dv))
        dk = wait_for(dot(narrow(d_scores, queries.dtype.element_ty), q, dk))

    pointers, mask = _head(d_keys, own, count, head, heads, size, SIZE)
    tl.store(pointers, dk * key_grad_scale, mask)
    v_pointers, v_mask = _head(d_values, own, count, head, heads, v_size, SIZE)
    tl.store(v_pointers, dv, v_mask)


def _operand(x: Tensor) -> Tensor:
    return x.to(torch.bfloat16, memory_format=torch.contiguous_format)


def _as_stored(x: Tensor, kv_dtype: torch.dtype, scale: float) -> Tensor:
    """Round keys or values as the cache does, and leave them divided by its scale."""
    if kv_dtype is not torch.uint8:
        assert scale == 1
        return _operand(x)
    out = x.new_empty(x.shape, dtype=torch.bfloat16)
    grid = (ceil_div(x.numel(), _RUN.value),)
    runtime.launch(_round_to_fp8, grid, out, x.contiguous(), x.numel(), scale)
    return out


def supports_attention(kv_dtype: torch.dtype, head_dim: int) -> bool:
    return kv_dtype is not torch.float32 and head_dim <= max(_TILES)


def attention(
    tree: TreeAttention,
    dy: Tensor,
    output: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    count, heads, size = queries.shape
    _, kv_heads, v_size = values.shape
    key_scale, value_scale = map(float, tree.kv_scales)
    keys = _as_stored(keys, tree.kv_dtype, key_scale)
    values = _as_stored(values, tree.kv_dtype, value_scale)
    operands = _operand(queries), keys, values, _operand(dy)
    padded = power_of_two(size, least=min(_TILES))
    tiles = _TILES if runtime.capability(queries.device) == 90 else _SMALL_TILES
    own, step, warps = tiles[padded]
    grid = heads, ceil_div(count, own)
    sizes = heads, kv_heads, size, v_size, padded, own, step
    options: dict[str, Any] = {"num_warps": warps, "num_stages": 2}
    window_start = None if tree.window_start is None else tree.window_start.contiguous()
    masking = tree.batch.positions, tree.ends, window_start
    score_scale = tree.scale * key_scale

    d_queries = queries.new_empty(queries.shape)
    log_totals, mean_grads = queries.new_empty(2, heads, count)
    shared = log_totals, mean_grads, operands
    sinks = None if sinks is None else sinks.contiguous()
    tensors = *shared, output.contiguous(), sinks, tree.paths, tree.batch.sequences, *masking
    scalars = count, tree.paths.shape[1], score_scale, value_scale
    runtime.launch(_query_grads, grid, d_queries, *tensors, *scalars, *sizes, **options)

    # Each head of the queries has programs of its own, as a few KV heads would not fill a GPU.
    shape = count, kv_heads, heads // kv_heads
    by_head = queries.new_empty(*shape, size), queries.new_empty(*shape, v_size)
    scales = score_scale, tree.scale * value_scale
    arguments = *by_head, *shared, *masking, count, *scales, *sizes
    runtime.launch(_key_value_grads, grid, *arguments, **options)
    d_sinks = None
    if sinks is not None:
        probs = (sinks[:, None] * LOG2_E.value - log_totals).exp2()
        d_sinks = (probs * mean_grads).sum(1) * -value_scale
    return d_queries, by_head[0].sum(2), by_head[1].sum(2), d_sinks
