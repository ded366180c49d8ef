"""The matmul of integer codes: rows of quantized input times one panel of weights.

A group's products are summed exactly, and one fused multiply-add adds the scaled sum to the running
total. Groups go in the order of K, so no output's bits depend on the other rows or on the CPU.

A group's weights are decoded once, and stay in registers while all the rows pass.
"""

from typing import Any

from llvmlite import ir

from lowroll.kernels.cpu import integer_dot, simd
from lowroll.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, I64, LANES, Value
from lowroll.kernels.cpu.encodings import DECODED, ENCODINGS, FP32
from lowroll.kernels.cpu.integer_dot import WORD, Dot
from lowroll.kernels.cpu.panels import PANEL, WeightKind, codes_at, factor_at, scales_at

_AHEAD = 4096
"""How many bytes further on the weights are prefetched."""
_WORDS = ir.VectorType(I32, LANES)


def record_words(kind: WeightKind) -> int:
    """Count the words of one group of input: its codes, the sum to start from, and its scale."""
    return kind.group // WORD + 2


def write_record(kind: WeightKind, row: Value, k: Value, codes: Value, scale: Value) -> None:
    """Write the group of input that begins at k. `codes` are its values, in fp32."""
    assert kind.inputs
    record = row.at(k / kind.group * record_words(kind), I32)
    whole = (codes * (1 / integer_dot.unit(kind.inputs))).convert("fptosi", I32)
    record.write(integer_dot.in_word_order(whole.convert("trunc", I8), kind.element))
    total = whole.call(f"llvm.vector.reduce.add.v{whole.lanes}i32", I32)
    record.at(kind.group // WORD, I32).write(total * -integer_dot.fastest(k, kind.element).offset)
    record.at(kind.group // WORD + 1, F32).write(scale)


def _add_rows(
    dot: Dot, weights: list[list[Value]], scales: list[Value], records: list[Value], out: Value
) -> None:
    """Add one group's products to the totals of some rows, which lie PANEL apart from `out` on."""
    steps = len(weights[0])
    starts = (record.at(steps, I32).read(I32).broadcast() for record in records)
    sums = dot.add([[start] * len(weights) for start in starts], weights, records)
    for r, (record, own) in enumerate(zip(records, sums, strict=True)):
        input_scale = record.at(steps + 1, F32).read(F32).broadcast()
        for v, (total, scale) in enumerate(zip(own, scales, strict=True)):
            at = r * PANEL + v * LANES
            before = simd.load_as(FP32, out, at)
            out.at(at, F32).write(total.convert("sitofp", F32).fma(scale * input_scale, before))


def _prefetch(start: Value, size: int, part: Value, parts: int) -> None:
    """Prefetch one of several parts of so many bytes. Into L2, a burst is half as fast on Zen 5."""
    for line in range(0, size // parts, CACHE_LINE):
        simd.prefetch(start.at(part * (size // parts) + line, I8), level=1)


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
    vectors = max(1, dot.registers * WORD // kind.group)
    parts, height = PANEL // LANES // vectors, dot.chains // vectors
    size = kind.group * PANEL * kind.bits // 8
    units = integer_dot.unit(kind.element) * integer_dot.unit(kind.inputs) / DECODED[kind.element]
    factor = factor_at(weight, panel, panel.like(0)).read(F32).broadcast() * units
    groups = weight.inputs.ceil_div(kind.group)
    lead = simd.minimum(groups, groups.like(_AHEAD // size))
    with groups.times() as g, g.like(parts).times() as part:
        has_more = g + lead < groups
        later = has_more.select(g + lead, g + lead - groups) * kind.group
        upcoming = kind, weight, has_more.select(panel, next_panel), later
        _prefetch(codes_at(*upcoming), size, part, parts)
        _prefetch(scales_at(*upcoming), PANEL * ENCODINGS[kind.scale_type].bits // 8, part, parts)

        here = kind, weight, panel, g * kind.group
        lefts = [(part * vectors + v) * LANES for v in range(vectors)]
        scales = [simd.load_as(kind.scale_type, scales_at(*here), at) * factor for at in lefts]
        stored = (
            [
                codes_at(*here).at(left + at, I32).read(_WORDS)
                for at in range(0, size // WORD, PANEL)
            ]
            for left in lefts
        )
        weights = [[step for words in column for step in dot.decode(words)] for column in stored]

        done = count.like(0)
        for tall in sorted({height, 1}, reverse=True):
            with ((count - done) / tall).times() as i:
                first = done + i * tall
                starts = (rows.at(first + r, I64).read(I64).pointer() for r in range(tall))
                records = [start.at(g * record_words(kind), I32) for start in starts]
                _add_rows(dot, weights, scales, records, out.at(first * PANEL + lefts[0], F32))
            done = count / tall * tall
