"""The inner loops of every matrix product: rows of input times one block of weights.

Each output is one chain of fused multiply-adds along K within a block of DEPTH inputs, and then
one more that adds the scaled block to the running total. The shape of a tile decides only which
chains run side by side, so no output's bits depend on how many rows there are.
"""

from functools import partial

from llvmlite import ir
from numba import types

from lowroll.kernels.cpu.emit import F32, I8, I16, I64, LANES, Value, call_apart, operation
from lowroll.kernels.cpu.encodings import BF16, E4M3, ENCODINGS, FP16, FP32, e4m3_to_fp16
from lowroll.kernels.cpu.simd import fma, load_as, prefetch, splat_at

STRIP = 64
"""Outputs whose weights are stored side by side, as [K, STRIP]."""
DEPTH = 128
"""Inputs that share a scale."""

# Vectors across a tile, by its rows: enough chains to hide the latency of a multiply-add, and few
# enough to stay within AVX2's 16 registers.
_VECTORS = {1: 4, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1}
_TALLEST = max(_VECTORS)
# Up to this many rows decode E4M3 in registers. For more it pays to widen the block to fp16 first,
# which then loads as fp32 without taking issue slots from the multiply-adds.
_FEW = 2
CACHE_LINE = 64


def _emit_tile(
    encoding: int,
    block: Value,
    depth: Value,
    scale: Value,
    out: Value,
    ahead: Value,
    pace: Value,
    *rows: Value,
) -> None:
    """out += scale × rows @ block, prefetching from `ahead` at `pace` bytes a step."""
    vectors = _VECTORS[len(rows)]
    width = vectors * LANES
    lines = -(-width * ENCODINGS[encoding].size // CACHE_LINE)
    with depth.like(STRIP // width).times() as part:
        chains = [[out.constant(F32, 0).variable() for _ in range(vectors)] for _ in rows]
        with depth.times() as k:
            for line in range(lines):
                prefetch(ahead.at((part * DEPTH + k) * pace * vectors + line * CACHE_LINE, I8))
            start = k * STRIP + part * width
            columns = [load_as(encoding, block, start + v * LANES) for v in range(vectors)]
            for row, row_chains in zip(rows, chains, strict=True):
                x = splat_at(row, k)
                for chain, column in zip(row_chains, columns, strict=True):
                    chain.set(fma(x, column, chain.get()))
        for r, row_chains in enumerate(chains):
            for v, chain in enumerate(row_chains):
                index = part * width + (r * STRIP + v * LANES)
                total = fma(chain.get(), scale.broadcast(), load_as(FP32, out, index))
                out.at(index, F32).write(total)


def _emit_widening(codes: Value, depth: Value, halves: Value) -> None:
    with (depth * (STRIP // LANES)).times() as vector:
        chunk = codes.at(vector * LANES, I8).read(ir.VectorType(I8, LANES))
        halves.at(vector * LANES, I16).write(e4m3_to_fp16(chunk))


@operation(types.none)
def multiply_block(
    x: Value,
    starts: Value,
    count: Value,
    k: Value,
    depth: Value,
    encoding: Value,
    weights: Value,
    offset: Value,
    following: Value,
    scale: Value,
    scratch: Value,
    out: Value,
) -> None:
    """out[r, :] += scale × x[starts[r] + k :][:depth] @ block, for each r below `count`.

    The block is [depth, STRIP] and begins at element `offset` of `weights`. `out` is
    [count, STRIP], and `scratch` has room for a block in fp16. While the block is multiplied, the
    one at element `following` is fetched at an even pace.
    """

    def multiply(stored: int, read_as: int, heights: range) -> None:
        kind = ENCODINGS[stored]
        block = weights.at(offset, kind.element)
        ahead = weights.at(following, kind.element)
        if read_as != stored:
            call_apart("widen", _emit_widening, block, depth, scratch)
            block = scratch.at(0, I16)
        tiles = (count + (_TALLEST - 1)) / _TALLEST
        pace = (tiles + (LANES * kind.size - 1)) / tiles
        done = count.like(0).variable()
        with tiles.times() as tile:
            first = done.get()
            height = (count - first) / (tiles - tile)
            share = ahead.at(tile * pace * (DEPTH * STRIP // LANES), I8)
            for rows in heights:
                with height.equals(rows).when():
                    at = [x.at(starts.at(first + r, I64).read(I64) + k, F32) for r in range(rows)]
                    arguments = (block, depth, scale, out.at(first * STRIP, F32), share, pace, *at)
                    call_apart(f"tile.{read_as}.{rows}", partial(_emit_tile, read_as), *arguments)
            done.set(first + height)

    for plain in (FP32, BF16):
        with encoding.equals(plain).when():
            multiply(plain, plain, range(1, _TALLEST + 1))
    with (encoding.equals(E4M3) & (count < _FEW + 1)).when():
        multiply(E4M3, E4M3, range(1, _FEW + 1))
    with (encoding.equals(E4M3) & (count > _FEW)).when():
        multiply(E4M3, FP16, range(_FEW + 1, _TALLEST + 1))
