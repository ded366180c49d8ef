"""From an entry's parts to the tensors that hold them on disk."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lowroll.checkpoint.dialects import Dialect, divides, mxfp4
from lowroll.checkpoint.files import TensorHeader
from lowroll.checkpoint.geometry import Geometry, fuse
from lowroll.checkpoint.inventory import parents_on_disk
from lowroll.formats import E4M3, QuantizedTensor
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.modules import module_of
from lowroll.weights import CalibratedScales, WeightShard
from lowroll.weights.mapping import (
    WeightMapping,
    experts_module,
    saved_mappings,
    unstacked_mappings,
)


class Write(NamedTuple):
    """All of a tensor, or its slices from `first` on."""

    name: str
    values: Tensor
    first: int = 0


def unstacked_modules(plan: Plan, dialect: Dialect | None) -> set[str]:
    """The quantized sets of experts that are written as a matrix for each expert and projection.

    Servers read the scales of a stack only if it is one projection, [E, N, K], named like a linear
    layer's weight. Every dialect but gpt-oss's therefore takes other stacks apart.
    """
    experts = (e for e in plan.entries if e.scheme and e.role is Role.EXPERTS)
    return {
        experts_module(entry)
        for entry in experts
        for place in saved_mappings(entry)[:1]
        if dialect is not mxfp4
        and (place.transposed or len(place.halves) > 1 or not place.piece.name.endswith(".weight"))
    }


def places_for(entry: Entry, unstacked: set[str]) -> list[WeightMapping]:
    if entry.role is Role.EXPERTS and (module := experts_module(entry)) in unstacked:
        return list(unstacked_mappings(entry, module))
    return saved_mappings(entry)


def route(
    places: Sequence[WeightMapping], parts: Iterable[WeightShard]
) -> Iterator[tuple[WeightMapping, int, list[Tensor | QuantizedTensor]]]:
    """Each place's share of the parts: where in it they start, and a stack for each half."""
    by_position = {
        (place.entry.name, place.piece.expert, half): place
        for place in places
        for half in place.halves
    }
    waiting: dict[tuple[str, int], dict[int, Tensor | QuantizedTensor]] = {}
    for part in parts:
        shares: list[tuple[WeightMapping, int, Tensor | QuantizedTensor]]
        if whole := by_position.get((part.entry.name, None, part.half)):
            shares = [(whole, part.first, part.values)]
        else:
            shares = [
                (by_position[part.entry.name, part.first + i, part.half], 0, part.values[i : i + 1])
                for i in range(part.values.shape[0])
            ]
        for place, first, values in shares:
            key = place.piece.name, first
            waiting.setdefault(key, {})[part.half] = values
            if len(waiting[key]) == len(place.halves):
                halves = waiting.pop(key)
                yield place, first, [halves[half] for half in place.halves]


@dataclass(frozen=True)
class Plain:
    """A place that is written unquantized."""

    place: WeightMapping
    dtype: torch.dtype

    def headers(self) -> list[TensorHeader]:
        return [TensorHeader(self.place.piece.name, self.dtype, self.place.piece.shape)]

    def writes(self, first: int, halves: Sequence[Tensor | QuantizedTensor]) -> Iterator[Write]:
        cast = [half.to(self.dtype) for half in halves if isinstance(half, Tensor)]
        values = fuse(cast, self.place.entry.interleaved)
        yield Write(self.place.piece.name, values.mT if self.place.transposed else values, first)


@dataclass(frozen=True)
class Quantized:
    """A place that is written as codes and scales."""

    place: WeightMapping
    dialect: Dialect

    def headers(self) -> list[TensorHeader]:
        """Those of its codes, its scale and any global scale."""
        scheme, module = self.place.entry.scheme, module_of(self.place.piece.name)
        assert scheme
        suffixes = self.dialect.suffixes(scheme)
        geometry = Geometry.at(self.place, scheme, suffixes.codes)
        scale_shape = geometry.scale_shapes[0]
        if scheme.block == (None, None):
            scale_shape = self._overall_shape
        elif scheme.block[1] is None and not self.dialect.KEEPS_UNIT_AXIS:
            scale_shape = scale_shape[:-1]
        codes, scale = (
            torch.float8_e4m3fn if element is E4M3 else element.dtype
            for element in (scheme.element, scheme.scale_type)
        )
        headers = [
            TensorHeader(module + suffixes.codes, codes, geometry.codes_shape),
            TensorHeader(module + suffixes.scale, scale, scale_shape),
            TensorHeader(module + suffixes.global_scale, torch.float32, self._overall_shape),
        ]
        return headers[: 2 + scheme.has_global_scale]

    @property
    def _overall_shape(self) -> tuple[int, ...]:
        return self.place.piece.shape[:-2] or scalar_shape(self.dialect)

    def input_scale(self) -> TensorHeader:
        assert self.place.entry.scheme
        suffix = self.dialect.suffixes(self.place.entry.scheme).input_scale
        return TensorHeader(
            module_of(self.place.piece.name) + suffix, torch.float32, self._overall_shape
        )

    def writes(self, first: int, halves: Sequence[Tensor | QuantizedTensor]) -> Iterator[Write]:
        parts = [half for half in halves if isinstance(half, QuantizedTensor)]
        codes, scale, *overall = (header.name for header in self.headers())
        interleaved = self.place.entry.interleaved
        yield Write(codes, fuse([part.codes for part in parts], interleaved), first)
        yield Write(scale, fuse([part.scale for part in parts], interleaved), first)
        for name in overall:
            (part,) = parts
            assert part.global_scale is not None
            as_it_is = part.inverted == divides(name)
            yield Write(name, part.global_scale if as_it_is else 1 / part.global_scale, first)


def scalar_shape(dialect: Dialect) -> tuple[int, ...]:
    return (1,) if dialect.KEEPS_UNIT_AXIS else ()


def kv_constants(
    plan: Plan, dialect: Dialect, scales: CalibratedScales
) -> list[tuple[TensorHeader, float]]:
    on_disk = parents_on_disk(plan)
    return [
        (TensorHeader(on_disk[module] + suffix, torch.float32, scalar_shape(dialect)), scale)
        for module, pair in scales.kv.items()
        for suffix, scale in zip(dialect.KV_SUFFIXES, pair, strict=True)
    ]


def constant(header: TensorHeader, multiplier: float) -> Write:
    """A calibrated scale, in every element of a tensor."""
    values = torch.full(header.shape, multiplier, dtype=torch.float32)
    return Write(header.name, 1 / values if divides(header.name) else values)
