"""A checkpoint's tensors, grouped into weights and mapped to a plan. Nothing is validated here."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import torch

from lowroll.checkpoint.dialects import DIALECTS, QuantConfig, QuantRule
from lowroll.checkpoint.files import TensorHeader
from lowroll.planning import Plan, Role
from lowroll.planning.modules import module_of, parent_of
from lowroll.planning.multimodal import text_name
from lowroll.planning.publishers import published_name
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
    ".attn.k_scale": (0,),
    ".attn.v_scale": (1,),
    ".k_scale": (0,),
    ".v_scale": (1,),
    ".kv_scale": (0, 1),
}
# Rotary frequencies follow from the config, and the zero points of a symmetric scheme are zero.
# The other scales belong to FP8 attention, which the weights do not depend on.
_IGNORED_SUFFIXES = (
    ".rotary_emb.inv_freq",
    ".weight_shape",
    *(f"{owner}.{what}_scale" for owner in ("", ".attn") for what in ("q", "prob")),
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
    def headers(self) -> list[TensorHeader]:
        """Those of its tensors that are present."""
        return list(filter(None, (self.codes, self.scale, self.global_scale, self.input_scale)))

    @property
    def header(self) -> TensorHeader:
        """The first of its tensors that is present."""
        return self.headers[0]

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
        strays: the names that `stray_names` finds, of which some belong to no weight.
    """

    by_entry: dict[str, list[StoredWeight]]
    unexpected: list[StoredWeight]
    kv_scales: dict[str, list[TensorHeader | None]]
    strays: list[str]

    def unknown(self, extras: Container[str]) -> list[str]:
        """Name a tensor of each weight that neither the model nor its extras account for."""
        weights = [weight for weight in self.unexpected if weight.name not in extras]
        members = {header.name for weight in self.unexpected for header in weight.headers}
        loose = [name for name in self.strays if name not in members and name not in extras]
        return [weight.header.name for weight in weights] + loose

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
    strays = stray_names(weight_map, headers)
    inventory = Inventory({entry.name: [] for entry in plan.entries}, [], {}, strays)
    grouped: dict[str, dict[str, TensorHeader]] = {}
    for name, header in headers.items():
        if name in weight_map:
            grouped.setdefault(name, {})["codes"] = header
        elif suffixes := list(filter(name.endswith, _KV_SUFFIXES)):
            published = text_name(published_name(plan.model_type, name))
            for suffix in suffixes:
                if module := parents.get(published.removesuffix(suffix)):
                    for side in _KV_SUFFIXES[suffix]:
                        inventory.kv_scales.setdefault(module, [None, None])[side] = header
                    break
        elif not name.endswith(_IGNORED_SUFFIXES):
            owner, field = _find_owner(name, headers, weight_map)
            if field in grouped.get(owner, ()):  # a second name for the same thing is unexpected
                owner = name
                field = "codes"
            grouped.setdefault(owner, {})[field] = header

    for name, tensors in grouped.items():
        mapping = weight_map.get(name, headers[name].shape if name in headers else ())
        modules = [module_of(name), module_of(mapping.entry.name)] if mapping else [module_of(name)]
        rule = quant_config.rule_for(modules) if quant_config else None
        if rule and "scale" in tensors:
            rule = rule.with_scale_dtype(tensors["scale"].dtype)
        weights = inventory.by_entry[mapping.entry.name] if mapping else inventory.unexpected
        weights.append(StoredWeight(name, mapping, rule, **tensors))
    for weights in inventory.by_entry.values():
        weights.sort(key=_position_in_entry)
    return inventory


def stray_names(weight_map: WeightMap, names: Iterable[str]) -> list[str]:
    """Find the names that are neither a model's weights nor companions of its modules.

    This takes no headers, so it works on an index.
    """
    suffixes = (*_FIELDS, *_KV_SUFFIXES, *_IGNORED_SUFFIXES)

    def is_companion(name: str) -> bool:
        owners = (name.removesuffix(suffix) for suffix in suffixes if name.endswith(suffix))
        return any(owner in weight_map or weight_map.has_module(owner) for owner in owners)

    return [name for name in names if name not in weight_map and not is_companion(name)]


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
