"""The inner loops of every matrix product: rows of input times one block of weights.

Each output is one chain of fused multiply-adds along K within a group of inputs that share a scale,
and then one more that adds the scaled chain to the running total. The shape of a tile decides only
which chains run side by side, so no output's bits depend on how many rows there are.
"""

from collections.abc import Iterator
from functools import partial

from llvmlite import ir
from numba import types

from lowroll.kernels.cpu.emit import (
    F32,
    I8,
    I16,
    I64,
    LANES,
    Value,
    Variable,
    call_apart,
    operation,
)
from lowroll.kernels.cpu.encodings import (
    BF16,
    E2M1,
    E4M3,
    ENCODINGS,
    FP16,
    FP32,
    e2m1_by_table,
    e4m3_evens_and_odds,
)
from lowroll.kernels.cpu.simd import fma, load_as, prefetch, splat_at

STRIP = 64
"""Outputs whose weights are stored side by side, as [K, STRIP]."""
DEPTH = 128
"""Inputs in a block, and the most that a chain runs over."""

CACHE_LINE = 64

# Vectors across a tile of 1, 2, ... rows: enough chains to hide the latency of a multiply-add, and
# few enough to stay in registers. AVX2 has room for 8 vectors, and AVX-512 for 32.
_NARROW, _WIDE = (4, 2, 1, 1, 1, 1), (4, 4, 4, 4, 4, 4)
_TALLEST = len(_NARROW)
# Up to so many rows decode codes in registers, in tiles of at most so many. For more it pays to
# widen the block to fp16 first, which then loads as fp32 without taking registers and issue slots
# from the multiply-adds.
_FEW_IF_NARROW, _FEW_IF_WIDE = (2, 2), (8, 4)


def _is_wide(value: Value) -> bool:
    *_, features = value.context.codegen().magic_tuple()
    return "+avx512bw" in features


def _columns(encoding: int, at: Value, vectors: int) -> Iterator[list[Value]]:
    """For each vector of outputs, the weights of the inputs that are stored together."""
    kind, is_wide = ENCODINGS[encoding], _is_wide(at)
    for left in range(0, vectors * LANES, LANES):
        here = at.at(left, kind.element)
        if encoding != E4M3:
            stored = here.read(ir.VectorType(kind.element, LANES))
            yield (e2m1_by_table if is_wide and encoding == E2M1 else kind.decode_all)(stored)
        elif not is_wide:
            even, odd = e4m3_evens_and_odds(here, LANES // 2)
            yield [even.shuffle(list(range(LANES)), odd)]
        elif left % (2 * LANES) == 0:
            yield from ([each] for each in e4m3_evens_and_odds(here, LANES))


def _in_order(encoding: int, chains: list[Variable], v: int) -> Value:
    """One vector of outputs, from the lanes that `_columns` put them in."""
    own = chains[v].get()
    if encoding != E4M3:
        return own
    if not _is_wide(own):
        return own.shuffle([lane // 2 + lane % 2 * LANES // 2 for lane in range(LANES)])
    lanes = [(v % 2 * LANES + lane) // 2 + lane % 2 * LANES for lane in range(LANES)]
    return chains[v & ~1].get().shuffle(lanes, chains[v | 1].get())


def _emit_tile(
    encoding: int,
    block: Value,
    groups: Value,
    group: Value,
    scales: Value,
    out: Value,
    ahead: Value,
    pace: Value,
    *rows: Value,
) -> None:
    """out += rows @ (scales × block), prefetching from `ahead` at `pace` bytes an input."""
    kind, vectors = ENCODINGS[encoding], (_WIDE if _is_wide(out) else _NARROW)[len(rows) - 1]
    width, steps = vectors * LANES, group / kind.together
    lines = -(-width * kind.together * kind.bits // 8 // CACHE_LINE)
    with group.like(STRIP // width).times() as part, groups.times() as g:
        chains = [[out.constant(F32, 0).variable() for _ in range(vectors)] for _ in rows]
        with steps.times() as i:
            step = g * steps + i
            k = step * kind.together
            for line in range(lines):
                prefetch(ahead.at((part * DEPTH + k) * pace * vectors + line * CACHE_LINE, I8))
            at = block.at(step * STRIP + part * width, kind.element)
            for v, columns in enumerate(_columns(encoding, at, vectors)):
                for j, column in enumerate(columns):
                    for row, row_chains in zip(rows, chains, strict=True):
                        row_chains[v].set(fma(splat_at(row, k + j), column, row_chains[v].get()))
        for v in range(vectors):
            left = part * width + v * LANES
            scale = load_as(FP32, scales, g * STRIP + left)
            for r, row_chains in enumerate(chains):
                chain = _in_order(encoding, row_chains, v)
                total = fma(chain, scale, load_as(FP32, out, left + r * STRIP))
                out.at(left + r * STRIP, F32).write(total)


def _emit_widening(encoding: int, codes: Value, depth: Value, halves: Value) -> None:
    kind = ENCODINGS[encoding]
    assert kind.to_fp16
    with (depth / kind.together).times() as step:
        for left in range(0, STRIP, LANES):
            stored = codes.at(step * STRIP + left, I8).read(ir.VectorType(I8, LANES))
            for j, wide in enumerate(kind.to_fp16(stored)):
                halves.at((step * kind.together + j) * STRIP + left, I16).write(wide)


@operation(types.none)
def multiply_block(
    x: Value,
    starts: Value,
    count: Value,
    k: Value,
    depth: Value,
    group: Value,
    encoding: Value,
    weights: Value,
    offset: Value,
    following: Value,
    scales: Value,
    halves: Value,
    out: Value,
) -> None:
    """out[r, :] += x[starts[r] + k :][:depth] @ (scales × block), for each r below `count`.

    The block is [depth, STRIP] and begins at value number `offset` of `weights`; `scales` is
    [depth / group, STRIP]. `out` is [count, STRIP], and `halves` has room for a block in fp16.
    While the block is multiplied, the one at the address `following` is fetched at an even pace.
    """

    def multiply(stored: int, read_as: int, heights: range) -> None:
        kind = ENCODINGS[stored]
        block = weights.at(offset / kind.together, kind.element)
        ahead = following.wrap(following.builder.inttoptr(following.ir, I8.as_pointer()))
        if read_as != stored:
            call_apart(f"widen.{stored}", partial(_emit_widening, stored), block, depth, halves)
            block = halves.at(0, I16)
        tiles = (count + (heights[-1] - 1)) / heights[-1]
        pace = (tiles + (LANES * kind.bits // 8 - 1)) / tiles
        done = count.like(0).variable()
        with tiles.times() as tile:
            first = done.get()
            height = (count - first) / (tiles - tile)
            share = ahead.at(tile * pace * (DEPTH * STRIP // LANES), I8)
            common = (block, depth / group, group, scales, out.at(first * STRIP, F32), share, pace)
            for rows in heights:
                with height.equals(rows).when():
                    at = [x.at(starts.at(first + r, I64).read(I64) + k, F32) for r in range(rows)]
                    call_apart(f"tile.{read_as}.{rows}", partial(_emit_tile, read_as), *common, *at)
            done.set(first + height)

    for plain in (FP32, BF16):
        with encoding.equals(plain).when():
            multiply(plain, plain, range(1, _TALLEST + 1))
    few, height = _FEW_IF_WIDE if _is_wide(out) else _FEW_IF_NARROW
    for coded in (E4M3, E2M1):
        with (encoding.equals(coded) & (count < few + 1)).when():
            multiply(coded, coded, range(1, height + 1))
        with (encoding.equals(coded) & (count > few)).when():
            multiply(coded, FP16, range(_TALLEST // 2, _TALLEST + 1))
