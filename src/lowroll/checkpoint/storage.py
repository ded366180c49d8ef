"""The shapes in which a quantized weight's codes and scales are stored."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.checkpoint.dialects import compressed_tensors, mxfp4
from lowroll.checkpoint.inventory import StoredWeight
from lowroll.formats import Scheme
from lowroll.weights.mapping import WeightMapping

_INT4_OFFSET = 8
_INT8_OFFSET = 128  # which turns two's complement into a byte that holds its value plus 128


@dataclass(frozen=True)
class WeightStorage:
    """The arrangement on disk of a weight with `parts` matrices [rows, columns] for each expert.

    Attributes:
        stack: the number of experts, or () if its tensors have no axis for them.
        transposed: whether its codes and scales have their last two axes swapped.
        interleaved: whether the rows of gate and up alternate.
        in_byte_groups: whether its codes have a last axis of 16 bytes, as gpt-oss's do.
        in_words: whether its codes are integers that fill int32s from the low end, each with half
            of its range added. Other integers have an int8 each, even those of 4 bits.
    """

    scheme: Scheme
    stack: tuple[int, ...]
    rows: int
    columns: int
    parts: int = 1
    transposed: bool = False
    interleaved: bool = False
    in_byte_groups: bool = False
    in_words: bool = False

    @classmethod
    def of(cls, weight: StoredWeight) -> "WeightStorage":
        """Describe a weight that has codes and a rule."""
        assert weight.rule
        assert weight.codes
        scheme = weight.rule.scheme
        if weight.mapping and weight.mapping.entry.is_matrix:
            return cls.for_mapping(weight.mapping, scheme, weight.codes.name)
        # The plan has no such matrix, so only the codes tell its shape.
        shape = weight.codes.shape
        rows, width = (1, 1, *shape)[-2:]  # The ones pad a scalar or a vector.
        stack = shape[:1] if len(shape) > 2 else ()
        in_words = _is_in_words(scheme, weight.codes.name)
        return cls(
            scheme, stack, rows, width * _codes_per_item(scheme, in_words), in_words=in_words
        )

    @classmethod
    def for_mapping(
        cls, mapping: WeightMapping, scheme: Scheme, codes_name: str
    ) -> "WeightStorage":
        """Describe a matrix of the plan. Only the suffix of `codes_name` matters."""
        in_byte_groups = codes_name.endswith(mxfp4.BLOCKS.codes)
        _, rows, columns = mapping.entry.part_shape
        parts = len(mapping.parts)
        transposed = mapping.transposed and not in_byte_groups
        interleaved = mapping.entry.interleaved and parts == 2
        stack = mapping.tensor.shape[:-2]
        in_words = _is_in_words(scheme, codes_name)
        return cls(
            scheme, stack, rows, columns, parts, transposed, interleaved, in_byte_groups, in_words
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantized weight."""
        return *self.stack, self.parts * self.rows, self.columns

    @property
    def num_experts(self) -> int:
        """The length of the stack. A plain matrix counts as one expert."""
        return self.stack[0] if self.stack else 1

    def _shape_on_disk(self, rows: int, columns: int) -> tuple[int, ...]:
        sides = self.parts * rows, columns
        return *self.stack, *(sides[::-1] if self.transposed else sides)

    @property
    def codes_shape(self) -> tuple[int, ...]:
        width = self.columns // _codes_per_item(self.scheme, self.in_words)
        shape = self._shape_on_disk(self.rows, width)
        return (*shape[:-1], shape[-1] // 16, 16) if self.in_byte_groups else shape

    @property
    def column_multiple(self) -> int:
        """What the width must be a multiple of, to end on a whole group, int32 or byte."""
        if self.scheme.is_grouped:
            return self.scheme.block[1] or 1
        return (32 if self.in_words else 8) // self.scheme.bits

    def exceeds_its_bits(self, stored: Tensor) -> bool:
        """Say whether stored codes that have an int8 each do not all fit their 4 bits."""
        if self.in_words or not self.scheme.is_int4:
            return False
        return bool((stored.view(torch.uint8) + _INT4_OFFSET > 15).any())

    def to_codes(self, stored: Tensor) -> Tensor:
        """Turn stored codes [..., N, width] into the bytes that a `QuantizedTensor` holds."""
        codes = stored.contiguous().view(torch.uint8)
        if self.scheme.is_int4 and not self.in_words:
            nibbles = codes + _INT4_OFFSET
            return nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        return codes ^ _INT8_OFFSET if self.in_words and self.scheme.is_int8 else codes

    def from_codes(self, codes: Tensor) -> Tensor:
        """Turn a `QuantizedTensor`'s bytes into words if they are written so, or leave them."""
        # Flipping the top bit is its own inverse.
        return self.to_codes(codes).view(torch.int32) if self.in_words else codes

    @property
    def overall_shapes(self) -> list[tuple[int, ...]]:
        """The accepted shapes of an overall scale: one number in all, per expert or per part."""
        return [self.stack, (*self.stack, 1), (*self.stack, self.parts), (), (1,), (1, 1)]

    @property
    def scale_shapes(self) -> list[tuple[int, ...]]:
        """The accepted shapes of the weight's scale, the usual one first."""
        if self.scheme.is_per_tensor:
            return [*self.overall_shapes, (*self.stack, 1, 1)]
        down, across = self.scheme.grid_shape((self.rows, self.columns))
        # ModelOpt adds two axes for blocks, and drops one for channels.
        shapes = [self._shape_on_disk(down, across), (*self.stack, self.parts * down, 1, across, 1)]
        return [*shapes, (*self.stack, self.parts * down)] if across == 1 else shapes

    def split(self, tensor: Tensor, experts: range) -> tuple[Tensor, ...]:
        """Split codes or a grid of scales into [experts, rows, columns] for each part."""
        tensor = tensor[experts.start : experts.stop] if self.stack else tensor[None]
        if tensor.ndim != 3:
            tensor = tensor.reshape(*tensor.shape[:2], -1)
        elif self.transposed:
            tensor = tensor.mT
        if self.interleaved:
            return tensor[:, 0::2], tensor[:, 1::2]
        return tensor.chunk(self.parts, dim=1)

    def split_overall(self, tensor: Tensor, experts: range) -> tuple[Tensor, ...]:
        """Split overall scales into [experts, 1] for each part."""
        if self.stack and tensor.numel() > 1:
            tensor = tensor[experts.start : experts.stop].reshape(len(experts), -1)
        else:
            tensor = tensor.reshape(1, -1)
        return tensor.expand(len(experts), self.parts).chunk(self.parts, dim=1)

    def overall_by_expert(self, tensor: Tensor, experts: range) -> Iterator[tuple[int, float]]:
        """Yield each expert with its overall scale, once for each part."""
        for part in self.split_overall(tensor, experts):
            yield from zip(experts, part.flatten().tolist(), strict=True)


def _is_in_words(scheme: Scheme, codes_name: str) -> bool:
    return scheme.is_integer and codes_name.endswith(compressed_tensors.PACKED.codes)


def _codes_per_item(scheme: Scheme, in_words: bool) -> int:
    """Count the codes in one element of the stored tensor."""
    if in_words:
        return 32 // scheme.bits
    return 1 if scheme.is_integer else 8 // scheme.bits
