"""LoRA beside a matmul: shrinking the input to the adapter's rank, and expanding that onto sums.

Each value is one chain of multiply-adds in a fixed order. A tile decides only which chains run side
by side, and one that lacks rows repeats its last.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I32, I64, LANES, Value, has_avx512, operation
from lowroll.kernels.cpu.jit import Array, helper, routine
from lowroll.kernels.cpu.panels import PANEL
from lowroll.kernels.cpu.routines import call_routine, read_arguments
from lowroll.kernels.cpu.threads import parallel_for
from lowroll.kernels.interface import LowRank

_ROWS_AN_ITEM = 8


class AdapterView(NamedTuple):
    """A `LowRank` as a kernel sees it. With a rank of 0, there is none.

    Attributes:
        shrink, expand: the addresses of the routines.
        a, b: the addresses of the factors. Each has its strides between matrices and between rows.
        scale: the bits of the scale, in fp32.
    """

    rank: int = 0
    shrink: int = 0
    expand: int = 0
    a: int = 0
    a_matrix: int = 0
    a_row: int = 0
    b: int = 0
    b_matrix: int = 0
    b_row: int = 0
    scale: int = 0

    def of_matrix(self, index: int) -> "AdapterView":
        """View the adapter of one matrix of the stack."""
        step = index * np.float32().itemsize
        return self._replace(a=self.a + step * self.a_matrix, b=self.b + step * self.b_matrix)


def adapter_view(adapter: LowRank) -> AdapterView:
    """Describe an adapter by its addresses, which are good for as long as its tensors are."""
    factors = (n for x in (adapter.a, adapter.b) for n in (x.data_ptr(), x.stride(0), x.stride(1)))
    scale = int(np.float32(adapter.scale).view(np.int32))
    routines = routine(_emit_shrink), routine(_emit_expand)
    return AdapterView(adapter.a.shape[1], *routines, *factors, scale)  # type: ignore[call-arg]


def _read(arguments: Value, count: int) -> tuple[Any, list[Value]]:
    """Read an adapter's fields from a routine's arguments, and `count` more numbers."""
    size = len(AdapterView._fields)
    values: Any = read_arguments(arguments, size + count)
    return AdapterView(*values[:size]), values[size:]


def _emit_shrink(arguments: Value) -> None:
    """Emit out[r, j] = scale × x[rows[r]] · a[matrix, j], with a vector's lanes along the input."""
    adapter, (matrix, x, width, rows, count, out) = _read(arguments, 6)
    side = 4 if has_avx512(x) else 2
    a = adapter.a.pointer().at(matrix * adapter.a_matrix, F32)
    scale = adapter.scale.convert("trunc", I32).convert("bitcast", F32)
    for js in simd.tiles(adapter.rank, side):
        factors = [a.at(j * adapter.a_row, F32) for j in js]
        for rs in simd.tiles(count, side):
            inputs = [x.pointer().at(rows.pointer().at(r, I64).read(I64) * width, F32) for r in rs]
            chains = [[x.constant(F32, 0).variable() for _ in js] for _ in rs]
            for first, steps, lanes in (
                (x.like(0), width / LANES, x.like(LANES)),
                (width / LANES * LANES, (width & (LANES - 1)).ceil_div(LANES), width & (LANES - 1)),
            ):
                with steps.times() as i:
                    k = first + i * LANES
                    columns = [simd.load(factor, k, lanes) for factor in factors]
                    for factor in factors:
                        simd.prefetch(factor.at(k + adapter.a_row * side, F32))
                    for start, own in zip(inputs, chains, strict=True):
                        values = simd.load(start, k, lanes)
                        for column, chain in zip(columns, own, strict=True):
                            chain.set(simd.fma(values, column, chain.get()))
            for r, own in zip(rs, chains, strict=True):
                for j, chain in zip(js, own, strict=True):
                    place = out.pointer().at(r * adapter.rank + j, F32)
                    place.write(simd.sum_lanes(chain.get()) * scale)


def _emit_expand(arguments: Value) -> None:
    """Emit sums[r, :] += inner[r] @ one panel of b. Meanwhile, another panel is prefetched."""
    adapter, (outputs, panel, next_panel, inner, count, sums) = _read(arguments, 6)
    side = 4 if has_avx512(inner) else 2
    panels = outputs.ceil_div(PANEL)

    def locate(panel: Value) -> tuple[Value, Value]:
        left = (panel - panel / panels * panels) * PANEL
        return adapter.b.pointer().at(panel / panels * adapter.b_matrix + left, F32), outputs - left

    (b, width), (ahead, _) = locate(panel), locate(next_panel)
    with adapter.rank.times() as j:
        for c in range(0, PANEL, LANES):
            simd.prefetch(ahead.at(j * adapter.b_row + c, F32))
    for rs in simd.tiles(count, side):
        for left in range(0, PANEL, side * LANES):
            cs = range(left, left + side * LANES, LANES)
            places = [[sums.pointer().at(r * PANEL + c, F32) for c in cs] for r in rs]
            chains = [
                [simd.load(at, 0, count.like(LANES)).variable() for at in own] for own in places
            ]
            with adapter.rank.times() as j:
                columns = [simd.load(b, j * adapter.b_row + c, width - c) for c in cs]
                for r, own in zip(rs, chains, strict=True):
                    value = simd.splat_at(inner.pointer(), r * adapter.rank + j)
                    for column, chain in zip(columns, own, strict=True):
                        chain.set(simd.fma(value, column, chain.get()))
            for own_places, own in zip(places, chains, strict=True):
                for at, chain in zip(own_places, own, strict=True):
                    at.write(chain.get())


@operation(types.none)
def _shrink_rows(
    adapter: Value, matrix: Value, x: Value, width: Value, rows: Value, count: Value, out: Value
) -> None:
    call_routine(adapter.parts()[1], *adapter.parts(), matrix, x, width, rows, count, out)


@operation(types.none)
def expand(
    adapter: Value,
    outputs: Value,
    panel: Value,
    next_panel: Value,
    inner: Value,
    first: Value,
    count: Value,
    sums: Value,
) -> None:
    """Add any adapter's output for one panel to `sums`, from `count` rows of what `shrink` gave."""
    rank, _, address, *_ = adapter.parts()
    with (rank > 0).when():
        rows = inner.at(first * rank, F32)
        call_routine(address, *adapter.parts(), outputs, panel, next_panel, rows, count, sums)


@helper
def _shrink_chunk(
    item: int, x: Array, rows: Array, chunks: Array, adapter: AdapterView, out: Array
) -> None:
    matrix, first, end = chunks[item, 0], chunks[item, 1], chunks[item, 2]
    _shrink_rows(adapter, matrix, x, x.shape[1], rows[first:], end - first, out[first:])


@helper
def shrink(x: Array, rows: Array, chunks: Array, adapter: AdapterView) -> Array:
    """Compute scale × x[rows] aᵀ. A chunk is a matrix, and the first and the end of its `rows`."""
    if not adapter.rank:
        return x
    out = np.empty((len(rows), adapter.rank), np.float32)
    parallel_for(_shrink_chunk, len(chunks), (x, rows, chunks, adapter, out))
    return out


@helper
def shrink_slices(x: Array, matrices: int, adapter: AdapterView) -> Array:
    """Shrink an input in which each token has a row for each matrix, to [matrices × T, rank]."""
    if not adapter.rank:
        return x
    tokens = len(x) // matrices
    per_matrix = (tokens + _ROWS_AN_ITEM - 1) // _ROWS_AN_ITEM
    rows = np.empty(len(x), np.int64)
    chunks = np.empty((matrices * per_matrix, 3), np.int64)
    for row in range(len(rows)):
        rows[row] = row % tokens * matrices + row // tokens
    for item in range(len(chunks)):
        matrix, first = item // per_matrix, item % per_matrix * _ROWS_AN_ITEM
        chunks[item, 0], chunks[item, 1] = matrix, matrix * tokens + first
        chunks[item, 2] = matrix * tokens + min(first + _ROWS_AN_ITEM, tokens)
    return shrink(x, rows, chunks, adapter)
