"""A checkpoint's tensors, grouped into weights and mapped to a plan. Nothing is validated here."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lowroll.checkpoint.dialects import DIALECTS, QuantConfig, QuantRule
from lowroll.checkpoint.files import TensorHeader
from lowroll.planning import Plan, Role
from lowroll.planning.modules import module_of, parent_of
from lowroll.planning.multimodal import text_name
from lowroll.weights.mapping import WeightMap, WeightMapping

# The field of `StoredWeight` that a tensor with each suffix fills.
_FIELDS = {
    suffix: field
    for dialect in DIALECTS.values()
    for suffixes in dialect.READ_SUFFIXES
    for field, suffix in suffixes._asdict().items()
    if suffix
}
_STACK_SUFFIXES = tuple(suffix for suffix in _FIELDS if suffix.startswith("_"))
# Whether a tensor with each suffix scales the keys (0), the values (1) or both.
_KV_SUFFIXES = {
    ".k_proj.k_scale": (0,),
    ".v_proj.v_scale": (1,),
    ".k_scale": (0,),
    ".v_scale": (1,),
    ".kv_scale": (0, 1),
}
# Rotary frequencies follow from the config, and the zero points of a symmetric scheme are zero.
# The other scales belong to FP8 attention, which the weights do not depend on.
_IGNORED_SUFFIXES = (
    ".rotary_emb.inv_freq",
    ".weight_shape",
    ".q_scale",
    ".prob_scale",
    *(f".{owner}_zero_point" for owner in ("weight", "input", "q", "k", "v")),
)


@dataclass(frozen=True)
class StoredWeight:
    """One weight on disk: a plain tensor, or the tensors of a quantized one. Any may be missing.

    Attributes:
        name: the name that it would have unquantized.
        mapping: where it lies in the plan; None if the model has no such weight.
        rule: what the config declares for its module, whatever the ignore list says.
        codes: its codes or, if it is unquantized, its values.
    """

    name: str
    mapping: WeightMapping | None
    rule: QuantRule | None
    codes: TensorHeader | None = None
    scale: TensorHeader | None = None
    global_scale: TensorHeader | None = None
    input_scale: TensorHeader | None = None

    @property
    def module(self) -> str:
        return module_of(self.name)

    @property
    def role(self) -> Role | None:
        return self.mapping.entry.role if self.mapping else None

    @property
    def header(self) -> TensorHeader:
        """The first of its tensors that is present."""
        header = self.codes or self.scale or self.global_scale or self.input_scale
        assert header
        return header

    @property
    def quantized(self) -> bool:
        """Whether its tensors look quantized, whatever the config declares."""
        if self.scale or self.global_scale or not self.codes or self.codes.name != self.name:
            return True
        dtype = self.codes.dtype
        is_matrix = self.mapping is not None and self.mapping.entry.is_matrix
        return dtype == torch.float8_e4m3fn or (is_matrix and dtype.itemsize == 1)

    @property
    def has_static_inputs(self) -> bool:
        """Whether its rule calls for an input scale."""
        return self.rule is not None and self.rule.activations == "static"


@dataclass(frozen=True)
class Inventory:
    """All that a checkpoint holds of a model.

    Attributes:
        by_entry: the weights of each entry, by its name, in the order of experts and parts.
        unexpected: the weights that the model lacks, which transformers calls unexpected keys.
        kv_scales: the key and value scales, by the attention module's name in memory. Either may
            be None.
    """

    by_entry: dict[str, list[StoredWeight]]
    unexpected: list[StoredWeight]
    kv_scales: dict[str, list[TensorHeader | None]]

    @property
    def expected(self) -> list[StoredWeight]:
        """The weights of all entries."""
        return [weight for weights in self.by_entry.values() for weight in weights]


def take_inventory(
    plan: Plan, headers: Mapping[str, TensorHeader], quant_config: QuantConfig | None
) -> Inventory:
    """Group a checkpoint's tensors into weights, given any plan of its model."""
    weight_map = WeightMap(plan)
    parents = {text_name(disk): memory for memory, disk in parents_on_disk(plan).items()}
    inventory = Inventory({entry.name: [] for entry in plan.entries}, [], {})
    grouped: dict[str, dict[str, TensorHeader]] = {}
    for name, header in headers.items():
        if name in weight_map:
            grouped.setdefault(name, {})["codes"] = header
        elif suffix := next(filter(name.endswith, _KV_SUFFIXES), None):
            if module := parents.get(text_name(name.removesuffix(suffix))):
                for side in _KV_SUFFIXES[suffix]:
                    inventory.kv_scales.setdefault(module, [None, None])[side] = header
        elif not name.endswith(_IGNORED_SUFFIXES):
            owner, field = _find_owner(name, headers, weight_map)
            if field in grouped.get(owner, ()):  # a second name for the same thing is unexpected
                owner = name
                field = "codes"
            grouped.setdefault(owner, {})[field] = header

    for name, tensors in grouped.items():
        mapping = weight_map.get(name)
        modules = [module_of(name), module_of(mapping.entry.name)] if mapping else [module_of(name)]
        rule = quant_config.rule_for(modules) if quant_config else None
        weights = inventory.by_entry[mapping.entry.name] if mapping else inventory.unexpected
        weights.append(StoredWeight(name, mapping, rule, **tensors))
    for weights in inventory.by_entry.values():
        weights.sort(key=_position_in_entry)
    return inventory


def _position_in_entry(weight: StoredWeight) -> tuple[int, int, bool]:
    mapping = weight.mapping
    assert mapping
    return mapping.experts[0], mapping.parts[0], mapping.tensor.name in mapping.entry.tied


def _find_owner(
    name: str, headers: Mapping[str, TensorHeader], weight_map: WeightMap
) -> tuple[str, str]:
    """Return the weight that a tensor belongs to, and the field of it that the tensor fills."""
    module, _, leaf = name.rpartition(".")
    weight = f"{module}.weight"
    # Many a model has a parameter that is simply called `scale`.
    is_beside_codes = weight in headers and headers[weight].dtype.itemsize == 1
    if f".{leaf}" in _FIELDS and (leaf != "scale" or is_beside_codes):
        return weight, _FIELDS[f".{leaf}"]
    for suffix in _STACK_SUFFIXES:
        stack = name.removesuffix(suffix)
        if stack != name and (stack in weight_map or stack in headers):
            return stack, _FIELDS[suffix]
    return name, "codes"


def parents_on_disk(plan: Plan) -> dict[str, str]:
    """Map each module that holds linear layers from its name in memory to its name on disk."""
    linear = (entry for entry in plan.entries if entry.role is Role.LINEAR)
    return {parent_of(entry.name): parent_of(entry.pieces[0].name) for entry in linear}
