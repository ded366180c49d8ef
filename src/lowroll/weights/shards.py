"""From named tensors, however they are stacked or fused, to the matrices of a plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError, short_list, suggestion
from lowroll.formats import QuantizedTensor
from lowroll.kernels import check_finite, check_tensor
from lowroll.planning import Entry, Plan, Role
from lowroll.weights.extra_keys import is_named_extra
from lowroll.weights.mapping import (
    WeightMap,
    WeightMapping,
    experts_module,
    saved_mappings,
    unstacked_mappings,
)


@dataclass(frozen=True, eq=False)
class WeightShard:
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


def split_parts(entry: Entry, stack: Tensor) -> tuple[Tensor, ...]:
    """Views of gate and up in an entry's fused [..., N, K]; one view if it is not fused."""
    if entry.interleaved:
        return stack[..., 0::2, :], stack[..., 1::2, :]
    return stack.chunk(entry.parts, dim=-2)


def split_into_shards(place: WeightMapping, tensor: Tensor, experts: range) -> list[WeightShard]:
    """The parts of an unquantized tensor that lie among these experts."""
    entry, name = place.entry, place.piece.name
    if place.piece.rearranged and entry.role is Role.TOWER:  # which nothing here runs
        return []
    if place.piece.rearranged:
        raise LowrollError(f"transformers rearranges {name} in a way that lowroll cannot follow.")
    if not entry.is_matrix:
        return [WeightShard(entry, name, tensor, origin=tensor)]
    stack = tensor[experts.start : experts.stop] if place.is_stack else tensor[None]
    stack = stack.mT if place.transposed else stack
    views = split_parts(entry, stack) if place.piece.part is None else [stack]
    return [
        WeightShard(entry, name, view, experts.start, half, tensor)
        for half, view in zip(place.halves, views, strict=True)
    ]


def check_shape(place: WeightMapping, shape: Sequence[int]) -> None:
    if tuple(shape) != place.piece.shape:
        raise LowrollError(
            f"The tensor {place.piece.name} has the shape {list(shape)}, but the model's "
            f"configuration calls for {list(place.piece.shape)}."
        )


def check_tied(first_name: str, first: Tensor, name: str, tensor: Tensor) -> None:
    if not (first.is_set_to(tensor) or torch.equal(first, tensor)):
        check_finite(tensor, name)
        raise LowrollError(
            f"The configuration ties {name} to {first_name}, but their values differ. "
            "If they are meant to, set tie_word_embeddings to false, or build the engine from the "
            "model that holds both."
        )


def unknown_tensor(plan: Plan, name: object) -> LowrollError:
    known = (piece.name for entry in plan.entries for piece in entry.pieces)
    return LowrollError(
        f"Unknown tensor {name!r}: this {plan.model_type} model has none of that name."
        + suggestion(name, [*known, *(entry.name for entry in plan.entries)])
    )


class Coverage:
    """Sees that each of a model's values comes exactly once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._names: set[str] = set()
        self._filled = {
            entry.name: np.zeros((entry.part_shape[0] if entry.is_matrix else 1, entry.parts), bool)
            for entry in plan.entries
        }

    def _region(self, place: WeightMapping) -> np.ndarray:
        experts, parts = place.experts, place.halves
        return self._filled[place.entry.name][
            experts.start : experts.stop, parts.start : parts.stop
        ]

    def add(self, place: WeightMapping) -> None:
        self._names.add(place.piece.name)
        if place.piece.rearranged:  # nobody knows where it lies, but its name is enough
            return
        if (region := self._region(place)).any():
            raise LowrollError(f"The tensor {place.piece.name} was given twice.")
        region[:] = True

    def missing(self) -> list[str]:
        """The names of what has not come, in the layout of what has."""
        absent: list[str] = []
        for entry in self._plan.entries:
            if not self._filled[entry.name].all():
                places = saved_mappings(entry)
                if entry.role is Role.EXPERTS and places[0].is_stack:
                    apart = list(unstacked_mappings(entry, experts_module(entry)))
                    places = apart if any(p.piece.name in self._names for p in apart) else places
                gaps = (p.piece.name for p in places if not self._region(p).all())
                absent += [name for name in gaps if name not in self._names]
        return list(dict.fromkeys(absent))

    def check_complete(self) -> None:
        if missing := self.missing():
            raise LowrollError(f"The weights are incomplete; missing: {short_list(missing)}.")


class ShardSplitter:
    """Takes whole unquantized models piece by piece, in any order. Towers may be left out."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _places(self) -> WeightMap:
        return WeightMap(self._plan)

    def parts(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[WeightShard]:
        """As the tensors arrive, named as on disk or as in memory."""
        needed = tuple(entry for entry in self._plan.entries if entry.role is not Role.TOWER)
        coverage = Coverage(replace(self._plan, entries=needed))
        tied: dict[str, tuple[str, Tensor]] = {}
        for name, tensor in tensors:
            if (place := self._places.get(name)) is None:
                if is_named_extra(self._plan.model_type, name):
                    continue
                raise unknown_tensor(self._plan, name)
            if place.entry.role is Role.TOWER:
                continue
            check_tensor(tensor, name)
            check_shape(place, tensor.shape)
            tensor = tensor.detach()
            if place.entry.tied:
                first_name, first = tied.setdefault(place.entry.name, (name, tensor))
                if first_name != name:
                    check_tied(first_name, first, name, tensor)
                    continue
            coverage.add(place)
            yield from split_into_shards(place, tensor, place.experts)
        coverage.check_complete()


def shards_of(plan: Plan, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[WeightShard]:
    return ShardSplitter(plan).parts(tensors)
