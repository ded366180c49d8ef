"""Writing to the KV cache. A page is [PAGE_SIZE, key or value, kv_heads, D], or keys alone."""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.interface import LayerCache
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import E4M3, encode, narrow
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64

_RUN = 512


@triton.jit
def _store(target: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    """Divide by the cache's scale, and store in its type."""
    values = tl.div_rn(values, tl.zeros_like(values) + scale)
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, encode(values, E4M3), mask)
    else:
        tl.store(target, narrow(values, target.dtype.element_ty), mask)


@triton.jit
def _write_kv(
    pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    width: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token = pid64(0)
    columns = arange64(pid64(1) * RUN, RUN)
    source = token * width + columns
    mask = columns < width
    target = pages + tl.load(slots + token) * (width if values is None else 2 * width) + columns
    _store(target, tl.load(keys + source, mask, 0.0), key_scale, mask)
    if values is not None:
        _store(target + width, tl.load(values + source, mask, 0.0), value_scale, mask)


def write_kv(cache: LayerCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    width = keys.shape[1] * keys.shape[2]
    inputs = keys.contiguous(), None if cache.latent else values.contiguous(), slots.contiguous()
    grid = len(keys), ceil_div(width, _RUN)
    runtime.launch(_write_kv, grid, cache.pages, *inputs, *map(float, cache.scales), width, _RUN)
