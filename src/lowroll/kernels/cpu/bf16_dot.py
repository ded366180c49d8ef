"""The BF16 dot instruction, which does two multiply-adds at once on FP8 weights and inputs.

BF16 holds every code exactly. AVX-512's `vdpbf16ps` multiplies a pair of them by a pair and adds
one product after the other, the high half's first, rounding each time. So it gives the bits of two
fused multiply-adds, and a pair holds the earlier input in its high half.
"""

import numpy as np
from llvmlite import ir

from lowroll.formats import Element
from lowroll.kernels.cpu.emit import I8, I32, LANES, Value, has_features
from lowroll.kernels.cpu.encodings import decoded_values

_BYTES = ir.VectorType(I8, 4 * LANES)


def is_fast(anchor: Value) -> bool:
    """Say whether to use the instruction.

    Only AMD, which alone has SSE4a, is known to run it as fast as one multiply-add.
    """
    return has_features(anchor, "avx512bf16", "avx512vbmi", "sse4a")


def accumulate(chain: Value, x: Value, weights: Value) -> Value:
    """Add both products of each lane's pairs to a running sum."""
    return chain.call("llvm.x86.avx512bf16.dpbf16ps.512", chain.ir.type, x.ir, weights.ir)


def input_pairs(codes: Value) -> Value:
    """Pack a vector of inputs' codes, which are in fp32, into BF16 pairs."""
    bits = codes.convert("bitcast", I32)
    earlier, later = (bits.shuffle(list(range(first, LANES, 2))) for first in (0, 1))
    return earlier | ((later >> 16) & 0xFFFF)


def weight_pairs(stored: Value) -> list[Value]:
    """Decode a panel's codes for two inputs to four vectors of BF16 pairs.

    It takes tables: shifted into a BF16, small codes would be subnormal, which counts as zero.
    """
    earlier, later = (stored.at(row, _BYTES).read(_BYTES) for row in (0, 1))
    return [pairs for left in (0, 2 * LANES) for pairs in _from_e4m3(earlier, later, left)]


def _bf16(element: Element) -> list[int]:
    """List the BF16 bits of what each code decodes to."""
    return (np.array(decoded_values(element), np.float32).view(np.uint32) >> 16).tolist()


def _from_e4m3(earlier: Value, later: Value, left: int) -> list[Value]:
    """Decode two vectors, from output `left` on. Each byte of a BF16 has its own table."""
    # Interleaving bytes is cheap only within each 16, so the codes go where that will need them.
    places = [[i for i in range(_BYTES.count) if i // 8 % 2 == half] for half in (0, 1)]
    outputs = (left + (places[0] + places[1]).index(i) // 2 for i in range(_BYTES.count))
    codes = later.shuffle([c + i % 2 * _BYTES.count for i, c in enumerate(outputs)], earlier)

    def look_up(shift: int) -> Value:
        table = [bits >> shift & 0xFF for bits in _bf16(Element.E4M3)]
        first, second = (ir.Constant(_BYTES, table[at:][: _BYTES.count]) for at in (0, 64))
        name = "llvm.x86.avx512.vpermi2var.qi.512"
        return codes.wrap(first).call(name, _BYTES, codes.ir, second)

    low, high = look_up(0), look_up(8) | (codes & -128)
    zipped = ([at for i in half for at in (i, i + _BYTES.count)] for half in places)
    return [low.shuffle(lanes, high).reinterpret(I32) for lanes in zipped]
