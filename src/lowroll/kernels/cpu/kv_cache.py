"""The layout of the KV cache, and writing to it.

For each KV head a page holds keys as [D, PAGE_SIZE], so that one vector scores a whole page, and
then values as [PAGE_SIZE, D], in BF16, fp32 or E4M3.
"""

import torch
from numba import types
from torch import Tensor

from lowroll.formats import Element
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I8, I16, LANES, Value, operation
from lowroll.kernels.cpu.encodings import BF16, E4M3, FP32, encode, encode_bf16
from lowroll.kernels.cpu.jit import Array, array, parallel
from lowroll.kernels.interface import PAGE_SIZE, LayerCache

assert PAGE_SIZE == LANES
PAIR = 2 * LANES
"""Attention takes two vectors at a time: two pages of keys, or so many channels. D is padded."""


def page_shape(kv_heads: int, head_dim: int, latent: int = 0) -> tuple[int, ...]:
    """Return a page's shape. Keys are transposed and values are not, so a latent is held twice."""
    return (kv_heads, 2, PAGE_SIZE * -(-head_dim // PAIR) * PAIR)


def pages_of(cache: LayerCache) -> Array:
    """View the cache as an array. Numba compiles for each dtype, which tells it the encoding."""
    pages = cache.pages
    assert pages.is_contiguous()
    return (pages.view(torch.int16) if pages.dtype == torch.bfloat16 else pages).numpy()


def encoding_of(pages: Value) -> int:
    return {I8: E4M3, I16: BF16, F32: FP32}[pages.ir.type.pointee]


@operation(types.none)
def _store(pages: Value, index: Value, vector: Value, count: Value, stride: Value) -> None:
    """Encode a vector in the cache's type, and scatter it."""
    if (encoding := encoding_of(pages)) != FP32:
        vector = encode(vector, Element.E4M3) if encoding == E4M3 else encode_bf16(vector)
    simd.scatter(pages, index, vector, count, stride)


@parallel
def store_token(
    token: int, pages: Array, scales: tuple[float, float], keys: Array, values: Array, slots: Array
) -> None:
    """Write one token's keys and values to its slot."""
    _, heads, dim = keys.shape
    size = pages.shape[3]
    page, offset = divmod(slots[token], PAGE_SIZE)
    for head in range(heads):
        source, target = (token * heads + head) * dim, (page * heads + head) * 2 * size
        for d in range(0, dim, LANES):
            key = simd.load(keys, source + d, dim - d) / simd.splat(scales[0])
            value = simd.load(values, source + d, dim - d) / simd.splat(scales[1])
            _store(pages, target + d * PAGE_SIZE + offset, key, dim - d, PAGE_SIZE)
            _store(pages, target + size + offset * (size // PAGE_SIZE) + d, value, LANES, 1)


def write_kv(cache: LayerCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    values = keys if cache.latent else values
    store_token(len(keys), pages_of(cache), cache.scales, array(keys), array(values), array(slots))
