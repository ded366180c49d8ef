"""The reader of a checkpoint in any dialect, which streams its weights as they are stored."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from lowroll.checkpoint.decoding import decode, header_errors, read_scale
from lowroll.checkpoint.dialects import (
    QuantConfig,
    complete_quant_config,
    is_divisor,
    read_quant_config,
)
from lowroll.checkpoint.files import (
    TensorFiles,
    TensorHeader,
    TensorStore,
    indexed_names,
    is_folder,
)
from lowroll.checkpoint.inventory import Inventory, StoredWeight, stray_names, take_inventory
from lowroll.errors import LowrollError
from lowroll.kernels import check_tensor
from lowroll.planning import Entry, Plan, make_plan, meta_model, read_config
from lowroll.planning.plan_file import with_entries
from lowroll.weights import CalibratedScales, WeightShard
from lowroll.weights.extra_keys import ExtraKeys
from lowroll.weights.lora import fingerprinted, fingerprints
from lowroll.weights.mapping import WeightMap
from lowroll.weights.shards import (
    Coverage,
    check_shape,
    check_tied,
    split_into_shards,
    unknown_tensor_error,
)

# Stacks of experts are read in shards of about this many values, which bounds the memory needed.
_VALUES_PER_SHARD = 2**24


class Checkpoint:
    """The weights of a folder or a Hub model, or unquantized tensors that are in no file.

    Every header is read at once, and the values on demand.

    Attributes:
        tensors: the tensors, by name.
        quant_config: None if nothing is declared quantized.
        weight_files: the safetensors files.
    """

    def __init__(self, model: str | os.PathLike[str] | TensorStore) -> None:
        self.quant_config: QuantConfig | None = None
        self.weight_files: set[Path] = set()
        self._location = None
        if isinstance(model, str | os.PathLike):
            self._location = model
            declared = read_quant_config(model)
            files = TensorFiles(model)
            if declared:
                self.quant_config = complete_quant_config(model, declared, files.headers.values())
            self.weight_files = set(files.paths.values())
            model = files
        self.tensors: TensorStore = model

    def inventory(self, plan: Plan) -> Inventory:
        """Find the weights of each entry, refusing any that is missing, repeated or misshapen."""
        config = self.quant_config
        inventory = take_inventory(plan, self.tensors.headers, config)
        coverage = Coverage(plan)
        for weights in inventory.by_entry.values():
            for weight in weights:
                self.check_headers(weight)
                assert weight.mapping
                is_tied = weight.mapping.entry.tied and not any(w.quantized for w in weights)
                if weight is weights[0] or not is_tied:
                    coverage.add(weight.mapping)
        if coverage.missing():  # an unknown name may be a misspelling of a missing one
            self.refuse_unknown_keys(plan, inventory)
        coverage.check_complete()
        if config and config.rules and not any(weight.quantized for weight in inventory.expected):
            raise LowrollError(
                f"{config.path} declares quantized weights, but no tensor is quantized. "
                "If they were dequantized, remove the declaration."
            )
        return inventory

    def check_headers(self, weight: StoredWeight) -> None:
        """Refuse a weight whose names, dtypes or shapes contradict the config."""
        config = self.quant_config
        if weight.quantized:
            if error := next(header_errors(weight, config), None):
                raise LowrollError(error.message)
            assert config
            for key, modules in config.ignore_sets.items():
                if weight.module in modules:
                    raise LowrollError(
                        f"{config.path} lists {weight.module} under {key}, but its tensors are "
                        "quantized."
                    )
        elif weight.mapping and weight.codes:
            check_shape(weight.mapping, weight.codes.shape)

    def refuse_unknown_keys(
        self, plan: Plan, inventory: Inventory, hf_model: PreTrainedModel | None = None
    ) -> None:
        """Refuse a tensor that the model lacks, unless it is one of the model's extra keys."""
        if not inventory.unknown(()):
            return
        if hf_model is None and self._location:
            hf_model = meta_model(read_config(self._location))
        if unknown := inventory.unknown(ExtraKeys(hf_model) if hf_model else ()):
            raise unknown_tensor_error(plan, unknown[0])

    def stored_plan(self, bf16_plan: Plan) -> Plan | None:
        """Recover the plan that the files follow. It is None if they are unquantized."""
        if self.quant_config is None or not self.quant_config.rules:
            return None
        inventory = self.inventory(bf16_plan)
        self.refuse_unknown_keys(bf16_plan, inventory)
        by_entry = inventory.by_entry
        entries = [_entry_as_stored(entry, by_entry[entry.name]) for entry in bf16_plan.entries]
        return with_entries(bf16_plan, entries)

    def shards(self, plan: Plan) -> Iterator[WeightShard]:
        """Stream all of the model as it is stored, in shards of the entries of any plan of it."""
        inventory = self.inventory(plan)
        self.refuse_unknown_keys(plan, inventory)
        for entries in fused_groups(plan):
            for entry in entries:
                yield from self.read(inventory.by_entry[entry.name])

    def read(self, weights: list[StoredWeight]) -> Iterator[WeightShard]:
        """Stream one entry, given its weights. An expert's gate and up come together."""
        for weight, experts in _expert_ranges(self.drop_tied_copies(weights)):
            mapping = weight.mapping
            assert mapping
            if not weight.quantized:
                tensor = self.tensors.read(weight.name)
                check_tensor(tensor, weight.name)
                yield from split_into_shards(mapping, tensor, experts)
            elif mapping.entry.is_matrix and not mapping.tensor.rearranged:
                parts = decode(weight, self.tensors, experts)
                for part, values in zip(mapping.parts, parts, strict=True):
                    yield WeightShard(mapping.entry, weight.name, values, experts.start, part)
            else:
                raise LowrollError(
                    f"Cannot read {weight.name} ({mapping.entry.role.value}) as a quantized matrix."
                )

    def drop_tied_copies(self, weights: list[StoredWeight]) -> list[StoredWeight]:
        """Keep one of an entry's weights if they are tied, refusing copies that differ."""
        if not (weights and weights[0].mapping and weights[0].mapping.entry.tied):
            return weights
        first = weights[0].name
        for copy in weights[1:]:
            check_tied(first, self.tensors.read(first), copy.name, self.tensors.read(copy.name))
        return weights[:1]

    def fingerprints(self, plan: Plan) -> dict[str, str]:
        """Return what tells this model from another of the same shapes. A few rows are read."""
        by_entry = self.inventory(plan).by_entry
        shards = (s for entry in fingerprinted(plan) for s in self.read(by_entry[entry.name][:1]))
        return fingerprints((s.entry, s.values) for s in shards if isinstance(s.values, Tensor))

    def scales(self, plan: Plan) -> CalibratedScales:
        """Read the stored input and KV scales. Where several must be one, take the largest."""
        scales = CalibratedScales.empty()
        if self.quant_config is None:
            return scales
        inventory = self.inventory(plan)
        for entry in plan.entries:
            for weight in inventory.by_entry[entry.name]:
                if weight.quantized and weight.has_static_inputs:
                    assert weight.input_scale
                    scale = self._largest_multiplier(weight.input_scale)
                    scales.inputs[entry.group] = max(scale, scales.inputs.get(entry.group, 0.0))
        if self.quant_config.kv_format == "fp8":
            for module, (keys, values) in inventory.kv_scales.items():
                if keys is None or values is None:
                    side = "key" if keys is None else "value"
                    raise LowrollError(f"The KV cache's {side} scale for {module} is missing.")
                scales.kv[module] = self._largest_multiplier(keys), self._largest_multiplier(values)
        return scales

    def _largest_multiplier(self, header: TensorHeader) -> float:
        values = read_scale(self.tensors, header)
        return (values.reciprocal() if is_divisor(header.name) else values).max().item()


def check_before_download(model: str | os.PathLike[str], config: PreTrainedConfig) -> None:
    """Refuse a declaration that cannot be followed, or an unknown name in a Hub model's index.

    A folder's headers cost nothing to read, and `Checkpoint` finds more in them.
    """
    read_quant_config(model)
    if is_folder(model):
        return
    hf_model = meta_model(config)  # refuses an architecture that cannot be built
    if not (names := indexed_names(model)):
        return
    plan = make_plan(hf_model)
    extras = ExtraKeys(hf_model)
    for name in stray_names(WeightMap(plan), names):
        if name not in extras:
            raise unknown_tensor_error(plan, name)


def fused_groups(plan: Plan) -> list[list[Entry]]:
    """Group the entries that servers fuse. Any other entry is a group of one."""
    groups: dict[str, list[Entry]] = {}
    for entry in plan.entries:
        groups.setdefault(entry.group, []).append(entry)
    return list(groups.values())


def _expert_ranges(weights: Iterable[StoredWeight]) -> list[tuple[StoredWeight, range]]:
    """Cut an entry's weights into ranges of experts to read, in the order of the experts."""
    ranges = []
    for weight in weights:
        assert weight.mapping
        experts = weight.mapping.experts
        step = 1
        if weight.mapping.is_stack:
            _, rows, columns = weight.mapping.entry.part_shape
            step = max(1, _VALUES_PER_SHARD // max(1, rows * columns))
        ranges += [(weight, experts[i : i + step]) for i in range(0, len(experts), step)]
    return sorted(ranges, key=lambda pair: pair[1].start)


def _entry_as_stored(entry: Entry, weights: list[StoredWeight]) -> Entry:
    """Give an entry the precision of its stored weights, which must all have the same."""

    def precision(weight: StoredWeight) -> tuple[object, ...] | None:
        rule = weight.rule
        return (rule.scheme, rule.activations) if rule and weight.quantized else None

    for weight in weights:
        if precision(weight) != precision(weights[0]):
            raise LowrollError(
                f"{weights[0].module} and {weight.module} are stored in different precisions, but "
                f"they run as one tensor, {entry.name}. `lowroll convert` can make them alike."
            )
    if not weights or not entry.is_matrix:
        return entry
    if (rule := weights[0].rule) and weights[0].quantized:
        reason = f"{entry.job}, stored quantized"
        return replace(entry, scheme=rule.scheme, activations=rule.activations, reason=reason)
    return replace(entry, reason=f"{entry.job}, stored unquantized")
