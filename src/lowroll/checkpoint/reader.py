"""A checkpoint in any dialect, read as it is stored, a little at a time."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from lowroll.checkpoint.decoding import decode, layout_faults, positive
from lowroll.checkpoint.dialects import Declaration, divides, read_declaration
from lowroll.checkpoint.files import TensorFiles, TensorHeader, Tensors
from lowroll.checkpoint.inventory import Inventory, StoredWeight, take_inventory
from lowroll.errors import LowrollError
from lowroll.kernels import check_tensor
from lowroll.planning import Entry, Plan, meta_model, read_config
from lowroll.weights.extra_keys import Extras
from lowroll.weights.scales import CalibratedScales
from lowroll.weights.shards import (
    Coverage,
    WeightShard,
    check_shape,
    check_tied,
    split_into_shards,
    unknown_tensor,
)

# Stacks of experts are read in slices of about this many values, which bounds the memory needed.
_SLICE = 2**24


class Checkpoint:
    """The weights of a folder or a Hub model. Every file's header is read at once.

    Attributes:
        tensors: what the files hold.
        declaration: what the configuration says of it; None if nothing is declared quantized.
    """

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.declaration: Declaration | None = read_declaration(model)
        self.tensors: Tensors = TensorFiles(model)
        self._model: str | os.PathLike[str] | None = model

    @classmethod
    def of(cls, tensors: Tensors) -> "Checkpoint":
        """Unquantized tensors that are in no file."""
        checkpoint = cls.__new__(cls)
        checkpoint.declaration, checkpoint.tensors, checkpoint._model = None, tensors, None
        return checkpoint

    def inventory(self, plan: Plan) -> Inventory:
        """The weights of each entry: all there, each once, and shaped as declared."""
        inventory = take_inventory(plan, self.tensors.headers, self.declaration)
        coverage = Coverage(plan)
        for weights in inventory.placed.values():
            for stored in weights:
                self.check_layout(stored)
                assert stored.place
                twins = stored.place.entry.tied and not any(each.quantized for each in weights)
                if stored is weights[0] or not twins:
                    coverage.add(stored.place)
        if coverage.missing() and inventory.strays:
            self._refuse_strays(plan, inventory)
        coverage.check_complete()
        weights = [stored for each in inventory.placed.values() for stored in each]
        if self.declaration and self.declaration.rules and not any(s.quantized for s in weights):
            raise LowrollError(
                f"{self.declaration.path} declares quantized weights, but no tensor is quantized. "
                "If they were dequantized, remove the declaration."
            )
        return inventory

    def check_layout(self, stored: StoredWeight) -> None:
        if stored.quantized:
            for fault in layout_faults(stored, self.declaration):
                raise LowrollError(fault)
            assert self.declaration
            for key, names in self.declaration.ignored.items():
                if stored.module in names:
                    raise LowrollError(
                        f"{self.declaration.path} lists {stored.module} under {key}, but its "
                        "tensors are quantized."
                    )
        elif stored.place and stored.codes:
            check_shape(stored.place, stored.codes.shape)

    @cached_property
    def _extras(self) -> Extras | tuple[()]:
        return () if self._model is None else Extras(meta_model(read_config(self._model)))

    def _refuse_strays(self, plan: Plan, inventory: Inventory) -> None:
        for stray in inventory.strays:
            if stray.name not in self._extras:
                raise unknown_tensor(plan, stray.header.name)

    def stored_plan(self, unquantized: Plan) -> Plan | None:
        """The plan that these files follow, given the model's `bf16` one; None if unquantized."""
        if self.declaration is None or not self.declaration.rules:
            return None
        placed = self.inventory(unquantized).placed
        entries = tuple(_as_stored(entry, placed[entry.name]) for entry in unquantized.entries)
        formats = dict.fromkeys(entry.scheme.name for entry in entries if entry.scheme)
        return replace(unquantized, format="+".join(sorted(formats)) or "bf16", entries=entries)

    def parts(self, plan: Plan) -> Iterator[WeightShard]:
        """All of the model's values as they are stored, placed in the entries of any plan of it."""
        inventory = self.inventory(plan)
        self._refuse_strays(plan, inventory)
        for entries in fused_groups(plan):
            for entry in entries:
                yield from self.read(inventory.placed[entry.name])

    def read(self, weights: list[StoredWeight]) -> Iterator[WeightShard]:
        """The parts of one entry, given its weights. An expert's gate and up come together."""
        for stored, experts in _slices(self.without_twins(weights)):
            place = stored.place
            assert place
            if not stored.quantized:
                tensor = self.tensors.read(stored.name)
                check_tensor(tensor, stored.name)
                yield from split_into_shards(place, tensor, experts)
            elif place.entry.is_matrix and not place.piece.rearranged:
                values = decode(stored, self.tensors, experts)
                for half, each in zip(place.halves, values, strict=True):
                    yield WeightShard(place.entry, stored.name, each, experts.start, half)
            else:
                raise LowrollError(
                    f"Cannot read {stored.name} ({place.entry.role.value}) as a quantized matrix."
                )

    def without_twins(self, weights: list[StoredWeight]) -> list[StoredWeight]:
        """Tied weights may be stored under each of their names, if they are equal."""
        if not (weights and weights[0].place and weights[0].place.entry.tied):
            return weights
        first, read = weights[0].name, self.tensors.read
        for twin in weights[1:]:
            check_tied(first, read(first), twin.name, read(twin.name))
        return weights[:1]

    def scales(self, plan: Plan) -> CalibratedScales:
        """The calibrated scales that are stored. Where several are to be one, the largest."""
        scales = CalibratedScales()
        if self.declaration is None:
            return scales
        inventory = self.inventory(plan)
        for entry in plan.entries:
            for stored in inventory.placed[entry.name]:
                if stored.quantized and stored.rule and stored.rule.activations == "static":
                    assert stored.input_scale
                    scale = self._largest(stored.input_scale)
                    scales.inputs[entry.group] = max(scale, scales.inputs.get(entry.group, 0.0))
        if self.declaration.kv_format == "fp8":
            for module, (keys, values) in inventory.kv.items():
                if keys is None or values is None:
                    side = "key" if keys is None else "value"
                    raise LowrollError(f"The KV cache's {side} scale for {module} is missing.")
                scales.kv[module] = self._largest(keys), self._largest(values)
        return scales

    def _largest(self, header: TensorHeader) -> float:
        values = positive(self.tensors, header)
        return (values.reciprocal() if divides(header.name) else values).max().item()


def fused_groups(plan: Plan) -> list[list[Entry]]:
    """The plan's entries, with those that servers fuse side by side."""
    groups: dict[str, list[Entry]] = {}
    for entry in plan.entries:
        groups.setdefault(entry.group, []).append(entry)
    return list(groups.values())


def _slices(weights: Iterable[StoredWeight]) -> list[tuple[StoredWeight, range]]:
    slices = []
    for stored in weights:
        assert stored.place
        experts, step = stored.place.experts, 1
        if stored.place.is_stack:
            _, rows, columns = stored.place.entry.part_shape
            step = max(1, _SLICE // max(1, rows * columns))
        slices += [(stored, experts[at : at + step]) for at in range(0, len(experts), step)]
    return sorted(slices, key=lambda pair: pair[1].start)


def _as_stored(entry: Entry, weights: list[StoredWeight]) -> Entry:
    def precision(stored: StoredWeight) -> tuple[object, ...] | None:
        rule = stored.rule
        return (rule.scheme, rule.activations) if rule and stored.quantized else None

    for stored in weights:
        if precision(stored) != precision(weights[0]):
            raise LowrollError(
                f"{weights[0].module} and {stored.module} are stored in different precisions, but "
                f"they run as one tensor, {entry.name}. `lowroll convert` can make them alike."
            )
    if not weights or not entry.is_matrix:
        return entry
    if (rule := weights[0].rule) and weights[0].quantized:
        reason = f"{entry.role.value}, stored quantized"
        return replace(entry, scheme=rule.scheme, activations=rule.activations, reason=reason)
    return replace(entry, reason=f"{entry.role.value}, stored unquantized")
