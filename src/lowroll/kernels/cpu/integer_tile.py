"""The matmul of integer codes: rows of quantized input times one panel of weights.

Input comes in records: codes that share a scale. The products within a record and a group of
weights are summed exactly. One fused multiply-add with both scales adds such a sum to the running
total. A record of two groups applies their scales first, which saves an instruction. Records go in
the order of K, so no output's bits depend on the other rows or on the CPU.

A record's weights are decoded once, and stay in registers while all the rows pass.
"""

from typing import Any

from llvmlite import ir

from lowroll.kernels.cpu import integer_dot, simd
from lowroll.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, I64, LANES, Value
from lowroll.kernels.cpu.encodings import DECODED, ENCODINGS, FP32
from lowroll.kernels.cpu.integer_dot import WORD, Dot
from lowroll.kernels.cpu.panels import PANEL, WeightKind, codes_at, factor_at, scales_at

_AHEAD = 4096  # how many bytes further on the weights are prefetched; twice that for several rows
_BURST = 2  # the lines prefetched at once; of many more, a CPU drops some
_TALLEST = 4  # the most rows taken at a time
_WORDS = ir.VectorType(I32, LANES)


def record_words(kind: WeightKind) -> int:
    """Count the words of a record: its codes, its scale, and what each of its sums starts from."""
    return kind.record // WORD + 1 + kind.record // kind.group


def write_record(kind: WeightKind, row: Value, k: Value, codes: Value, scale: Value) -> None:
    """Write the record that begins at input k. `codes` are its values, in fp32."""
    assert kind.inputs
    record = row.at(k / kind.record * record_words(kind), I32)
    whole = (codes * (1 / integer_dot.unit(kind.inputs.element))).convert("fptosi", I32)
    record.write(integer_dot.in_word_order(whole.convert("trunc", I8), kind.element))
    record.at(kind.record // WORD, F32).write(scale)
    offset = integer_dot.fastest(k, kind.element).offset
    for i, first in enumerate(range(0, kind.record, kind.group)):
        own = whole.shuffle(list(range(first, first + kind.group)))
        total = own.call(f"llvm.vector.reduce.add.v{own.lanes}i32", I32)
        record.at(kind.record // WORD + 1 + i, I32).write(total * -offset)


def _add_rows(
    dot: Dot,
    weights: list[list[Value]],
    scales: list[list[Value]],
    records: list[Value],
    out: Value,
) -> None:
    """Add a record's products to the totals of some rows, which lie PANEL apart from `out` on.

    The weights are [vector][step], and their scales [group][vector].
    """
    steps = len(weights[0])
    run = steps // len(scales)
    sums = []
    for g in range(len(scales)):
        starts = (record.at(steps + 1 + g, I32).read(I32).broadcast() for record in records)
        own = [column[g * run :][:run] for column in weights]
        words = [record.at(g * run, I32) for record in records]
        sums.append(dot.add([[start] * len(weights) for start in starts], own, words))
    for r, record in enumerate(records):
        for v in range(len(weights)):
            value, *others = (each[r][v].convert("sitofp", F32) for each in sums)
            scale = simd.splat_at(record, steps)
            if others:
                value = others[0].fma(scales[1][v], value * scales[0][v])
            else:
                scale *= scales[0][v]
            at = r * PANEL + v * LANES
            out.at(at, F32).write(value.fma(scale, simd.load_as(FP32, out, at)))


class _Prefetcher:
    """Prefetches some bytes into L1, in bursts. Into L2, that is half as fast on Zen 5."""

    def __init__(self, start: Value, size: int) -> None:
        self._start, self._size = start, size
        self._done = start.address().like(0).variable()

    def burst(self) -> None:
        """Prefetch the next few lines, if any are left."""
        with ((done := self._done.get()) < self._size).when():
            for line in range(0, min(self._size, _BURST * CACHE_LINE), CACHE_LINE):
                simd.prefetch(self._start.at(done + line, I8), level=1)
            self._done.set(done + _BURST * CACHE_LINE)

    def finish(self) -> None:
        for _ in range(0, self._size, _BURST * CACHE_LINE):
            self.burst()


def multiply_panel(
    kind: WeightKind,
    weight: Any,
    panels: tuple[Value, Value],
    rows: Value,
    count: Value,
    out: Value,
) -> None:
    """Emit out[r, :] += row r @ the first of `panels`, and at the end prefetch the second.

    `rows` holds the addresses of `count` rows of records.
    """
    assert kind.inputs
    assert kind.scale_type is not None
    panel, next_panel = panels
    dot = integer_dot.fastest(out, kind.element)
    vectors = max(1, dot.registers * WORD // kind.record)
    parts = PANEL // LANES // vectors
    groups = range(0, kind.record, kind.group)
    tallest = min(_TALLEST, max(1, dot.chains // vectors // len(groups)))
    size = kind.record * PANEL * kind.bits // 8
    scales_size = len(groups) * PANEL * ENCODINGS[kind.scale_type].bits // 8
    units = integer_dot.unit(kind.element) * integer_dot.unit(kind.inputs.element)
    factor = simd.splat_at(factor_at(weight, panel, panel.like(0)), 0) * (
        units / DECODED[kind.element]
    )
    length = weight.inputs.ceil_div(kind.record)
    lead = simd.minimum(length, (count > 2).select(count.like(2), 1) * (_AHEAD // size))
    with length.times() as number:
        has_more = number + lead < length
        later = has_more.select(number + lead, number + lead - length) * kind.record
        upcoming = kind, weight, has_more.select(panel, next_panel), later
        _Prefetcher(scales_at(*upcoming), scales_size).finish()
        k = number * kind.record
        codes = codes_at(kind, weight, panel, k)
        with k.like(parts).times() as part:
            ahead = _Prefetcher(codes_at(*upcoming).at(part * (size // parts), I8), size // parts)
            ahead.burst()
            lefts = [(part * vectors + v) * LANES for v in range(vectors)]
            places = (scales_at(kind, weight, panel, k + first) for first in groups)
            scales = [
                [simd.load_as(kind.scale_type, at, left) * factor for left in lefts]
                for at in places
            ]
            steps = range(0, size // WORD, PANEL)
            stored = ([codes.at(left + at, I32).read(_WORDS) for at in steps] for left in lefts)
            weights = [
                [each for words in column for each in dot.decode(words)] for column in stored
            ]

            done = count.like(0)
            for height in (tallest >> halvings for halvings in range(tallest.bit_length())):
                with ((count - done) / height).times() as i:
                    first = done + i * height
                    starts = (rows.at(first + r, I64).read(I64).pointer() for r in range(height))
                    records = [start.at(number * record_words(kind), I32) for start in starts]
                    _add_rows(dot, weights, scales, records, out.at(first * PANEL + lefts[0], F32))
                    ahead.burst()
                done = count / height * height
            ahead.finish()
