"""The routines that quantize one tile of a matrix, each for one scheme and one type of input."""

from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir

from lowroll.formats import Scheme
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I8, LANES, Value, int16_lanes
from lowroll.kernels.cpu.encodings import ENCODINGS, encode
from lowroll.kernels.cpu.jit import routine
from lowroll.kernels.cpu.routines import read_arguments
from lowroll.kernels.cpu.scale_search import search_scales
from lowroll.kernels.cpu.scales import find_scales, stored_scales, to_divisors

MAX_BLOCKS = 64
"""The most blocks that lie side by side in a tile, unless they are groups of one or two vectors."""
# How many values further on a row of groups fetches while it is read.
_AHEAD = 2048


class _Tile(NamedTuple):
    """The arguments of a routine. Strides count elements, and pitches bytes.

    The tile has whole blocks of `height` × `side`, but for those on the matrix's edges. The next
    tile begins `ahead` elements further on.
    """

    source: Value
    row_stride: Value
    stride: Value
    ahead: Value
    rows: Value
    columns: Value
    height: Value
    side: Value
    overall: Value
    codes: Value
    codes_pitch: Value
    scales: Value
    scales_pitch: Value

    def values(self, row: Value, column: Value, element: Any) -> Value:
        return self.source.pointer().at(row * self.row_stride + column * self.stride, element)

    def codes_of(self, row: Value) -> Value:
        return self.codes.pointer().at(row * self.codes_pitch, I8)

    def overall_scale(self) -> Value:
        return self.overall.pointer().read(F32).broadcast()

    def write_scales(self, band: Value, first: Value, count: Value, stored: Value) -> None:
        row = self.scales.pointer().at(band * self.scales_pitch, I8)
        simd.store(row, first, stored, count)


def _find_maxima(tile: _Tile, encoding: int, top: Value, rows: Value, maxima: Value) -> None:
    """Find the largest magnitude of each block in a band of rows, without decoding them."""
    element = ENCODINGS[encoding].element
    vector = ir.VectorType(element, LANES)
    blocks = tile.columns.ceil_div(tile.side)
    largest = top.stack(vector, MAX_BLOCKS)
    with blocks.times() as block:
        largest.at(block, vector).write(top.constant(element, 0))
    with rows.times() as r, blocks.times() as block:
        running = largest.at(block, vector).read(vector).variable()

        def visit(raw: Value, offset: Value, lanes: Value) -> None:
            running.set(simd.larger_magnitude(running.get(), raw))

        left = block * tile.side
        count = simd.minimum(tile.side, tile.columns - left)
        simd.sweep(tile.values(top + r, left, element), count, tile.stride, visit)
        largest.at(block, vector).write(running.get())
    with blocks.times() as block:
        maxima.at(block, F32).write(
            simd.max_magnitude(simd.load_as(encoding, largest, block * LANES))
        )


def _emit_maxima(encoding: int, arguments: Value) -> None:
    """Emit the routine that only finds the largest magnitudes of one band, as its scales."""
    tile = _Tile(*read_arguments(arguments, len(_Tile._fields)))
    _find_maxima(tile, encoding, tile.rows.like(0), tile.rows, tile.scales.pointer())


def _emit_blocks(scheme: Scheme, encoding: int, arguments: Value) -> None:
    """Emit the routine for blocks of any size. It fetches the next band while it encodes one."""
    tile = _Tile(*read_arguments(arguments, len(_Tile._fields)))
    element = ENCODINGS[encoding].element
    blocks = tile.columns.ceil_div(tile.side)
    divisors = blocks.stack(F32, MAX_BLOCKS)
    overall = tile.overall_scale()
    per_byte = 8 // scheme.bits
    with tile.rows.ceil_div(tile.height).times() as band:
        top = band * tile.height
        rows = simd.minimum(tile.height, tile.rows - top)
        _find_maxima(tile, encoding, top, rows, divisors)
        with blocks.ceil_div(LANES).times() as i:
            first = i * LANES
            scales = find_scales(simd.load(divisors, first, blocks - first), scheme, overall)
            tile.write_scales(band, first, blocks - first, stored_scales(scales, scheme))
            divisors.at(first, F32).write(to_divisors(scales, scheme, overall))
        is_last = top + rows >= tile.rows
        ahead = is_last.select(tile.ahead - top * tile.row_stride, rows * tile.row_stride)
        with rows.times() as r, blocks.times() as block:
            left = block * tile.side
            start, codes = tile.values(top + r, left, element), tile.codes_of(top + r)
            divisor = simd.splat_at(divisors, block)

            def visit(raw: Value, offset: Value, lanes: Value) -> None:
                simd.prefetch(start.at(ahead + offset, element))
                encoded = encode(raw, scheme.element, encoding, divisor.shuffle([0] * raw.lanes))
                simd.store(codes, (left + offset) / per_byte, encoded, lanes / per_byte)

            count = simd.minimum(tile.side, tile.columns - left)
            simd.sweep(start, count, tile.stride, visit, int16_lanes(start))


def _emit_groups(scheme: Scheme, encoding: int, arguments: Value) -> None:
    """Emit the routine for groups of one or two vectors. It takes LANES of them at a time."""
    tile = _Tile(*read_arguments(arguments, len(_Tile._fields)))
    kind = ENCODINGS[encoding]
    vector = ir.VectorType(kind.element, LANES)
    side = scheme.block_of((1, 1))[1]
    copy, divisors = tile.rows.stack(kind.element, LANES * side), tile.rows.stack(F32, LANES)
    with tile.rows.like(side).times() as i:
        copy.at(i, vector).write(i.constant(kind.element, 0))
    overall = tile.overall_scale()
    with tile.rows.times() as r, tile.columns.ceil_div(LANES * side).times() as i:
        left = i * (LANES * side)
        count = simd.minimum(tile.columns - left, left.like(LANES * side))
        start = tile.values(r, left, kind.element)

        def visit(raw: Value, offset: Value, lanes: Value) -> None:
            simd.prefetch(start.at(offset + _AHEAD, kind.element))
            copy.at(offset, kind.element).write(raw)

        simd.sweep(start, count, tile.stride, visit)
        groups = [copy.at(first, kind.element) for first in range(0, LANES * side, side)]
        scales = find_scales(simd.group_maxima(encoding, groups, side), scheme, overall)
        if scheme.scale_rule == "mse":
            scales = search_scales(scheme, encoding, copy, scales, overall)
        tile.write_scales(r, i * LANES, count / side, stored_scales(scales, scheme))
        divisors.write(to_divisors(scales, scheme, overall))

        def write(first: Value, run: int) -> None:
            raw = copy.at(first, kind.element).read(ir.VectorType(kind.element, run))
            low, high = (simd.splat_at(divisors, (first + at) / side) for at in (0, run - LANES))
            encoded = encode(raw, scheme.element, encoding, low.shuffle(list(range(run)), high))
            tile.codes_of(r).at((left + first) / (8 // scheme.bits), I8).write(encoded)

        run = int16_lanes(start)
        with (count / run).times() as j:
            write(j * run, run)
        if side < run:
            with (count > count / run * run).when():
                write(count - LANES, LANES)


def has_short_groups(scheme: Scheme) -> bool:
    """Say whether a scheme's groups are of one or two vectors."""
    return scheme.is_grouped and scheme.block[1] in (LANES, 2 * LANES)


def tile_routine(scheme: Scheme | None, encoding: int) -> int:
    """Return the routine that quantizes a tile, or with no scheme only finds its maxima."""
    if scheme is None:
        return routine(_emit_maxima, encoding)
    if has_short_groups(scheme):
        return routine(_emit_groups, scheme, encoding)
    # The blocks' size is an argument, so one routine serves all.
    return routine(_emit_blocks, replace(scheme, block=(None, None)), encoding)
