"""Formats by name, and the one value that describes each. docs/formats.md has the arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowroll.errors import LowrollError, check_choice, check_integer
from lowroll.formats.elements import BF16, E2M1, E4M3, E8M0, FP32, INT4, INT8, Element

# These names are stored in files, so they are spelled out apart from the enum's own.
_ELEMENTS = {"FP32": FP32, "E4M3": E4M3, "E2M1": E2M1, "E8M0": E8M0, "BF16": BF16}
_ELEMENTS |= {"INT4": INT4, "INT8": INT8}
_ELEMENT_NAMES = {element: name for name, element in _ELEMENTS.items()}
# The scale rules of integer codes, and those of other codes by the type of their scales.
_RULES = {
    INT4: ("amax/7",),
    INT8: ("amax/127",),
    FP32: ("amax/448", "ue8m0"),
    E4M3: ("modelopt", "mse"),
    E8M0: ("even", "floor", "rceil", "mse"),
}

# The rule `mse` tries these steps from the usual scale's code, and takes the first that is best.
SEARCH_STEPS = {E4M3: (0, -1, 1, -2, 2, 3, 4, 5, 6), E8M0: (0, -1, 1)}
# A value counts as at most SEARCH_CAP scales, and its squared error is rounded by adding and taking
# away SEARCH_GRID. A group's sum is then exact in fp32, in whatever order a kernel adds it.
SEARCH_CAP, SEARCH_GRID = 12.0, 2048.0


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A way to quantize a matrix [N, K] = [out, in]: codes, with one scale for each block.

    A value is its code times its block's scale, and times the global scale if there is one. Other
    code asks the properties below what a scheme is, and does not infer that from its types.

    Attributes:
        element: the codes' type.
        block: the rows and columns that share a scale; None stands for all of them. Blocks start
            at row 0 and column 0, so those on the far edges may be partial.
        scale_type: the scales' type.
        scale_rule: how a scale follows from its block's largest magnitude. Decoding ignores it.
    """

    element: Element = E4M3
    block: tuple[int | None, int | None] = (128, 128)
    scale_type: Element = FP32
    scale_rule: str = "amax/448"

    def __post_init__(self) -> None:
        if not isinstance(self.block, Sequence) or len(self.block) != 2:
            raise LowrollError(f"block must be a pair (rows, columns), not {self.block!r}.")
        for side in self.block:
            if side is not None:
                check_integer("A block's side", side, least=1, most=2**31)
        rules = _RULES[self.element if self.is_integer else self.scale_type]
        check_choice("scale rule", self.scale_rule, rules)
        if self.scale_rule == "mse" and not self.is_fp4:
            raise LowrollError("The scale rule 'mse' is for nvfp4 and mxfp4.")
        object.__setattr__(self, "block", tuple(side and int(side) for side in self.block))

    def document(self) -> dict[str, Any]:
        """Describe the scheme as plan documents and layouts store it."""
        return {
            "element": _ELEMENT_NAMES[self.element],
            "block": self.block,
            "scale_type": _ELEMENT_NAMES[self.scale_type],
            "scale_rule": self.scale_rule,
        }

    @classmethod
    def from_document(cls, fields: dict[str, Any]) -> "Scheme":
        """Rebuild a scheme from what `document` gave."""
        return cls(
            element=_ELEMENTS[fields["element"]],
            block=fields["block"],
            scale_type=_ELEMENTS[fields["scale_type"]],
            scale_rule=fields["scale_rule"],
        )

    @property
    def fingerprint(self) -> str:
        """The text that stands for the scheme in the digests of stored answers and conversions."""
        return (
            "Scheme(element={element}, block={block}, scale_type={scale_type}, "
            "scale_rule={scale_rule!r})"
        ).format_map(self.document())

    @property
    def name(self) -> str:
        """The format that this is, or is a variant of. A scheme of no format spells itself out."""
        names = [name for name, scheme in _FORMATS.items() if scheme == self]
        names += [name for name, scheme in _FORMATS.items() if scheme and scheme.decodes_as(self)]
        if names:
            return names[0]
        if self.is_int4:
            return "int4"
        if self.is_int8:
            return "int8" if self.is_grouped else "int8_channel"
        return "fp8_block" if self.is_block_fp8 else self.fingerprint

    @property
    def bits(self) -> int:
        """The width of one code. Codes of 4 bits are packed in pairs."""
        return self.element.bits

    @property
    def is_fp8(self) -> bool:
        """Whether the codes are 8-bit floats, whatever their scales are."""
        return self.element is E4M3

    @property
    def is_fp4(self) -> bool:
        """Whether the codes are 4-bit floats, whatever their scales are."""
        return self.element is E2M1

    @property
    def is_int4(self) -> bool:
        """Whether the codes are 4-bit integers, whatever their scales are."""
        return self.element is INT4

    @property
    def is_int8(self) -> bool:
        """Whether the codes are 8-bit integers, whatever their scales are."""
        return self.element is INT8

    @property
    def is_integer(self) -> bool:
        """Whether the codes are integers of either width."""
        return self.element.is_integer

    @property
    def is_mx(self) -> bool:
        """Whether each scale is a power of two in one byte, as in MXFP4 and MXFP8."""
        return self.scale_type is E8M0

    # Exactly one of the next four holds for any scheme.

    @property
    def is_per_tensor(self) -> bool:
        """Whether a whole matrix is one block."""
        return self.block == (None, None)

    @property
    def is_per_channel(self) -> bool:
        """Whether each row, which is an output channel, is one block."""
        return self.block == (1, None)

    @property
    def is_block_fp8(self) -> bool:
        """Whether this is FP8 with an fp32 scale for each block, of 128×128 or any other size."""
        is_blockwise = not (self.is_per_tensor or self.is_per_channel)
        return is_blockwise and self.is_fp8 and self.scale_type is FP32

    @property
    def is_grouped(self) -> bool:
        """Whether each row is cut into short, whole groups, as in NVFP4, `int8` and `int4`."""
        return not (self.is_per_tensor or self.is_per_channel or self.is_block_fp8)

    @property
    def activation_choices(self) -> list[str]:
        """The ways in which a layer's input may be quantized. The first is the default."""
        if self.is_int4:
            return ["none", "int8"]
        choices = ["none", "dynamic"] if self.is_fp4 else ["dynamic", "none"]
        # A static scale is one number for a whole input. The others have nowhere to put it.
        if self.has_global_scale or self.block[1] is None:
            choices.append("static")
        return [*choices, "int8"] if self.is_fp4 else choices

    @property
    def has_global_scale(self) -> bool:
        """Whether an fp32 scale for the whole matrix multiplies the blocks' scales, as in NVFP4."""
        return self.scale_type is E4M3

    @property
    def has_overall_scale(self) -> bool:
        """Whether one number scales a whole matrix. Fused matrices must then share it."""
        return self.has_global_scale or self.is_per_tensor

    def overall_scale(self, amax: Tensor) -> Tensor:
        """Compute the scale of a whole matrix from the largest magnitude that it has to cover."""
        largest = self.element.largest * (self.scale_type.largest if self.has_global_scale else 1)
        # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
        scale = amax.float() / torch.full_like(amax, largest, dtype=torch.float32)
        return torch.where(scale == 0, 1.0, scale)

    def decodes_as(self, other: "Scheme") -> bool:
        """Say whether two schemes differ in nothing but their scale rules."""
        same_types = self.element is other.element and self.scale_type is other.scale_type
        return same_types and self.block == other.block

    def block_of(self, shape: Sequence[int]) -> tuple[int, int]:
        """Return the block's size in a matrix of this shape."""
        return self.block[0] or max(1, shape[-2]), self.block[1] or max(1, shape[-1])

    def grid_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Count the blocks of [..., N, K], as [..., blocks down, blocks across]."""
        sides = zip(shape[-2:], self.block, strict=True)
        return (*shape[:-2], *(1 if side is None else -(-size // side) for size, side in sides))

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the scales' shape: the grid's, or [..., 1] for a per-tensor scale."""
        return (*shape[:-2], 1) if self.is_per_tensor else self.grid_shape(shape)

    def codes_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the bytes that hold the codes."""
        return (*shape[:-1], shape[-1] * self.bits // 8)

    def nbytes(self, shape: Sequence[int]) -> int:
        """Count the bytes of the codes and all scales."""
        scales = math.prod(self.grid_shape(shape)) * self.scale_type.bits // 8
        global_scales = 4 * math.prod(shape[:-2]) if self.has_global_scale else 0
        return math.prod(self.codes_shape(shape)) + scales + global_scales

    def check_width(self, width: int, name: str) -> None:
        """Refuse a width that ends in a partial group, which no reader of such a format takes."""
        group = self.block[1] or 1
        if self.is_grouped and width % group:
            raise LowrollError(
                f"Cannot quantize {name} to {self.name}: its width, {width}, is not a multiple of "
                f"{group}. Keep it (--keep), or use fp8_block, which takes any shape."
            )

    def for_inputs(self, activations: str) -> "Scheme | None":
        """Return the scheme of a layer's input, in which each token is its own matrix [1, K]."""
        if activations == "none":
            return None
        if activations == "int8" or (self.is_int8 and self.is_grouped):
            return INT8_INPUTS
        if self.scale_rule == "mse":
            return _FORMATS[self.name]
        return replace(self, block=(None, None)) if self.block[1] is None else self


def integer_scheme(bits: int, group_size: int | None, scale_type: Element = BF16) -> Scheme:
    """Return a scheme of symmetric integers, with a scale for each group or else for each row."""
    element = {4: INT4, 8: INT8}[bits]
    rule = _RULES[element][0]
    return Scheme(element=element, block=(1, group_size), scale_type=scale_type, scale_rule=rule)


INT8_INPUTS = integer_scheme(8, 32, FP32)
"""The inputs of `int8`, and of `activations="int8"`. A token's last group may be partial."""

_FORMATS = {
    "bf16": None,
    "fp8_block": Scheme(),
    "fp8_block_ue8m0": Scheme(scale_rule="ue8m0"),
    "fp8_tensor": Scheme(block=(None, None)),
    "fp8_channel": Scheme(block=(1, None)),
    "nvfp4": Scheme(element=E2M1, block=(1, 16), scale_type=E4M3, scale_rule="modelopt"),
    "mxfp4": Scheme(element=E2M1, block=(1, 32), scale_type=E8M0, scale_rule="even"),
    "mxfp8": Scheme(block=(1, 32), scale_type=E8M0, scale_rule="rceil"),
    "int8": integer_scheme(8, 32),
    "int8_channel": integer_scheme(8, None, FP32),
    "int4": integer_scheme(4, 32),
}
_SEARCHED = {
    f"{name}_mse": replace(scheme, scale_rule="mse")
    for name, scheme in _FORMATS.items()
    if scheme and scheme.is_fp4
}
_ALIASES = {"fp8": "fp8_block"}
FORMATS = tuple(_FORMATS)


def format_name(format: str) -> str:
    """Resolve a format's name or alias to its proper name."""
    check_choice("format", format, [*_FORMATS, *_SEARCHED, *_ALIASES])
    return _ALIASES.get(format, format)


def scheme_for(format: str) -> Scheme | None:
    """Look up a format's scheme. It is None for `bf16`, which quantizes nothing."""
    return (_FORMATS | _SEARCHED)[format_name(format)]


def full_name(scheme: Scheme | None) -> str:
    """Return the name for which `scheme_for` gives exactly this scheme."""
    for name, known in (_FORMATS | _SEARCHED).items():
        if known == scheme:
            return name
    raise LowrollError(f"No format has a name for {scheme}.")


def activations_for(scheme: Scheme | None, activations: str | None) -> str:
    """Validate how a layer's input is to be quantized. None asks for the scheme's default."""
    choices = scheme.activation_choices if scheme else ["none"]
    if activations is None:
        return choices[0]
    if activations == "int8" and scheme and scheme.is_int8:  # It names the same inputs.
        return "dynamic"
    check_choice(f"{scheme.name if scheme else 'bf16'} activations", activations, choices)
    return activations
