"""How transformers 5.27.1 reads an ignore list, and the compressed-tensors 0.21.0 that it calls.

Neither fuses anything, and both go by the names and classes of modules in memory.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.base import get_keys_to_not_convert

from lowroll.compat.ignore_lists import matching
from lowroll.compat.ignore_lists.matching import Config, Listed, Matcher, Reading, any_of
from lowroll.planning import Plan, Role
from lowroll.planning.modules import ServedModule, module_of

_KEY = "modules_to_not_convert"


def read(dialect: str, config: Config, model: PreTrainedModel, plan: Plan) -> Reading | None:
    linears = list(_linears(model, plan))
    if dialect == "compressed-tensors":  # experts are decompressed as they load, listed or not
        return _compressed_tensors(config, model, linears)
    if dialect == "mxfp4":
        match = _matcher(Listed.under(config, _KEY))
        return Reading(_KEY, _experts(plan), lambda module: match(module.name))
    if dialect != "fp8":
        return None

    key = "ignored_layers" if config.get(_KEY) is None and "ignored_layers" in config else _KEY
    written = _by_name_in_memory(Listed.under(config, key), model)
    # Without a list the head is spared; with one, it has to be listed.
    unwritten = get_keys_to_not_convert(model) if config.get(key) is None else []
    match = _matcher(Listed(key, [*written, *unwritten, *(model._keep_in_fp32_modules or ())]))
    plain = [module for module in linears if type(model.get_submodule(module.name)) is nn.Linear]
    return Reading(
        key,
        [*plain, *_experts(plan)],
        lambda module: None if (entry := match(module.name)) is None else written.get(entry, entry),
    )


def read_as_library(
    dialect: str, config: Config, model: PreTrainedModel, plan: Plan
) -> Reading | None:
    """compressed-tensors by itself, on a model whose experts are each a linear layer."""
    if dialect != "compressed-tensors":
        return None
    experts = [
        ServedModule(module_of(piece.name), entry.role, (entry,))
        for entry in plan.entries
        for piece in entry.pieces
        if piece.expert is not None
    ]
    return _compressed_tensors(config, model, [*_linears(model, plan), *experts])


def _linears(model: PreTrainedModel, plan: Plan) -> Iterator[ServedModule]:
    for entry in plan.entries:
        for name in (entry.name, *entry.tied):
            module = module_of(name)
            if module != name and isinstance(model.get_submodule(module), nn.Linear):
                yield ServedModule(module, entry.role, (entry,))


def _experts(plan: Plan) -> list[ServedModule]:
    modules: dict[str, ServedModule] = {}
    for entry in plan.entries:
        if entry.role is Role.EXPERTS and (name := entry.name.rpartition(".")[0]):
            module = modules.get(name, ServedModule(name, entry.role, ()))
            modules[name] = replace(module, entries=(*module.entries, entry))
    return [module for module in modules.values() if module.leaf == "experts"]


def _by_name_in_memory(listed: Listed, model: PreTrainedModel) -> dict[str, str]:
    """Entries go through the same renamings as the names of tensors."""
    conversions, renamed = get_model_conversion_mapping(model), {}
    for entry in listed.entries:
        name = f"{entry}."
        for conversion in conversions:
            name, _ = conversion.rename_source_key(name)
        renamed[name.removesuffix(".")] = entry
    return renamed


def _matcher(listed: Listed) -> Matcher:
    """An entry is a pattern that must end at a dot, or a suffix that need not start at one."""
    return any_of(
        listed.as_patterns(lambda entry: rf"(?:{entry})(?:$|(?=\.)|(?<=\.))"),
        listed.where(str.endswith),
    )


def _compressed_tensors(
    config: Config, model: PreTrainedModel, modules: list[ServedModule]
) -> Reading:
    classes = {
        name: [cls.__name__ for cls in type(module).__mro__]
        for name, module in model.named_modules()
    }

    def by_name_or_class(listed: Listed) -> Matcher:
        equal = listed.equal_to(lambda name: [name, *classes.get(name, ["Linear"])])
        return any_of(equal, listed.marked_patterns())

    exempt = by_name_or_class(Listed.under(config, "ignore"))
    target = by_name_or_class(matching.group_targets(config))
    return Reading(
        "ignore",
        modules,
        lambda module: exempt(module.name),
        lambda module: target(module.name) is not None,
    )
