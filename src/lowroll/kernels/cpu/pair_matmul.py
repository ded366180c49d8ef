"""A matmul of 16-bit integers, two to a word, which takes half the instructions of one in fp32.

A record is BLOCK_K values and their scale. That brings their Euclidean norm to just under 2^15.5,
so by Cauchy and Schwarz no sum over two records overflows 32 bits. A product of two records is off
by about 10⁻⁴ of what it would be if their signs were random. In BF16 that is 2 × 10⁻³.
"""

from llvmlite import ir

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, I16, I32, LANES, Value, has_avx512
from lowroll.kernels.cpu.integer_dot import add_pair_products
from lowroll.kernels.cpu.panels import BLOCK_K, PANEL

_WORDS = BLOCK_K // 2
RECORD = _WORDS + LANES
"""The words in a record: its values, and then its scale in a cache line of its own."""

_NORM = 46_300.0  # Rounding adds at most 6, and the square of that sum is below 2^31.
_LARGEST = 2.0**15 - 1
_TINY = 1e-30


def write_record(values: Value, count: Value, out: Value) -> None:
    """Emit the rounding of up to BLOCK_K values. One that is not finite makes the scale so too."""
    vectors = [simd.load(values, c, count - c) for c in range(0, BLOCK_K, LANES)]
    largest = values.constant(F32, _TINY)
    for vector in vectors:
        largest = simd.larger_magnitude(largest, vector)
    largest = simd.max_magnitude(largest).broadcast()
    inverse = largest.like(1) / largest
    vectors = [vector * inverse for vector in vectors]
    squares = largest.like(0)
    for vector in vectors:
        squares = simd.fma(vector, vector, squares)
    total = simd.sum_lanes(squares).broadcast()
    norm = total.call(f"llvm.sqrt.v{LANES}f32", total.ir.type)
    factor = simd.minimum(norm.like(_NORM) / norm, norm.like(_LARGEST))
    for i, vector in enumerate(vectors):
        # Adding 1.5 × 2^23 rounds to a whole number, which is left in the low bits.
        codes = simd.fma(vector, factor, 1.5 * 2**23).convert("bitcast", I32)
        out.at(i * LANES, I16).write(codes.convert("trunc", I16))
    out.at(_WORDS, F32).write(largest / factor)


def add_products(records: Value, count: Value, columns: Value, sums: Value) -> None:
    """Emit sums[r, :PANEL] += records[r] · each of PANEL records, transposed in `columns`."""
    vector = ir.VectorType(I32, LANES)
    width = 4 if has_avx512(count) else 1
    for rs in simd.tiles(count, 6 if has_avx512(count) else 4):
        rows = [records.at(r * RECORD, I32) for r in rs]
        with count.like(PANEL // (width * LANES)).times() as part:
            cs = [part * (width * LANES) + v * LANES for v in range(width)]
            chains = [[count.constant(I32, 0).variable() for _ in cs] for _ in rs]
            with count.like(_WORDS).times() as word:
                weights = [columns.at(word * PANEL + c, I32).read(vector) for c in cs]
                for row, own in zip(rows, chains, strict=True):
                    x = row.at(word, I32).read(I32).broadcast()
                    for column, chain in zip(weights, own, strict=True):
                        chain.set(add_pair_products(chain.get(), x, column))
            whole = count.like(LANES)
            for v, c in enumerate(cs):
                scales = simd.load(columns, c + _WORDS * PANEL, whole)
                totals = [
                    simd.fma(
                        own[v].get().convert("sitofp", F32),
                        scales * simd.splat_at(row, _WORDS),
                        simd.load(sums, r * PANEL + c, whole),
                    )
                    for r, row, own in zip(rs, rows, chains, strict=True)
                ]
                for r, total in zip(rs, totals, strict=True):  # only now, as a row may repeat
                    sums.at(r * PANEL + c, F32).write(total)
