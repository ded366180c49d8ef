"""A checkpoint that is opened for checking. Unlike loading, this takes whatever the files hold."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from lowroll.checkpoint import Checkpoint, StoredWeight, WeightStorage
from lowroll.checkpoint.decoding import decode
from lowroll.checkpoint.files import config_path
from lowroll.checkpoint.inventory import take_inventory
from lowroll.checkpoint.reader import check_before_download
from lowroll.formats import QuantizedTensor
from lowroll.planning import Entry, Plan, make_plan, meta_model, read_config
from lowroll.planning.plan_file import with_entries
from lowroll.weights.extra_keys import ExtraKeys
from lowroll.weights.shards import split_into_shards

Values = Tensor | QuantizedTensor


class Matrix(NamedTuple):
    """One matrix [1, N, K] of a weight: one part of one expert."""

    expert: int
    part: int
    values: Values


class CheckedCheckpoint:
    """A checkpoint under examination. Its headers and configs are read at once, or else raise.

    Attributes:
        hf_model: the model on the meta device.
        extras: the unexpected keys that are allowed.
        bf16_plan: the model's plan with nothing quantized.
        weights: all that the files hold, with the unexpected ones last.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        check_before_download(location, read_config(location))
        self.config = read_config(location, download=True)
        self.config_path = config_path(location)
        self.reader = Checkpoint(location)
        self.tensors = self.reader.tensors
        self.quant_config = self.reader.quant_config
        self.dialect = self.quant_config.dialect if self.quant_config else None
        self.hf_model = meta_model(self.config)
        self.extras = ExtraKeys(self.hf_model)
        self.bf16_plan = make_plan(self.hf_model)
        self.inventory = take_inventory(self.bf16_plan, self.tensors.headers, self.quant_config)
        self.weights = self.inventory.expected + self.inventory.unexpected

    @cached_property
    def plan(self) -> Plan:
        """The plan that the files follow. An entry counts as quantized if any of it is."""
        by_name = {weight.name: weight for weight in self.weights}

        def as_stored(entry: Entry) -> Entry:
            # A tensor that loading splits is mapped to only one of its entries.
            shared = [by_name[piece.name] for piece in entry.pieces[:1] if piece.name in by_name]
            weights = self.inventory.by_entry[entry.name] or shared
            rule = next((weight.rule for weight in weights if weight.quantized), None)
            return replace(entry, scheme=rule.scheme) if rule else entry

        return with_entries(self.bf16_plan, [as_stored(entry) for entry in self.bf16_plan.entries])

    def matrices(self, weight: StoredWeight, experts: range | None = None) -> Iterator[Matrix]:
        """Read a weight whose headers are valid, an expert at a time. Invalid values raise."""
        weight = without_opaque_mapping(weight)
        if mapping := weight.mapping:
            experts = mapping.experts if experts is None else experts
        else:
            experts = range(WeightStorage.of(weight).num_experts if weight.quantized else 1)
        for expert in experts:
            parts = self._read_parts(weight, range(expert, expert + 1))
            for part, values in zip(mapping.parts if mapping else [0], parts, strict=True):
                yield Matrix(expert, part, values)

    def _read_parts(self, weight: StoredWeight, experts: range) -> Sequence[Values]:
        if weight.quantized:
            return decode(weight, self.tensors, experts)
        tensor = self.tensors.read(weight.name)
        if weight.mapping:
            return [shard.values for shard in split_into_shards(weight.mapping, tensor, experts)]
        return [tensor.flatten(0, -2)[None] if tensor.ndim > 1 else tensor.view(1, 1, -1)]


def without_opaque_mapping(weight: StoredWeight) -> StoredWeight:
    """Drop a weight's mapping, unless that says how the weight divides into matrices."""
    mapping = weight.mapping
    if mapping and (mapping.tensor.rearranged or not mapping.entry.is_matrix):
        return replace(weight, mapping=None)
    return weight
