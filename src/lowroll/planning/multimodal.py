"""Names in a multimodal model and in its text part, which hold the same language model."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from lowroll.planning.plans import Plan, Role

_LANGUAGE_MODEL = re.compile(r"(?<![^.])language_model\.")
# A text part's plan has no entries for the towers, so their prefixes are listed here.
_TOWER_PREFIXES = {
    "gemma4_text": (
        *("model.vision_tower.", "model.embed_vision."),
        *("model.audio_tower.", "model.embed_audio."),
    ),
    "llama4_text": ("vision_model.", "multi_modal_projector."),
    "qwen3_5_text": ("model.visual.",),
    "qwen3_5_moe_text": ("model.visual.",),
    "qwen3_vl_moe_text": ("model.visual.",),
}


def text_name(name: str) -> str:
    """Return the name that a tensor or module has in the text part alone."""
    return _LANGUAGE_MODEL.sub("", name)


def multimodal_type(model_type: str) -> str:
    """Return the type of the model that this one is the text part of, or else its own."""
    return model_type.removesuffix("_text")


def is_tower_tensor(model_type: str, name: str) -> bool:
    """Say whether a tensor belongs to a tower of the model that this one is the text part of."""
    return name.startswith(_TOWER_PREFIXES.get(model_type, ()))


def name_translator(names: Iterable[str]) -> Callable[[str], str]:
    """Make a function that gives a tensor or module its name in the model with these tensors."""
    by_text_name = {}
    for name in names:
        while name:  # the tensor, and then each module above it
            by_text_name[text_name(name)] = name
            name = name.rpartition(".")[0]
    return lambda name: by_text_name.get(text_name(name), name)


def rename_plan(plan: Plan, names: Collection[str]) -> Plan:
    """Adapt a plan to the model with these tensors: take its names, and drop towers it lacks."""
    rename = name_translator(names)
    entries = (
        replace(
            entry,
            name=rename(entry.name),
            group=rename(entry.group),
            tied=tuple(map(rename, entry.tied)),
        )
        for entry in plan.entries
        if entry.role is not Role.TOWER or entry.name in names
    )
    return replace(plan, entries=tuple(entries))
