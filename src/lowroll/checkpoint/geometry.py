"""How the codes and scales of a quantized weight are shaped on disk."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.checkpoint.dialects import mxfp4
from lowroll.checkpoint.inventory import StoredWeight
from lowroll.formats import Scheme
from lowroll.weights.mapping import WeightMapping


@dataclass(frozen=True)
class Geometry:
    """A stored weight as `parts` matrices [rows, columns] for each expert.

    Attributes:
        stack: the number of experts, or () if its tensors have no axis for them.
        transposed: whether its codes and scales have their last two axes swapped.
        grouped: whether its codes are in gpt-oss's groups of 16 bytes.
    """

    scheme: Scheme
    stack: tuple[int, ...]
    rows: int
    columns: int
    parts: int = 1
    transposed: bool = False
    interleaved: bool = False
    grouped: bool = False

    @classmethod
    def of(cls, stored: StoredWeight) -> "Geometry":
        """For a weight with codes and a rule. Where the plan has no matrix, the codes tell."""
        assert stored.rule
        assert stored.codes
        scheme, place = stored.rule.scheme, stored.place
        if place and place.entry.is_matrix:
            return cls.at(place, scheme, stored.codes.name)
        *stack, rows, width = (1, 1, *stored.codes.shape)[-max(2, len(stored.codes.shape)) :]
        return cls(scheme, tuple(stack[:1]), rows, width * 8 // scheme.element.bits)

    @classmethod
    def at(cls, place: WeightMapping, scheme: Scheme, codes_name: str) -> "Geometry":
        grouped = codes_name.endswith(mxfp4.BLOCKS.codes)
        _, rows, columns = place.entry.part_shape
        parts = len(place.halves)
        return cls(
            scheme,
            place.piece.shape[:-2],
            rows,
            columns,
            parts,
            transposed=place.transposed and not grouped,
            interleaved=place.entry.interleaved and parts == 2,
            grouped=grouped,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stack, self.parts * self.rows, self.columns

    def _on_disk(self, rows: int, columns: int) -> tuple[int, ...]:
        sides = self.parts * rows, columns
        return *self.stack, *(sides[::-1] if self.transposed else sides)

    @property
    def codes_shape(self) -> tuple[int, ...]:
        shape = self._on_disk(*self.scheme.codes_shape((self.rows, self.columns)))
        return (*shape[:-1], shape[-1] // 16, 16) if self.grouped else shape

    @property
    def overall_shapes(self) -> list[tuple[int, ...]]:
        """One number for everything, for each expert, or for each of its parts."""
        return [self.stack, (*self.stack, 1), (*self.stack, self.parts), (), (1,), (1, 1)]

    @property
    def scale_shapes(self) -> list[tuple[int, ...]]:
        """The usual one first. ModelOpt drops an axis for channels, and adds two for blocks."""
        if self.scheme.block == (None, None):
            return [*self.overall_shapes, (*self.stack, 1, 1)]
        down, across = self.scheme.grid_shape((self.rows, self.columns))
        shapes = [self._on_disk(down, across), (*self.stack, self.parts * down, 1, across, 1)]
        return [*shapes, (*self.stack, self.parts * down)] if across == 1 else shapes

    def split(self, tensor: Tensor, experts: range) -> tuple[Tensor, ...]:
        """Codes or a grid of scales, as [experts, rows, columns] for each part."""
        tensor = tensor[experts.start : experts.stop] if self.stack else tensor[None]
        if tensor.ndim == 3:
            tensor = tensor.mT if self.transposed else tensor
        else:
            tensor = tensor.reshape(*tensor.shape[:2], -1)
        if self.interleaved:
            return tensor[:, 0::2], tensor[:, 1::2]
        return tensor.chunk(self.parts, dim=1)

    def split_overall(self, tensor: Tensor, experts: range) -> tuple[Tensor, ...]:
        """Scales for whole matrices, as [experts, 1] for each part."""
        if self.stack and tensor.numel() > 1:
            tensor = tensor[experts.start : experts.stop].reshape(len(experts), -1)
        else:
            tensor = tensor.reshape(1, -1)
        return tensor.expand(len(experts), self.parts).chunk(self.parts, dim=1)


def fuse(halves: Sequence[Tensor], interleaved: bool) -> Tensor:
    """[..., N, K] for each of gate and up, as one [..., 2N, K]."""
    if len(halves) == 1:
        return halves[0]
    return torch.stack(list(halves), dim=-2 if interleaved else -3).flatten(-3, -2)
