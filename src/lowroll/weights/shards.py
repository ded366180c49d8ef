"""Splitting named tensors, however they are stacked or fused, into shards of a plan's entries."""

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
from lowroll.planning.modules import experts_module
from lowroll.weights.extra_keys import is_named_extra
from lowroll.weights.mapping import WeightMap, WeightMapping, saved_mappings, unstacked_mappings


@dataclass(frozen=True, eq=False)
class WeightShard:
    """Some consecutive experts of one part of an entry: the unit of loading and quantizing.

    Attributes:
        entry: what the values belong to.
        name: the name of the tensor that they came in.
        values: for a matrix, [experts, N, K] of `entry.part_shape`; otherwise all of the entry.
        first_expert: the index of the first of those experts; 0 for a plain matrix.
        part: 1 for the up projection of a fused entry, else 0.
        origin: the tensor that they came in, so that an error can give a position in it.
    """

    entry: Entry
    name: str
    values: Tensor | QuantizedTensor
    first_expert: int = 0
    part: int = 0
    origin: Tensor | None = None

    @property
    def floats(self) -> Tensor:
        """The values, dequantized if they are quantized."""
        return self.values if isinstance(self.values, Tensor) else self.values.dequantize()


def split_parts(entry: Entry, stack: Tensor) -> tuple[Tensor, ...]:
    """Return views of gate and up in an entry's [..., N, K], or one view if it is not fused."""
    if entry.interleaved:
        return stack[..., 0::2, :], stack[..., 1::2, :]
    return stack.chunk(entry.parts, dim=-2)


def split_into_shards(mapping: WeightMapping, tensor: Tensor, experts: range) -> list[WeightShard]:
    """Split these experts of an unquantized tensor into a shard for each part, without copying."""
    entry = mapping.entry
    name = mapping.tensor.name
    if mapping.tensor.rearranged and entry.role is Role.TOWER:  # The engine runs no tower.
        return []
    if mapping.tensor.rearranged:
        raise LowrollError(f"transformers rearranges {name} in a way that lowroll cannot follow.")
    if not entry.is_matrix:
        return [WeightShard(entry, name, tensor, origin=tensor)]
    stack = tensor[experts.start : experts.stop] if mapping.is_stack else tensor[None]
    stack = stack.mT if mapping.transposed else stack
    views = split_parts(entry, stack) if mapping.tensor.part is None else [stack]
    return [
        WeightShard(entry, name, view, experts.start, part, tensor)
        for part, view in zip(mapping.parts, views, strict=True)
    ]


def check_shape(mapping: WeightMapping, shape: Sequence[int]) -> None:
    """Refuse a tensor whose shape is not the planned one."""
    if tuple(shape) != mapping.tensor.shape:
        raise LowrollError(
            f"The tensor {mapping.tensor.name} has the shape {list(shape)}, but the model's "
            f"configuration calls for {list(mapping.tensor.shape)}."
        )


def _ids_as_fp32(table: Tensor, name: str) -> Tensor:
    """Widen a table of expert ids to fp32, in which small tensors travel, and which is exact."""
    dtype = getattr(table, "dtype", None)
    if dtype in (torch.bfloat16, torch.float16):
        raise LowrollError(f"{name} holds expert ids, which {dtype} may round. Give integers.")
    return table.float() if dtype in (torch.int32, torch.int64) else table


def check_tied(first_name: str, first: Tensor, name: str, tensor: Tensor) -> None:
    """Refuse two tensors that the configuration ties, if their values differ."""
    if not (first.is_set_to(tensor) or torch.equal(first, tensor)):
        check_finite(tensor, name)  # A NaN differs from itself, and has a better message.
        raise LowrollError(
            f"The configuration ties {name} to {first_name}, but their values differ. "
            "If they are meant to, set tie_word_embeddings to false, or build the engine from the "
            "model that holds both."
        )


def unknown_tensor_error(plan: Plan, name: object) -> LowrollError:
    """Make the error for a tensor that the model lacks, with the nearest names that it has."""
    known = [*plan.quantized, *plan.kept, *(entry.name for entry in plan.entries)]
    return LowrollError(
        f"Unknown tensor {name!r}: this {plan.model_type} model has none of that name."
        + suggestion(name, known)
    )


class Coverage:
    """A record of the values that have arrived, to check that each comes exactly once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._names: set[str] = set()
        # Each entry has flags [experts, parts].
        self._arrived = {
            entry.name: np.zeros((entry.part_shape[0] if entry.is_matrix else 1, entry.parts), bool)
            for entry in plan.entries
        }

    def _flags(self, mapping: WeightMapping) -> np.ndarray:
        experts, parts = mapping.experts, mapping.parts
        flags = self._arrived[mapping.entry.name]
        return flags[experts.start : experts.stop, parts.start : parts.stop]

    def add(self, mapping: WeightMapping) -> None:
        """Record a tensor, and refuse it if any of its values has arrived before."""
        self._names.add(mapping.tensor.name)
        if mapping.tensor.rearranged:  # Where its values lie is unknown, but its name is enough.
            return
        if (flags := self._flags(mapping)).any():
            raise LowrollError(f"The tensor {mapping.tensor.name} was given twice.")
        flags[:] = True

    def missing(self) -> list[str]:
        """Name the tensors that have not arrived, with experts stacked or apart as the rest are."""
        absent: list[str] = []
        for entry in self._plan.entries:
            if self._arrived[entry.name].all():
                continue
            mappings = saved_mappings(entry)
            if entry.role is Role.EXPERTS and mappings[0].is_stack:
                unstacked = list(unstacked_mappings(entry, experts_module(entry)))
                if any(mapping.tensor.name in self._names for mapping in unstacked):
                    mappings = unstacked
            absent += [
                mapping.tensor.name for mapping in mappings if not self._flags(mapping).all()
            ]
        return [name for name in dict.fromkeys(absent) if name not in self._names]

    def check_complete(self) -> None:
        """Refuse weights of which any is missing."""
        if missing := self.missing():
            raise LowrollError(f"The weights are incomplete; missing: {short_list(missing)}.")


class ShardSplitter:
    """A splitter of whole unquantized models, which keeps its index of names between them."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _weight_map(self) -> WeightMap:
        return WeightMap(self._plan)

    def split(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[WeightShard]:
        """Yield a model's shards as its tensors arrive, in any order. Towers may be left out."""
        needed = tuple(entry for entry in self._plan.entries if entry.role is not Role.TOWER)
        coverage = Coverage(replace(self._plan, entries=needed))
        tied: dict[str, tuple[str, Tensor]] = {}
        for name, tensor in tensors:
            mapping = self._weight_map.get(name, getattr(tensor, "shape", ()))
            if mapping is None and not is_named_extra(self._plan.model_type, name):
                raise unknown_tensor_error(self._plan, name)
            if mapping is None or mapping.entry.role is Role.TOWER:
                continue
            if not mapping.entry.dtype.is_floating_point:
                tensor = _ids_as_fp32(tensor, name)
            check_tensor(tensor, name)
            check_shape(mapping, tensor.shape)
            tensor = tensor.detach()
            if mapping.entry.tied:
                first_name, first = tied.setdefault(mapping.entry.name, (name, tensor))
                if first_name != name:
                    check_tied(first_name, first, name, tensor)
                    continue
            coverage.add(mapping)
            yield from split_into_shards(mapping, tensor, mapping.experts)
        coverage.check_complete()


def shards_of(plan: Plan, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[WeightShard]:
    """Split one whole unquantized model into shards."""
    return ShardSplitter(plan).split(tensors)
