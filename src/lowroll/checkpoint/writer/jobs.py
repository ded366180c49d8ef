"""A conversion as a list of jobs. What each writes is known before any of them runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.decoding import decode, positive
from lowroll.checkpoint.files import TensorHeader
from lowroll.checkpoint.geometry import Geometry
from lowroll.checkpoint.inventory import Inventory, StoredWeight
from lowroll.checkpoint.reader import fused_groups
from lowroll.checkpoint.writer.encoding import (
    Plain,
    Quantized,
    Write,
    constant,
    kv_constants,
    places_for,
    route,
    unstacked_modules,
)
from lowroll.checkpoint.writer.spec import OutputSpec
from lowroll.formats import QuantizedTensor
from lowroll.kernels import Backend, check_finite
from lowroll.planning import Entry
from lowroll.weights import CalibratedScales, WeightShard, quantize_weights


@dataclass(frozen=True)
class WriteJob:
    """Fills some tensors, whole. An interrupted conversion goes on at the start of one."""

    headers: list[TensorHeader]
    run: Callable[[], Iterator[Write]]

    @property
    def nbytes(self) -> int:
        return sum(header.nbytes for header in self.headers)


class WriteJobs:
    """Iterates over the jobs that turn a checkpoint into the target."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        inventory: Inventory,
        target: OutputSpec,
        scales: CalibratedScales,
        backend: Backend,
    ) -> None:
        self._checkpoint, self._inventory, self._target = checkpoint, inventory, target
        self._scales, self._backend = scales, backend
        self._unstacked = unstacked_modules(target.plan, target.dialect)

    def __iter__(self) -> Iterator[WriteJob]:
        for entries in fused_groups(self._target.plan):
            if all(e.is_matrix and not any(p.rearranged for p in e.pieces) for e in entries):
                yield self._matrices(entries)
            else:
                for entry in entries:
                    weights = self._checkpoint.without_twins(self._inventory.placed[entry.name])
                    yield from map(self._as_it_is, weights)
        yield from map(self._as_it_is, self._inventory.strays)
        if self._target.kv_format == "fp8":
            yield self._kv_scales()

    def _matrices(self, entries: list[Entry]) -> WriteJob:
        """Matrices that are fused, and so may share a scale."""
        outputs = {out.place.piece.name: out for entry in entries for out in self._outputs(entry)}
        constants = [
            (out.input_scale(), self._scales.inputs[out.place.entry.group])
            for out in outputs.values()
            if isinstance(out, Quantized) and out.place.entry.activations == "static"
        ]

        def run() -> Iterator[Write]:
            plan = replace(self._target.plan, entries=tuple(entries))
            parts = quantize_weights(plan, self._parts(entries), self._backend)
            for place, first, halves in route([out.place for out in outputs.values()], parts):
                yield from outputs[place.piece.name].writes(first, halves)
            yield from (constant(*each) for each in constants)

        headers = [header for out in outputs.values() for header in out.headers()]
        return WriteJob([*headers, *(header for header, _ in constants)], run)

    def _outputs(self, entry: Entry) -> list[Plain | Quantized]:
        places, dialect = places_for(entry, self._unstacked), self._target.dialect
        if entry.scheme and dialect:
            return [Quantized(place, dialect) for place in places]
        weights = self._inventory.placed[entry.name]
        dtypes = {s.codes.dtype if s.codes and not s.quantized else torch.bfloat16 for s in weights}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        return [Plain(place, dtype) for place in places]

    def _parts(self, entries: list[Entry]) -> Iterator[WeightShard]:
        weights = [self._inventory.placed[entry.name] for entry in entries]
        afresh = self._must_share_anew(entries, [stored for each in weights for stored in each])
        for each in weights:
            for part in self._checkpoint.read(each):
                if afresh and isinstance(part.values, QuantizedTensor):
                    part = replace(part, values=part.values.dequantize())
                yield part

    def _must_share_anew(self, entries: list[Entry], weights: list[StoredWeight]) -> bool:
        """Whether codes that are already in the target's scheme lack a common overall scale."""
        scheme = entries[0].scheme
        if not scheme or not scheme.has_overall_scale:
            return False
        if not all(s.quantized and s.rule and s.rule.scheme == scheme for s in weights):
            return True
        seen: dict[int, float] = {}
        for stored in weights:
            header = stored.global_scale or stored.scale
            assert header
            assert stored.place
            experts, values = stored.place.experts, positive(self._checkpoint.tensors, header)
            for half in Geometry.of(stored).split_overall(values, experts):
                for expert, value in zip(experts, half.flatten().tolist(), strict=True):
                    if seen.setdefault(expert, value) != value:
                        return True
        return False

    def _as_it_is(self, stored: StoredWeight) -> WriteJob:
        """A tensor that is not quantized here. If it was before, it becomes BF16."""
        assert stored.codes
        name = stored.name
        if stored.place and len(pieces := stored.place.entry.pieces) == 1:
            name = name if pieces[0].rearranged else pieces[0].name
        if stored.quantized:
            header = TensorHeader(name, torch.bfloat16, Geometry.of(stored).shape)
            return WriteJob([header], partial(self._dequantize, stored, name))
        return WriteJob([replace(stored.codes, name=name)], partial(self._copy, stored, name))

    def _copy(self, stored: StoredWeight, name: str) -> Iterator[Write]:
        tensor = self._checkpoint.tensors.read(stored.name)
        if stored.place and tensor.is_floating_point() and tensor.itemsize > 1:
            check_finite(tensor, stored.name)
        yield Write(name, tensor)

    def _dequantize(self, stored: StoredWeight, name: str) -> Iterator[Write]:
        for expert in range(*Geometry.of(stored).stack or [1]):
            for part in decode(stored, self._checkpoint.tensors, range(expert, expert + 1)):
                yield Write(name, part.dequantize().bfloat16(), expert)

    def _kv_scales(self) -> WriteJob:
        assert self._target.dialect
        constants = kv_constants(self._target.plan, self._target.dialect, self._scales)
        return WriteJob(
            [header for header, _ in constants], lambda: (constant(*c) for c in constants)
        )
