"""A matmul of plain fp32 arrays that lie in the cache, for the kernels of the backward pass."""

import numpy as np

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, LANES, Value, has_avx512
from lowroll.kernels.cpu.encodings import FP32
from lowroll.kernels.cpu.jit import Array, helper, routine
from lowroll.kernels.cpu.routines import read_arguments

_TILE_ROWS = 6


def _emit_matmul(arguments: Value) -> None:
    """Emit c[r, :columns] += Σ a[r × a_row + k × a_step] × b[k, :columns], over k below `depth`."""
    a, a_row, a_step, b, b_row, c, c_row, rows, depth, columns = read_arguments(arguments, 10)
    for rs in simd.tiles(rows, _TILE_ROWS):
        starts = [a.pointer().at(r * a_row, F32) for r in rs]
        for vs in simd.tiles(columns / LANES, 4 if has_avx512(a) else 1):
            places = [[c.pointer().at(r * c_row + v * LANES, F32) for v in vs] for r in rs]
            chains = [[simd.load_as(FP32, at, 0).variable() for at in own] for own in places]
            with depth.times() as k:
                vectors = [simd.load_as(FP32, b.pointer(), k * b_row + v * LANES) for v in vs]
                for start, own in zip(starts, chains, strict=True):
                    value = simd.splat_at(start, k * a_step)
                    for vector, chain in zip(vectors, own, strict=True):
                        chain.set(simd.fma(value, vector, chain.get()))
            for own_places, own in zip(places, chains, strict=True):
                for at, chain in zip(own_places, own, strict=True):
                    at.write(chain.get())


def float_matmul() -> int:
    """Return the routine that adds a @ b to c. `columns` is a multiple of LANES.

    It takes (a, a_row, a_step, b, b_row, c, c_row, rows, depth, columns).
    """
    return routine(_emit_matmul)


@helper
def aligned_zeros(count: int) -> Array:
    """Allocate zeros from the start of a cache line."""
    memory = np.empty(count + 2 * LANES, np.float32)
    out = memory[-np.int64(memory.ctypes.data) // 4 % LANES :]
    clear(out, count)
    return out


@helper
def clear(values: Array, count: int) -> None:
    """Zero so many values, and the rest of the last vector."""
    for c in range(0, count, LANES):
        simd.store(values, c, simd.splat(0.0), LANES)
