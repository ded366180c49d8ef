"""The layout of a packed weight, as kernels see it."""

import math
from typing import Any, NamedTuple

from lowroll.formats import Element, Scheme
from lowroll.kernels.cpu.emit import I8, Value
from lowroll.kernels.cpu.encodings import CODED, ENCODINGS
from lowroll.kernels.cpu.integer_dot import WORD

PANEL = 64
"""The width of a panel: the outputs whose weights are stored side by side, as [K, PANEL]."""
BLOCK_K = 128
"""The inputs in a block, and the most that a chain of multiply-adds runs over."""
LONGEST_RECORD = 32
"""The most inputs that integer sums take at a time."""


class WeightKind(NamedTuple):
    """A way to store weights. A weight is its code × its factor × its own scale, if it has one.

    Attributes:
        encoding: the codes' encoding.
        scale_type: the scales' encoding, if each output has its own.
        side: the inputs that share one of those scales; None for all.
        inputs: the input's scheme, if it is quantized.
        in_words: whether an output's codes lie four bytes together, as integer sums take them.
    """

    encoding: int
    scale_type: int | None = None
    side: int | None = None
    inputs: Scheme | None = None
    in_words: bool = False

    @property
    def element(self) -> Element:
        """The type of the codes, if the weight is quantized."""
        return next(element for element, encoding in CODED.items() if encoding == self.encoding)

    @property
    def bits(self) -> int:
        return ENCODINGS[self.encoding].bits

    @property
    def has_integer_sums(self) -> bool:
        return self.in_words and self.inputs is not None

    @property
    def record(self) -> int:
        """The inputs that integer sums take at a time. They share a scale."""
        assert self.inputs
        return math.gcd(self.inputs.block[1] or 0, LONGEST_RECORD)

    @property
    def group(self) -> int:
        """The inputs whose products are added up before the weights' scale is applied."""
        return math.gcd(self.side or 0, self.record if self.has_integer_sums else BLOCK_K)


class WeightView(NamedTuple):
    """A packed weight as a kernel sees it. Panels are numbered through the whole stack.

    Attributes:
        multiply: the address of the routine for its `WeightKind`. It must come first.
        data: the address of [E, panels, K, PANEL]. A byte of 4-bit codes holds two inputs, and a
            word four such bytes, so the axis K is as much shorter. Outputs past N are zero.
        factors: the address of fp32 [E × panels, K / BLOCK_K], which a panel's outputs share.
        scales: the address of [E, panels, groups, PANEL].
        inputs: K.
        outputs: N.
        panels: the number of panels in one matrix.
        matrices: E.
    """

    multiply: int
    data: int
    factors: int
    scales: int
    inputs: int
    outputs: int
    panels: int
    matrices: int


def codes_at(kind: WeightKind, weight: Any, panel: Value, k: Value) -> Value:
    """Return the address of a panel's codes for input k."""
    length = weight.inputs
    if kind.in_words:
        length = length.ceil_div(per_word := WORD * 8 // kind.bits) * per_word
    return weight.data.pointer().at((panel * length + k) * (PANEL * kind.bits // 8), I8)


def scales_at(kind: WeightKind, weight: Any, panel: Value, k: Value) -> Value:
    """Return the address of a panel's scales for input k."""
    assert kind.scale_type is not None
    row = panel * weight.inputs.ceil_div(kind.side) + k / kind.side if kind.side else panel
    return weight.scales.pointer().at(row * PANEL, ENCODINGS[kind.scale_type].element)


def factor_at(weight: Any, panel: Value, k: Value) -> Value:
    """Return the address of a panel's factor for input k."""
    index = panel * weight.inputs.ceil_div(BLOCK_K) + k / BLOCK_K
    return weight.factors.pointer().at(index * 4, I8)
