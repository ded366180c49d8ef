"""A checkpoint's tensors, gathered into weights and placed in a plan. Nothing here judges them."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields

import torch

from lowroll.checkpoint.dialects import DIALECTS, Declaration, Rule, Suffixes
from lowroll.checkpoint.files import TensorHeader
from lowroll.planning import Plan, Role
from lowroll.planning.modules import module_of
from lowroll.planning.wrappers import text_name
from lowroll.weights.mapping import WeightMap, WeightMapping, parent_of

_ATTRIBUTES = {
    suffix: field.name
    for dialect in DIALECTS.values()
    for spelling in dialect.SPELLINGS
    for field, suffix in zip(fields(Suffixes), astuple(spelling), strict=True)
    if suffix
}
_STACK_SUFFIXES = tuple(suffix for suffix in _ATTRIBUTES if suffix.startswith("_"))
_KV_SIDES = {
    ".k_proj.k_scale": (0,),
    ".v_proj.v_scale": (1,),
    ".k_scale": (0,),
    ".v_scale": (1,),
    ".kv_scale": (0, 1),
}
# Rotary frequencies follow from the config, and the zero points of a symmetric scheme are zero.
# The other scales belong to FP8 attention, which the weights do not depend on.
_NEEDLESS = (
    ".rotary_emb.inv_freq",
    ".weight_shape",
    ".q_scale",
    ".prob_scale",
    *(f".{owner}_zero_point" for owner in ("weight", "input", "q", "k", "v")),
)


@dataclass(frozen=True)
class StoredWeight:
    """One weight: a plain tensor, or the tensors of a quantized one. Any may be missing.

    Attributes:
        name: the name that it would have unquantized.
        place: where it lies in the plan; None if the model has no such tensor.
        rule: what the configuration declares for its module, whatever the ignore list says.
        codes: its codes or, if it is plain, its values.
    """

    name: str
    place: WeightMapping | None
    rule: Rule | None
    codes: TensorHeader | None = None
    scale: TensorHeader | None = None
    global_scale: TensorHeader | None = None
    input_scale: TensorHeader | None = None

    @property
    def module(self) -> str:
        return module_of(self.name)

    @property
    def header(self) -> TensorHeader:
        """The first of its tensors that is there."""
        header = self.codes or self.scale or self.global_scale or self.input_scale
        assert header
        return header

    @property
    def quantized(self) -> bool:
        """Whether its tensors look so."""
        if self.scale or self.global_scale or not self.codes or self.codes.name != self.name:
            return True
        dtype = self.codes.dtype
        is_matrix = self.place is not None and self.place.entry.is_matrix
        return dtype == torch.float8_e4m3fn or (is_matrix and dtype.itemsize == 1)


@dataclass(frozen=True)
class Inventory:
    """Made by `take_inventory`.

    Attributes:
        placed: the weights of each entry, by its name, in the order of experts and halves.
        strays: the weights that the model has no place for.
        kv: the key and value scales, by the attention module's name in memory. Either may be None.
    """

    placed: dict[str, list[StoredWeight]]
    strays: list[StoredWeight]
    kv: dict[str, list[TensorHeader | None]]


def take_inventory(
    plan: Plan, headers: Mapping[str, TensorHeader], declaration: Declaration | None
) -> Inventory:
    """What these tensors hold of a model, given any plan of it."""
    places = WeightMap(plan)
    parents = {text_name(disk): memory for memory, disk in parents_on_disk(plan).items()}
    inventory = Inventory({entry.name: [] for entry in plan.entries}, [], {})
    weights: dict[str, dict[str, TensorHeader]] = {}
    for name, header in headers.items():
        if name in places:
            weights.setdefault(name, {})["codes"] = header
        elif suffix := next((each for each in _KV_SIDES if name.endswith(each)), None):
            module = text_name(name.removesuffix(suffix))
            if module in parents:
                for side in _KV_SIDES[suffix]:
                    inventory.kv.setdefault(parents[module], [None, None])[side] = header
        elif not name.endswith(_NEEDLESS):
            weight, attribute = _owner(name, headers, places)
            if attribute in weights.get(weight, ()):  # a second spelling of the same thing
                weight, attribute = name, "codes"
            weights.setdefault(weight, {})[attribute] = header

    for name, tensors in weights.items():
        place = places.get(name)
        modules = [module_of(each) for each in ([name, place.entry.name] if place else [name])]
        rule = declaration.rule_for(modules) if declaration else None
        stored = StoredWeight(name, place, rule, **tensors)
        (inventory.placed[place.entry.name] if place else inventory.strays).append(stored)
    for each in inventory.placed.values():
        each.sort(key=_position)
    return inventory


def _position(stored: StoredWeight) -> tuple[int, int, bool]:
    assert stored.place
    place = stored.place
    return place.experts[0], place.halves[0], place.piece.name in place.entry.tied


def _owner(name: str, headers: Mapping[str, TensorHeader], places: WeightMap) -> tuple[str, str]:
    """The weight that a tensor belongs to, and what it is to that weight."""
    module, _, last = name.rpartition(".")
    weight = f"{module}.weight"
    # Many a model has a parameter that is simply called `scale`.
    beside_codes = weight in headers and headers[weight].dtype.itemsize == 1
    if f".{last}" in _ATTRIBUTES and (last != "scale" or beside_codes):
        return weight, _ATTRIBUTES[f".{last}"]
    for suffix in _STACK_SUFFIXES:
        stack = name.removesuffix(suffix)
        if stack != name and (stack in places or stack in headers):
            return stack, _ATTRIBUTES[suffix]
    return name, "codes"


def parents_on_disk(plan: Plan) -> dict[str, str]:
    """The name on disk of each module that holds linear layers, by its name in memory."""
    linear = (entry for entry in plan.entries if entry.role is Role.LINEAR)
    return {parent_of(entry.name): parent_of(entry.pieces[0].name) for entry in linear}
