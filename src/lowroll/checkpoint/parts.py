"""From named tensors, however they are stacked or fused, to the matrices of a plan."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError, listing, suggestion
from lowroll.formats import QuantizedTensor
from lowroll.kernels import check_finite, check_tensor
from lowroll.planning import Entry, Piece, Plan


@dataclass(frozen=True, eq=False)
class Part:
    """Some of an entry's values. Gate and up are never in one part.

    Attributes:
        entry: what they belong to.
        name: the tensor that they came in.
        values: for a matrix, [count, N, K] of `entry.part_shape`; otherwise all of the entry.
        first: the first of the `count` experts; 0 for a plain matrix.
        half: 1 for the up projection of a fused entry, else 0.
        origin: the tensor that they came in, so that an error can give a position in it.
    """

    entry: Entry
    name: str
    values: Tensor | QuantizedTensor
    first: int = 0
    half: int = 0
    origin: Tensor | None = None


def halves(entry: Entry, stack: Tensor) -> tuple[Tensor, ...]:
    """Views of gate and up in an entry's fused [..., N, K]; one view if it is not fused."""
    if entry.interleaved:
        return stack[..., 0::2, :], stack[..., 1::2, :]
    return stack.chunk(entry.parts, dim=-2)


class Assembly:
    """Takes a whole model piece by piece, and sees that each value comes exactly once."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.places: dict[str, tuple[Entry, Piece]] = {}
        self._filled: dict[str, np.ndarray] = {}
        self._tied: dict[str, tuple[str, Tensor]] = {}
        for entry in plan.entries:
            wholes = [Piece(name, entry.shape) for name in (entry.name, *entry.tied)]
            self.places |= {piece.name: (entry, piece) for piece in (*wholes, *entry.pieces)}
            experts = entry.part_shape[0] if entry.is_matrix else 1
            self._filled[entry.name] = np.zeros((experts, entry.parts), bool)

    def split(self, name: str, tensor: Tensor) -> list[Part]:
        """The parts of an unquantized tensor, named as on disk or as in memory."""
        if not isinstance(name, str) or name not in self.places:
            raise LowrollError(
                f"Unknown tensor {name!r}: this {self.plan.model_type} model has none of that "
                f"name.{suggestion(name, self.places)}"
            )
        entry, piece = self.places[name]
        check_tensor(tensor, name)
        if tensor.shape != piece.shape:
            raise LowrollError(
                f"The tensor {name} has the shape {list(tensor.shape)}, but the model's "
                f"configuration calls for {list(piece.shape)}."
            )
        if piece.rearranged:
            raise LowrollError(
                f"transformers rearranges {name} in a way that lowroll cannot follow."
            )
        tensor = tensor.detach().cpu()
        if entry.tied and self._repeats_its_twin(entry, name, tensor):
            return []
        if not entry.is_matrix:
            return [self.admit(Part(entry, name, tensor, origin=tensor))]
        stack = tensor if tensor.ndim == 3 else tensor[None]
        stack = stack.mT if entry.transposed else stack
        views = enumerate(halves(entry, stack)) if piece.part is None else [(piece.part, stack)]
        first = piece.expert or 0
        return [self.admit(Part(entry, name, view, first, half, tensor)) for half, view in views]

    def admit(self, part: Part) -> Part:
        count = part.values.shape[0] if part.entry.is_matrix else 1
        region = self._filled[part.entry.name][part.first : part.first + count, part.half]
        if region.any():
            raise LowrollError(f"The tensor {part.name} was given twice.")
        region[:] = True
        return part

    def _repeats_its_twin(self, entry: Entry, name: str, tensor: Tensor) -> bool:
        first_name, first = self._tied.setdefault(entry.name, (name, tensor))
        if first_name != name and not torch.equal(first, tensor):
            check_finite(tensor, name)
            raise LowrollError(
                f"The configuration ties {name} to {first_name}, but their values differ. "
                "If they are meant to, set tie_word_embeddings to false."
            )
        return first_name != name

    def check_complete(self) -> None:
        missing = [
            piece.name
            for entry in self.plan.entries
            for piece in entry.pieces
            if not self._filled[entry.name][_index(piece.expert), _index(piece.part)].all()
        ]
        if missing:
            raise LowrollError(f"The weights are incomplete; missing: {listing(missing)}.")


def _index(index: int | None) -> int | slice:
    return slice(None) if index is None else index


def parts_of(plan: Plan, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Part]:
    """The parts of a whole unquantized model, as its tensors arrive."""
    assembly = Assembly(plan)
    for item in tensors:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise LowrollError(f"Expected (name, tensor) pairs, not {type(item).__name__}.")
        yield from assembly.split(*item)
    assembly.check_complete()
