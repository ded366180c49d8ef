"""The inner loops of a matmul in floats: rows of input times one block of weights.

Each output is one chain of fused multiply-adds along K within a group of inputs that share a scale,
and then one more that adds the scaled chain to the running total. The shape of a tile decides only
which chains run side by side, so no output's bits depend on how many rows there are.

An input that is quantized to FP8 comes as codes, and its scale joins the weights'.

A block's first tile widens its codes to fp16, and all tiles read them from there: fp16 becomes fp32
on its way from memory, in half the instructions that it takes in a register. Where the CPU
multiplies codes in pairs (`bf16_dot.py`), it widens them to those instead.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from llvmlite import ir

from lowroll.kernels.cpu import bf16_dot, emit, encodings
from lowroll.kernels.cpu.emit import CACHE_LINE, F32, I8, I16, I32, I64, LANES, Value, Variable
from lowroll.kernels.cpu.encodings import BF16, E2M1, ENCODINGS, FP16, FP32, e2m1_by_table
from lowroll.kernels.cpu.panels import BLOCK_K, PANEL
from lowroll.kernels.cpu.simd import fma, load_as, prefetch, splat_at

SPAN = BLOCK_K + LANES
"""The floats in a block of quantized input: room for its codes, then a scale for each LANES."""
LEAD = 2
"""The stored rows that are widened ahead of their use. As many must follow a weight's last."""

# Vectors across a tile of 1, 2, ... rows: enough chains to hide the latency of a multiply-add, and
# few enough to stay in registers. AVX2 has room for 8 vectors, and AVX-512 for 32.
_NARROW, _WIDE = (4, 2, 1, 1, 1, 1), (4, 4, 4, 4, 4, 4)
_TALLEST = len(_NARROW)
_SHORTEST_OF_SEVERAL = (_TALLEST + 1) // 2

Decoding = Literal["widen", "look_up", "leave"]
"""How a tile gets at codes. Where it is the only tile, a table may be faster than widening."""
_Chains = list[list[Variable]]


class WeightBlock(NamedTuple):
    """Weights [depth, PANEL], their fp32 scales [groups, PANEL], and scratch to widen them in."""

    weights: Value
    depth: Value
    scales: Value
    halves: Value


@dataclass(frozen=True)
class _FmaTile:
    """The microkernel for out += rows @ (scales × weights). Calling it emits its code.

    Meanwhile, it prefetches from `ahead` at `pace` bytes for each input.
    """

    encoding: int
    group: int
    codes: Decoding
    quantized_x: bool

    @property
    def step_k(self) -> int:
        """The number of inputs in a step."""
        return ENCODINGS[self.encoding].per_element

    def __call__(self, *arguments: Value) -> None:
        block = WeightBlock(*arguments[:4])
        out, ahead, pace, *rows = arguments[4:]
        vectors = (_WIDE if emit.has_avx512(out) else _NARROW)[len(rows) - 1]
        depth = block.depth
        width = vectors * LANES
        is_whole = self.group == BLOCK_K
        lines = -(-width * self.step_k * ENCODINGS[self.encoding].bits // 8 // CACHE_LINE)
        groups = depth.like(1) if is_whole else depth / self.group
        group_depth = depth if is_whole else depth.like(self.group)
        steps = (group_depth + self.step_k - 1) / self.step_k
        self._begin(block)
        with depth.like(PANEL // width).times() as part, groups.times() as g:
            chains = [[out.constant(F32, 0).variable() for _ in range(vectors)] for _ in rows]
            with steps.times() as i:
                k = (g * steps + i) * self.step_k
                for line in range(lines):
                    offset = (part * BLOCK_K + k) * pace * vectors + line * CACHE_LINE
                    prefetch(ahead.at(offset, I8))
                self._step(block, g * steps + i, part * width, rows, chains)
            for v in range(vectors):
                left = part * width + v * LANES
                weights = load_as(FP32, block.scales, g * PANEL + left)
                for r, own in enumerate(chains):
                    place = g * (self.group // LANES) + BLOCK_K
                    scale = weights * splat_at(rows[r], place) if self.quantized_x else weights
                    total = fma(self._in_order(own, v), scale, load_as(FP32, out, left + r * PANEL))
                    out.at(left + r * PANEL, F32).write(total)

    def _begin(self, block: WeightBlock) -> None:
        """Widen the first LEAD steps, if this tile widens."""
        for step in range(LEAD if self.codes == "widen" else 0):
            self._widen(block, block.depth.like(step), block.depth.like(0), PANEL)

    def _step(
        self, block: WeightBlock, step: Value, left: Value, rows: list[Value], chains: _Chains
    ) -> None:
        """Emit the multiply-adds of one step along K."""
        vectors = len(chains[0])
        if self.codes == "widen":
            self._widen(block, step + LEAD, left, vectors * LANES)
        for j in range(self.step_k):
            columns = self._columns(block, step, j, left, vectors)
            for row, own in zip(rows, chains, strict=True):
                x = splat_at(row, step * self.step_k + j)
                for column, chain in zip(columns, own, strict=True):
                    chain.set(fma(x, column, chain.get()))

    def _widen(self, block: WeightBlock, step: Value, left: Value, width: int) -> None:
        """Convert one step's codes to fp16, in the block's scratch."""
        kind = ENCODINGS[self.encoding]
        run = emit.int16_lanes(step)
        assert kind.to_fp16
        for c in range(0, width, run):
            codes = block.weights.at(step * PANEL + left + c, I8).read(ir.VectorType(I8, run))
            for j, wide in enumerate(kind.to_fp16(codes)):
                block.halves.at((step * kind.per_element + j) * PANEL + left + c, I16).write(wide)
        step.fence()  # or LLVM would hand them on in registers after all

    def _columns(
        self, block: WeightBlock, step: Value, j: int, left: Value, vectors: int
    ) -> list[Value]:
        """Load the weights of a step's input j, from output `left` on."""
        at = (step * ENCODINGS[self.encoding].per_element + j) * PANEL + left
        if self.codes == "look_up":
            places = (block.weights.at(step * PANEL + left + v * LANES, I8) for v in range(vectors))
            return [e2m1_by_table(place.read(ir.VectorType(I8, LANES)))[j] for place in places]
        if self.encoding == BF16:
            run = emit.int16_lanes(at)
            pairs = ir.VectorType(I32, run // 2)
            runs = (block.weights.at(at + c, I16) for c in range(0, vectors * LANES, run))
            decoded = (encodings.bf16_evens_then_odds(start.read(pairs)) for start in runs)
            lanes = [list(range(first, first + LANES)) for first in range(0, run, LANES)]
            return [values.shuffle(part) for values in decoded for part in lanes]
        source = (FP32, block.weights) if self.encoding == FP32 else (FP16, block.halves)
        return [load_as(*source, at + v * LANES) for v in range(vectors)]

    def _in_order(self, chains: list[Variable], v: int) -> Value:
        """Gather one vector of outputs from the lanes that `_columns` put them in."""
        if self.encoding != BF16:
            return chains[v].get()
        run = emit.int16_lanes(chains[v].slot)
        first, left = divmod(v * LANES, run)
        sources = chains[first * run // LANES :][: run // LANES]
        lanes = [c // 2 + c % 2 * run // 2 for c in range(left, left + LANES)]
        return sources[0].get().shuffle(lanes, sources[-1].get())


class _DotTile(_FmaTile):
    """The microkernel on the BF16 dot instruction. A step takes two inputs and a whole panel."""

    step_k = 2

    def _begin(self, block: WeightBlock) -> None:
        pass

    def _step(
        self, block: WeightBlock, step: Value, left: Value, rows: list[Value], chains: _Chains
    ) -> None:
        places = [block.halves.at(step * PANEL + c, I32) for c in range(0, PANEL, LANES)]
        if self.codes == "leave":
            columns = [place.read(ir.VectorType(I32, LANES)) for place in places]
        else:
            columns = bf16_dot.weight_pairs(block.weights.at(step * (self.step_k * PANEL), I8))
        if self.codes == "widen":
            for place, column in zip(places, columns, strict=True):
                place.write(column)
        for row, own in zip(rows, chains, strict=True):
            x = row.at(step, I32).read(I32).broadcast()
            for column, chain in zip(columns, own, strict=True):
                chain.set(bf16_dot.accumulate(chain.get(), x, column))


class InputRows(NamedTuple):
    """Rows of input: `height` of them, `pitch` floats apart from `x` on, picked by `indices`."""

    x: Value
    pitch: Value
    indices: Value
    height: Value

    def start(self, r: Value) -> Value:
        return self.x.at(self.indices.at(r, I64).read(I64) * self.pitch, F32)


def multiply_block(
    encoding: int,
    group: int,
    quantized_x: bool,
    block: WeightBlock,
    inputs: InputRows,
    out: Value,
    ahead: Value,
) -> None:
    """Emit out[r, :] += the first `depth` inputs of row r @ the block, in tiles of a few rows.

    `out` is [rows, PANEL]. The next block lies at `ahead`, and is prefetched at an even pace.
    """
    kind = ENCODINGS[encoding]
    count = inputs.height
    uses_dot = quantized_x and bf16_dot.is_fast(out)
    tiles = (count + (_TALLEST - 1)) / _TALLEST
    pace = (tiles + (LANES * kind.bits // 8 - 1)) / tiles
    done = count.like(0).variable()
    with tiles.times() as number:
        first = done.get()
        height = (count - first) / (tiles - number)
        fetch = ahead.at(number * pace * (BLOCK_K * PANEL // LANES), I8)

        def call(codes: Decoding, is_chosen: Value, least: int = 1) -> None:
            for rows in range(least, _TALLEST + 1):
                with (is_chosen & height.equals(rows)).when():
                    at = [inputs.start(first + r) for r in range(rows)]
                    tile = (_DotTile if uses_dot else _FmaTile)(encoding, group, codes, quantized_x)
                    name = f"tile.{encoding}.{group}.{codes}.{quantized_x}.{rows}"
                    sums = out.at(first * PANEL, F32)
                    emit.call_outlined(name, tile, *block, sums, fetch, pace, *at)

        if not kind.to_fp16:
            call("leave", tiles > 0)
        elif uses_dot or (encoding == E2M1 and emit.has_avx512(out)):
            call("look_up", tiles.equals(1))
            call("widen", (tiles > 1) & number.equals(0), _SHORTEST_OF_SEVERAL)
        else:
            call("widen", number.equals(0))
        if kind.to_fp16:
            call("leave", number > 0, _SHORTEST_OF_SEVERAL)
        done.set(first + height)
