"""The inner loops of every matrix product: rows of input times one block of weights.

Each output is one chain of fused multiply-adds along K within a group of inputs that share a scale,
and then one more that adds the scaled chain to the running total. The shape of a tile decides only
which chains run side by side, so no output's bits depend on how many rows there are.

An input that is rounded to the weights' format arrives as codes, and its scale joins the weights'.

A block's first tile widens its codes to fp16, and all tiles read them from there: fp16 becomes fp32
on its way from memory, in half the instructions that it takes in a register. Where the CPU
multiplies codes in pairs (`pairs.py`), it widens them to those instead.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from llvmlite import ir

from lowroll.kernels.cpu.emit import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Value,
    Variable,
    call_apart,
    has_avx512,
    run_of,
)
from lowroll.kernels.cpu.encodings import (
    BF16,
    E2M1,
    ENCODINGS,
    FP16,
    FP32,
    bf16_evens_then_odds,
    e2m1_by_table,
)
from lowroll.kernels.cpu.pairs import add_products, has_pairs, weight_pairs
from lowroll.kernels.cpu.simd import fma, load_as, prefetch, splat_at

STRIP = 64
"""Outputs whose weights are stored side by side, as [K, STRIP]."""
DEPTH = 128
"""Inputs in a block, and the most that a chain runs over."""
SPAN = DEPTH + LANES
"""The floats that a block of coded input takes: room for its codes, then a scale for each LANES."""
LEAD = 2
"""Stored rows that are widened ahead of their use. As many must follow a weight's last."""

# Vectors across a tile of 1, 2, ... rows: enough chains to hide the latency of a multiply-add, and
# few enough to stay in registers. AVX2 has room for 8 vectors, and AVX-512 for 32.
_NARROW, _WIDE = (4, 2, 1, 1, 1, 1), (4, 4, 4, 4, 4, 4)
_TALLEST = len(_NARROW)
_SHORTEST_OF_SEVERAL = (_TALLEST + 1) // 2

Codes = Literal["widen", "look_up", "leave"]
"""What a tile does about codes: where it is the only one, a table may be faster than widening."""
_Chains = list[list[Variable]]


class Block(NamedTuple):
    """Weights [depth, STRIP], their fp32 scales [groups, STRIP], and room to widen the first."""

    weights: Value
    depth: Value
    scales: Value
    halves: Value


@dataclass(frozen=True)
class _Tile:
    """out += rows @ (scales × weights), prefetching from `ahead` at `pace` bytes an input."""

    encoding: int
    group: int
    codes: Codes
    is_coded: bool

    @property
    def together(self) -> int:
        """The inputs in a step."""
        return ENCODINGS[self.encoding].together

    def __call__(self, *arguments: Value) -> None:
        block, (out, ahead, pace, *rows) = Block(*arguments[:4]), arguments[4:]
        kind, shapes = ENCODINGS[self.encoding], _WIDE if has_avx512(out) else _NARROW
        vectors, depth = shapes[len(rows) - 1], block.depth
        width, is_whole = vectors * LANES, self.group == DEPTH
        lines = -(-width * self.together * kind.bits // 8 // CACHE_LINE)
        groups = depth.like(1) if is_whole else depth / self.group
        steps = (
            (depth if is_whole else depth.like(self.group)) + self.together - 1
        ) / self.together
        self._begin(block)
        with depth.like(STRIP // width).times() as part, groups.times() as g:
            chains = [[out.constant(F32, 0).variable() for _ in range(vectors)] for _ in rows]
            with steps.times() as i:
                k = (g * steps + i) * self.together
                for line in range(lines):
                    prefetch(ahead.at((part * DEPTH + k) * pace * vectors + line * CACHE_LINE, I8))
                self._step(block, g * steps + i, part * width, rows, chains)
            for v in range(vectors):
                left = part * width + v * LANES
                weights = load_as(FP32, block.scales, g * STRIP + left)
                for r, own in enumerate(chains):
                    place = g * (self.group // LANES) + DEPTH
                    scale = weights * splat_at(rows[r], place) if self.is_coded else weights
                    total = fma(self._in_order(own, v), scale, load_as(FP32, out, left + r * STRIP))
                    out.at(left + r * STRIP, F32).write(total)

    def _begin(self, block: Block) -> None:
        for step in range(LEAD if self.codes == "widen" else 0):
            self._widen(block, block.depth.like(step), block.depth.like(0), STRIP)

    def _step(
        self, block: Block, step: Value, left: Value, rows: list[Value], chains: _Chains
    ) -> None:
        vectors = len(chains[0])
        if self.codes == "widen":
            self._widen(block, step + LEAD, left, vectors * LANES)
        for j in range(self.together):
            columns = self._columns(block, step, j, left, vectors)
            for row, own in zip(rows, chains, strict=True):
                x = splat_at(row, step * self.together + j)
                for column, chain in zip(columns, own, strict=True):
                    chain.set(fma(x, column, chain.get()))

    def _widen(self, block: Block, step: Value, left: Value, width: int) -> None:
        kind, run = ENCODINGS[self.encoding], run_of(step)
        assert kind.to_fp16
        for c in range(0, width, run):
            codes = block.weights.at(step * STRIP + left + c, I8).read(ir.VectorType(I8, run))
            for j, wide in enumerate(kind.to_fp16(codes)):
                block.halves.at((step * kind.together + j) * STRIP + left + c, I16).write(wide)
        step.fence()  # or LLVM would hand them on in registers after all

    def _columns(self, block: Block, step: Value, j: int, left: Value, vectors: int) -> list[Value]:
        """The weights of input j of those that are stored together, from output `left` on."""
        at = (step * ENCODINGS[self.encoding].together + j) * STRIP + left
        if self.codes == "look_up":
            places = (block.weights.at(step * STRIP + left + v * LANES, I8) for v in range(vectors))
            return [e2m1_by_table(each.read(ir.VectorType(I8, LANES)))[j] for each in places]
        if self.encoding == BF16:
            run = run_of(at)
            pairs = ir.VectorType(I32, run // 2)
            runs = (block.weights.at(at + c, I16) for c in range(0, vectors * LANES, run))
            return [
                values.shuffle(list(range(first, first + LANES)))
                for values in (bf16_evens_then_odds(each.read(pairs)) for each in runs)
                for first in range(0, run, LANES)
            ]
        source = (FP32, block.weights) if self.encoding == FP32 else (FP16, block.halves)
        return [load_as(*source, at + v * LANES) for v in range(vectors)]

    def _in_order(self, chains: list[Variable], v: int) -> Value:
        """One vector of outputs, from the lanes that `_columns` put them in."""
        if self.encoding != BF16:
            return chains[v].get()
        run = run_of(chains[v].slot)
        first, left = divmod(v * LANES, run)
        sources = chains[first * run // LANES :][: run // LANES]
        lanes = [c // 2 + c % 2 * run // 2 for c in range(left, left + LANES)]
        return sources[0].get().shuffle(lanes, sources[-1].get())


class _PairTile(_Tile):
    """A step takes two inputs, and a whole strip."""

    together = 2

    def _begin(self, block: Block) -> None:
        pass

    def _step(
        self, block: Block, step: Value, left: Value, rows: list[Value], chains: _Chains
    ) -> None:
        places = [block.halves.at(step * STRIP + c, I32) for c in range(0, STRIP, LANES)]
        if self.codes == "leave":
            columns = [place.read(ir.VectorType(I32, LANES)) for place in places]
        else:
            size = self.together * STRIP * ENCODINGS[self.encoding].bits // 8
            columns = weight_pairs(self.encoding, block.weights.at(step * size, I8))
        if self.codes == "widen":
            for place, column in zip(places, columns, strict=True):
                place.write(column)
        for row, own in zip(rows, chains, strict=True):
            x = row.at(step, I32).read(I32).broadcast()
            for column, chain in zip(columns, own, strict=True):
                chain.set(add_products(chain.get(), x, column))


class Rows(NamedTuple):
    """So many rows of input, `pitch` floats apart from `x`, and picked by their `numbers`."""

    x: Value
    pitch: Value
    numbers: Value
    height: Value

    def start(self, r: Value) -> Value:
        return self.x.at(self.numbers.at(r, I64).read(I64) * self.pitch, F32)


def multiply_block(
    encoding: int, group: int, is_coded: bool, block: Block, inputs: Rows, *rest: Value
) -> None:
    """out[r, :] += the first `depth` inputs of row r @ the block.

    `rest` is `out` [count, STRIP], and where the next block lies, which is fetched at an even pace.
    """
    kind, count, (out, ahead) = ENCODINGS[encoding], inputs.height, rest
    in_pairs = is_coded and has_pairs(out)
    tiles = (count + (_TALLEST - 1)) / _TALLEST
    pace = (tiles + (LANES * kind.bits // 8 - 1)) / tiles
    done = count.like(0).variable()
    with tiles.times() as number:
        first = done.get()
        height = (count - first) / (tiles - number)
        share = ahead.at(number * pace * (DEPTH * STRIP // LANES), I8)

        def call(codes: Codes, is_chosen: Value, least: int = 1) -> None:
            for rows in range(least, _TALLEST + 1):
                with (is_chosen & height.equals(rows)).when():
                    at = [inputs.start(first + r) for r in range(rows)]
                    tile = (_PairTile if in_pairs else _Tile)(encoding, group, codes, is_coded)
                    name = f"tile.{encoding}.{group}.{codes}.{is_coded}.{rows}"
                    call_apart(name, tile, *block, out.at(first * STRIP, F32), share, pace, *at)

        if not kind.to_fp16:
            call("leave", tiles > 0)
        elif in_pairs or (encoding == E2M1 and has_avx512(out)):
            call("look_up", tiles.equals(1))
            call("widen", (tiles > 1) & number.equals(0), _SHORTEST_OF_SEVERAL)
        else:
            call("widen", number.equals(0))
        if kind.to_fp16:
            call("leave", number > 0, _SHORTEST_OF_SEVERAL)
        done.set(first + height)
