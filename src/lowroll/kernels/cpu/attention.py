"""Causal attention over a paged KV cache.

For each KV head a page holds keys as [D, PAGE], so that one vector scores a whole page, and then
values as [PAGE, D], in BF16, fp32 or E4M3. Each query walks its own context from the start, in
prefill as in decode.
"""

import numpy as np
import torch
from numba import types
from torch import Tensor

from lowroll.formats import Element
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I8, I16, LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import BF16, E4M3, E4M3_DECODED, FP32, encode, encode_bf16
from lowroll.kernels.cpu.jit import Array, array, helper, optional, parallel
from lowroll.kernels.interface import PAGE, Cache, PagedBatch

assert PAGE == LANES
# Two heads meet two vectors at a time, which makes enough independent chains. A last odd head or
# page is simply done twice, and D is padded to this.
_STEP = 2 * LANES
_NO_SINK = np.float32(-np.inf)
_ENCODINGS = {I8: E4M3, I16: BF16, F32: FP32}


def page_shape(kv_heads: int, head_dim: int) -> tuple[int, ...]:
    return (kv_heads, 2, PAGE * -(-head_dim // _STEP) * _STEP)


def pages_of(cache: Cache) -> Array:
    """Numba compiles a kernel anew for each type of array, which is how it knows the encoding."""
    assert cache.pages.is_contiguous()
    pages = cache.pages
    return (pages.view(torch.int16) if pages.dtype == torch.bfloat16 else pages).numpy()


@operation(types.none)
def _fetch(pages: Value, index: Value) -> None:
    simd.prefetch(pages.at(index, pages.ir.type.pointee))


@operation(VECTOR)
def _load(pages: Value, index: Value) -> Value:
    return simd.load_as(_ENCODINGS[pages.ir.type.pointee], pages, index)


@operation(types.none)
def _store(pages: Value, index: Value, vector: Value, count: Value, stride: Value) -> None:
    if (encoding := _ENCODINGS[pages.ir.type.pointee]) != FP32:
        vector = encode(vector, Element.E4M3) if encoding == E4M3 else encode_bf16(vector)
    simd.scatter(pages, index, vector, count, stride)


@parallel
def store_token(
    token: int, pages: Array, scales: tuple[float, float], keys: Array, values: Array, slots: Array
) -> None:
    _, heads, dim = keys.shape
    size = pages.shape[3]
    page, offset = divmod(slots[token], PAGE)
    for head in range(heads):
        source, target = (token * heads + head) * dim, (page * heads + head) * 2 * size
        for d in range(0, dim, LANES):
            key = simd.load(keys, source + d, dim - d) / simd.splat(scales[0])
            value = simd.load(values, source + d, dim - d) / simd.splat(scales[1])
            _store(pages, target + d * PAGE + offset, key, dim - d, PAGE)
            _store(pages, target + size + offset * (size // PAGE) + d, value, LANES, 1)


def write_kv(cache: Cache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    store_token(len(keys), pages_of(cache), cache.scales, array(keys), array(values), array(slots))


@helper
def _score(
    queries: Array,
    a: int,
    b: int,
    pages: Array,
    origins: Array,
    first: int,
    end: int,
    scale: float,
    scores: Array,
) -> None:
    """scores[0 or 1, t] = scale × (query at `a` or `b`) · key t; -inf outside [first, end)."""
    last, factor = (end - 1) // PAGE, simd.splat(scale)
    for page in range(first // PAGE, last + 1, 2):
        left, right = origins[page], origins[min(page + 1, last)]
        a_left = a_right = b_left = b_right = simd.splat(0.0)
        # Pages are scattered, so the next two are fetched meanwhile, with their values.
        coming, later = origins[min(page + 2, last)], origins[min(page + 3, last)]
        for d in range(queries.shape[2]):
            _fetch(pages, coming + 2 * d * PAGE)
            _fetch(pages, later + 2 * d * PAGE)
            k_left = _load(pages, left + d * PAGE)
            k_right = _load(pages, right + d * PAGE)
            q = simd.splat_at(queries, a + d)
            a_left, a_right = simd.fma(q, k_left, a_left), simd.fma(q, k_right, a_right)
            q = simd.splat_at(queries, b + d)
            b_left, b_right = simd.fma(q, k_left, b_left), simd.fma(q, k_right, b_right)
        for i, dots in enumerate((a_left, a_right, b_left, b_right)):
            t = (page + i % 2) * PAGE
            masked = simd.keep_lanes(dots * factor, first - t, end - t, -np.inf)
            simd.store(scores, i // 2 * scores.shape[1] + t, masked, LANES)


@helper
def _exponentiate(scores: Array, start: int, end: int, sink: np.float32) -> float:
    """Turn whole pages of scores into unnormalized probabilities, and return their sum."""
    largest = simd.splat(sink)
    for t in range(start, end, PAGE):
        largest = simd.maximum(largest, simd.load(scores, t, LANES))
    largest, total = simd.splat(simd.max_lane(largest)), simd.splat(0.0)
    for t in range(start, end, PAGE):
        weights = simd.exp(simd.load(scores, t, LANES) - largest)
        simd.store(scores, t, weights, LANES)
        total = total + weights
    return simd.sum_lanes(total) + simd.max_lane(simd.exp(simd.splat(sink) - largest))


@helper
def _mix(
    scores: Array,
    a: int,
    b: int,
    pages: Array,
    origins: Array,
    first: int,
    end: int,
    scale: float,
    sinks: tuple[np.float32, np.float32],
    out: Array,
) -> None:
    """Write the softmax-weighted sums of the values, times `scale`, to `out` at `a` and `b`."""
    dim, size, second = out.shape[2], pages.shape[3], scores.shape[1]
    start = first // PAGE * PAGE
    a_total = simd.splat(_exponentiate(scores, start, end, sinks[0]) / scale)
    b_total = simd.splat(_exponentiate(scores, second + start, second + end, sinks[1]) / scale)
    for d in range(0, dim, _STEP):
        a_low = a_high = b_low = b_high = simd.splat(0.0)
        for top in range(start, end, PAGE):
            origin = origins[top // PAGE] + size + d
            for t in range(max(first, top), min(end, top + PAGE)):
                at = origin + (t - top) * (size // PAGE)
                low, high = _load(pages, at), _load(pages, at + LANES)
                p = simd.splat_at(scores, t)
                a_low, a_high = simd.fma(p, low, a_low), simd.fma(p, high, a_high)
                p = simd.splat_at(scores, second + t)
                b_low, b_high = simd.fma(p, low, b_low), simd.fma(p, high, b_high)
        simd.store(out, a + d, a_low / a_total, dim - d)
        simd.store(out, b + d, b_low / b_total, dim - d)
        simd.store(out, a + d + LANES, a_high / a_total, dim - d - LANES)
        simd.store(out, b + d + LANES, b_high / b_total, dim - d - LANES)


@parallel
def attend(
    item: int,
    queries: Array,
    pages: Array,
    tables: Array,
    sequences: Array,
    positions: Array,
    scales: tuple[float, float],
    firsts: Array,
    sinks: Array,
    out: Array,
) -> None:
    """One token with one KV head. `firsts` and `sinks` may be empty."""
    tokens, heads, dim = queries.shape
    _, kv_heads, _, size = pages.shape
    group = heads // kv_heads
    # Neighbouring tokens often share pages, so they follow each other within a head.
    kv_head, token = divmod(item, tokens)
    first, end = firsts[token] if len(firsts) else 0, positions[token] + 1
    count = (end + PAGE - 1) // PAGE
    origins, scores = np.empty(count, np.int64), np.empty((2, (count + 1) * PAGE), np.float32)
    for page in range(first // PAGE, count):
        origins[page] = (tables[sequences[token], page] * kv_heads + kv_head) * 2 * size
    for head in range(kv_head * group, (kv_head + 1) * group, 2):
        other = min(head + 1, (kv_head + 1) * group - 1)
        a, b = (token * heads + head) * dim, (token * heads + other) * dim
        own = (sinks[head], sinks[other]) if len(sinks) else (_NO_SINK, _NO_SINK)
        _score(queries, a, b, pages, origins, first, end, scales[0], scores)
        _mix(scores, a, b, pages, origins, first, end, scales[1], own, out)


def attention(
    queries: Tensor,
    cache: Cache,
    batch: PagedBatch,
    scale: float,
    firsts: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    out = np.empty(queries.shape, np.float32)
    keys, values = (each * (E4M3_DECODED if cache.is_fp8 else 1) for each in cache.scales)
    attend(
        len(queries) * cache.pages.shape[1],
        array(queries),
        pages_of(cache),
        array(batch.tables),
        array(batch.sequences),
        array(batch.positions),
        (scale * keys, values),
        np.empty(0, np.int64) if firsts is None else array(firsts),
        optional(sinks),
        out,
    )
    return torch.from_numpy(out)
