"""Sums of products of bytes, on each instruction set. All are exact, so all give the same bits.

A word is four bytes. Each lane of a vector holds a word of one output's weights, and is multiplied
by the same word of inputs. Inputs lie within ±127. Weights are made unsigned by adding an offset
where the instructions need that, and a sum then starts from minus the offset times the inputs' sum.
"""

import functools
import operator
from collections.abc import Sequence

from llvmlite import ir

from lowroll.formats import E2M1, INT4, INT8, Element
from lowroll.kernels.cpu.emit import I8, I16, I32, LANES, Value, has_features

WORD = 4
# Twice an E2M1 value is an integer, and these are all sixteen.
_DOUBLED_E2M1 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
_OFFSETS = {INT8: 0, INT4: 8, E2M1: 12}
_LARGEST_INPUT = int(INT8.largest)


def unit(element: Element) -> float:
    """Return what 1 stands for, once a code of this type has been made an integer."""
    return 0.5 if element is E2M1 else 1.0


def in_word_order(codes: Value, weights: Element) -> Value:
    """Order inputs as weights are decoded. A word of nibbles gives the even four, then the odd."""
    if weights.bits == 8:
        return codes
    return codes.shuffle([i // 8 * 8 + i % 4 * 2 + i % 8 // 4 for i in range(codes.lanes)])


def _by_register(name: str, bits: int, element: ir.IntType, *vectors: Value) -> Value:
    """Apply an intrinsic to each register's worth of some vectors. It gives lanes of `element`."""
    count = LANES * I32.width // bits
    results = []
    for part in range(count):
        size = [vector.lanes // count for vector in vectors]
        first, *rest = (
            vector.shuffle(list(range(part * lanes, (part + 1) * lanes)))
            for vector, lanes in zip(vectors, size, strict=True)
        )
        result = ir.VectorType(element, bits // element.width)
        results.append(first.call(name, result, *(each.ir for each in rest)))
    while len(results) > 1:
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [low.shuffle(list(range(2 * low.lanes)), high) for low, high in pairs]
    return results[0]


class Dot:
    """The portable way, and the base of the others: pairs of products in 16 bits, then in 32.

    Attributes:
        registers: how many vectors of decoded weights stay in registers, if any can.
        chains: how many vectors of sums there is room for.
    """

    registers, chains = 0, 1
    shuffle: tuple[str, int] | None = None
    """The intrinsic that looks bytes up in a table of 16, and its width in bits."""

    def __init__(self, weights: Element) -> None:
        self.weights = weights
        self.offset = _OFFSETS[weights]

    def decode(self, stored: Value) -> list[Value]:
        """Decode a vector of stored words to one of bytes, or for 4-bit codes to two."""
        if self.weights is INT8:
            return [stored.reinterpret(I8) ^ -self.offset]
        nibbles = [(half & 0x0F0F0F0F).reinterpret(I8) for half in (stored, stored >> 4)]
        return nibbles if self.weights is INT4 else [self._look_up(each) for each in nibbles]

    def _look_up(self, codes: Value) -> Value:
        """Decode E2M1 to twice its value, plus the offset."""
        if self.shuffle:
            table = [value + self.offset for value in _DOUBLED_E2M1] * (codes.lanes // 16)
            return _by_register(*self.shuffle, I8, codes.like(table), codes)
        low = codes & 7
        size = low + (low > 4).select(low - 4, 0) + low.equals(7).select(low.like(2), 0)
        return (codes > 7).select(size.like(0) - size, size) + self.offset

    def add(
        self, sums: list[list[Value]], weights: Sequence[Sequence[Value]], inputs: Sequence[Value]
    ) -> list[list[Value]]:
        """Add to sums[row][vector] the products of weights[vector][step] with each row's inputs.

        `inputs` are the addresses of the rows' words. Sums wait in 16 bits while they must fit.
        """
        steps = len(weights[0])
        largest = 128 if self.weights is INT8 else 2 * self.offset
        run = 2 ** ((2**15 // (2 * largest * _LARGEST_INPUT)).bit_length() - 1)
        for first in range(0, steps, run):
            for row, own in zip(inputs, sums, strict=True):
                words = {step: _word(row, step) for step in range(first, min(steps, first + run))}
                for v, column in enumerate(weights):
                    pairs = (self._pairs(column[step], x) for step, x in words.items())
                    own[v] += self._widen(functools.reduce(operator.add, pairs))
        return sums

    def _pairs(self, weights: Value, x: Value) -> Value:
        """Multiply bytes, and add each two neighbouring products."""
        weights, x = weights.reinterpret(I16), x.reinterpret(I16)
        return (weights << 8 >> 8) * (x << 8 >> 8) + (weights >> 8) * (x >> 8)

    def _widen(self, pairs: Value) -> Value:
        """Add each two neighbouring lanes of 16 bits."""
        pairs = pairs.reinterpret(I32)
        return (pairs << 16 >> 16) + (pairs >> 16)


def _word(row: Value, step: int) -> Value:
    """Repeat one word of inputs in every lane, as bytes."""
    return row.at(step, I32).read(I32).broadcast().reinterpret(I8)


class _Avx2(Dot):
    """`vpmaddubsw` saturates, so INT8 weights take no offset. Their signs move to the inputs."""

    chains = 4
    shuffle = "llvm.x86.avx2.pshuf.b", 256

    def _pairs(self, weights: Value, x: Value) -> Value:
        if self.weights is INT8:
            x = _by_register("llvm.x86.avx2.psign.b", 256, I8, x, weights)
            weights = (weights < 0).select(weights.like(0) - weights, weights)
        return _by_register("llvm.x86.avx2.pmadd.ub.sw", 256, I16, weights, x)

    def _widen(self, pairs: Value) -> Value:
        return _by_register("llvm.x86.avx2.pmadd.wd", 256, I32, pairs, pairs.like(1))


class _WordDot(Dot):
    """One instruction multiplies two words, and adds all four products to a sum of 32 bits."""

    chains = 4
    instruction: tuple[str, int]
    operands: ir.IntType

    def add(
        self, sums: list[list[Value]], weights: Sequence[Sequence[Value]], inputs: Sequence[Value]
    ) -> list[list[Value]]:
        for step in range(len(weights[0])):
            for row, own in zip(inputs, sums, strict=True):
                x = _word(row, step).reinterpret(self.operands)
                for v, column in enumerate(weights):
                    words = column[step].reinterpret(self.operands)
                    own[v] = _by_register(*self.instruction, I32, own[v], words, x)
        return sums


class _Arm(_WordDot):
    shuffle = "llvm.aarch64.neon.tbl1.v16i8", 128
    instruction, operands = ("llvm.aarch64.neon.sdot.v4i32.v16i8", 128), I8


class _AvxVnni(_WordDot):
    shuffle = _Avx2.shuffle
    instruction, operands = ("llvm.x86.avx512.vpdpbusd.256", 256), I32

    def __init__(self, weights: Element) -> None:
        super().__init__(weights)
        self.offset = self.offset or 128


class _Avx512Vnni(_AvxVnni):
    registers, chains = 16, 16
    shuffle = "llvm.x86.avx512.pshuf.b.512", 512
    instruction = "llvm.x86.avx512.vpdpbusd.512", 512


_BY_FEATURES = {
    ("avx512vnni", "avx512bw"): _Avx512Vnni,
    ("avxvnni", "avx2"): _AvxVnni,
    ("avx2",): _Avx2,
    ("dotprod",): _Arm,
    (): Dot,
}


def fastest(anchor: Value, weights: Element) -> Dot:
    """Choose the way for the CPU that is being compiled for."""
    ways = (way for features, way in _BY_FEATURES.items() if has_features(anchor, *features))
    return next(ways)(weights)


def add_pair_products(sums: Value, x: Value, y: Value) -> Value:
    """Add to each lane the products of its two 16-bit halves: one instruction with VNNI."""
    halves = x.reinterpret(I16), y.reinterpret(I16)
    if has_features(x, "avx512bw"):
        return sums + _by_register("llvm.x86.avx512.pmaddw.d.512", 512, I32, *halves)
    if has_features(x, "avx2"):
        return sums + _by_register("llvm.x86.avx2.pmadd.wd", 256, I32, *halves)
    return sums + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16)
