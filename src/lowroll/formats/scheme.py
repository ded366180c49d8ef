"""Formats by name, and the one value that describes each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lowroll.errors import LowrollError, check_choice, check_integer

E4M3_MAX = 448.0
SCALE_RULES = ("amax/448", "ue8m0")


@dataclass(frozen=True)
class Scheme:
    """E4M3 codes with one fp32 scale for each block of a matrix [N, K] = [out, in].

    A value is its code times its block's scale. Blocks start at row 0 and column 0, so those on
    the far edges may be partial. The rule `amax/448` maps a block's largest magnitude to the
    largest code; `ue8m0` rounds that scale up to a power of two. A block of zeros has scale 1.
    """

    block: tuple[int, int] = (128, 128)
    scale_rule: str = "amax/448"

    def __post_init__(self) -> None:
        if not isinstance(self.block, Sequence) or len(self.block) != 2:
            raise LowrollError(f"block must be a pair (rows, columns), not {self.block!r}.")
        for side in self.block:
            check_integer("A block's side", side, least=1, most=2**31)
        check_choice("scale rule", self.scale_rule, SCALE_RULES)
        object.__setattr__(self, "block", (int(self.block[0]), int(self.block[1])))

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *stack, rows, columns = shape
        return (*stack, -(-rows // self.block[0]), -(-columns // self.block[1]))

    def nbytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) + 4 * math.prod(self.scale_shape(shape))


ACTIVATIONS = Scheme(block=(1, 128))
"""Dynamic activations: a scale for each token and 128 channels, never one over the batch."""

_FORMATS = {"bf16": None, "fp8_block": Scheme()}
_ALIASES = {"fp8": "fp8_block"}


def format_name(format: str) -> str:
    """The proper name of a format, given that or an alias."""
    check_choice("format", format, [*_FORMATS, *_ALIASES])
    return _ALIASES.get(format, format)


def scheme_for(format: str) -> Scheme | None:
    """A format's scheme; None for `bf16`, which quantizes nothing."""
    return _FORMATS[format_name(format)]


def activations_for(format: str, activations: str | None) -> str:
    """How a format's activations are treated: as asked, or by its default."""
    choices = ("dynamic", "none") if scheme_for(format) else ("none",)
    if activations is None:
        return choices[0]
    check_choice(f"{format} activations", activations, choices)
    return activations
