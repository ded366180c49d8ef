"""A multimodal model and its text part, which hold the same language model under other names."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from lowroll.planning.plans import Plan, Role

_LANGUAGE_MODEL = re.compile(r"(?<![^.])language_model\.")
# A text part's plan has no entry for what stands beside it, so those names are listed.
_TOWERS = {
    "llama4_text": ("vision_model.", "multi_modal_projector."),
    "qwen3_5_moe_text": ("model.visual.",),
}


def text_name(name: str) -> str:
    """Give the name that a tensor or module has in the text part alone."""
    return _LANGUAGE_MODEL.sub("", name)


def whole_type(model_type: str) -> str:
    """Give the type of the model that this one is the text part of, or else its own."""
    return model_type.removesuffix("_text")


def is_beside(model_type: str, name: str) -> bool:
    """Say whether a tensor belongs to a tower of the model that this one is the text part of."""
    return name.startswith(_TOWERS.get(model_type, ()))


def renaming(names: Iterable[str]) -> Callable[[str], str]:
    """Make a function that calls a tensor or module what the model with these tensors calls it."""
    own = {}
    for name in names:
        own[text_name(name)] = name
        module = name.rpartition(".")[0]
        while module:
            own[text_name(module)] = module
            module = module.rpartition(".")[0]
    return lambda name: own.get(text_name(name), name)


def renamed(plan: Plan, names: Collection[str]) -> Plan:
    """Give the plan for the model with these tensors: under its names, and without other towers."""
    rename = renaming(names)
    entries = (
        replace(e, name=rename(e.name), group=rename(e.group), tied=tuple(map(rename, e.tied)))
        for e in plan.entries
        if e.role is not Role.TOWER or e.name in names
    )
    return replace(plan, entries=tuple(entries))
