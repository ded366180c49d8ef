"""The rules by which transformers 5.27.1 and compressed-tensors 0.21.0 read an ignore list.

Neither fuses anything, and both go by the names and classes of modules in memory.
"""

from collections import defaultdict

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.base import get_keys_to_not_convert

from lowroll.compat.ignore_lists import matching
from lowroll.compat.ignore_lists.matching import Config, Matcher, PatternList, Reading
from lowroll.planning import Plan, Role
from lowroll.planning.modules import ServedModule, module_of

_KEY = "modules_to_not_convert"


def read(dialect: str, config: Config, hf_model: PreTrainedModel, plan: Plan) -> Reading | None:
    """Read a quantization config as transformers does. Return None if it has no such loader."""
    linears = _linears(hf_model, plan)
    if dialect == "compressed-tensors":  # Experts are decompressed as they load, listed or not.
        return _read_compressed_tensors(config, hf_model, linears)
    if dialect == "mxfp4":
        match = _matcher(PatternList.read(config, _KEY))
        return Reading(_KEY, _experts(plan), lambda module: match(module.name))
    if dialect != "fp8":
        return None

    key = "ignored_layers" if config.get(_KEY) is None and "ignored_layers" in config else _KEY
    spellings = _rename_patterns(PatternList.read(config, key), hf_model)
    # Without a list the head is spared; with one, it has to be listed.
    implied = get_keys_to_not_convert(hf_model) if config.get(key) is None else []
    in_fp32 = hf_model._keep_in_fp32_modules or ()
    match = _matcher(PatternList(key, [*spellings, *implied, *in_fp32]))
    exempted_by = matching.as_written(lambda module: match(module.name), spellings)
    plain = [module for module in linears if type(hf_model.get_submodule(module.name)) is nn.Linear]
    return Reading(key, plain + _experts(plan), exempted_by)


def read_as_library(
    dialect: str, config: Config, hf_model: PreTrainedModel, plan: Plan
) -> Reading | None:
    """Read it as compressed-tensors does by itself, where each expert's matrix is an nn.Linear."""
    if dialect != "compressed-tensors":
        return None
    experts = [
        ServedModule(module_of(tensor.name), entry.role, (entry,))
        for entry in plan.entries
        for tensor in entry.pieces
        if tensor.expert is not None
    ]
    return _read_compressed_tensors(config, hf_model, _linears(hf_model, plan) + experts)


def _linears(hf_model: PreTrainedModel, plan: Plan) -> list[ServedModule]:
    modules = dict(hf_model.named_modules(remove_duplicate=False))
    return [
        ServedModule(module_of(name), entry.role, (entry,))
        for entry in plan.entries
        for name in (entry.name, *entry.tied)
        if isinstance(modules.get(module_of(name)), nn.Linear)
    ]


def _experts(plan: Plan) -> list[ServedModule]:
    """List the modules of experts that transformers replaces, which are those called `experts`."""
    stacks = defaultdict(list)
    for entry in plan.entries:
        if entry.role is Role.EXPERTS:
            stacks[entry.name.rpartition(".")[0]].append(entry)
    modules = (ServedModule(name, Role.EXPERTS, tuple(own)) for name, own in stacks.items())
    return [module for module in modules if module.leaf == "experts"]


def _rename_patterns(ignore: PatternList, hf_model: PreTrainedModel) -> dict[str, str]:
    """Rename patterns as loading renames tensors. Return each as written, by its new form."""
    conversions = get_model_conversion_mapping(hf_model)
    spellings = {}
    for pattern in ignore.patterns:
        name = f"{pattern}."
        for conversion in conversions:
            name, _ = conversion.rename_source_key(name)
        spellings[name.removesuffix(".")] = pattern
    return spellings


def _matcher(ignore: PatternList) -> Matcher:
    """Match by a regex that must end at a dot, or by a suffix that need not start at one."""
    by_regex = ignore.as_regexes(lambda pattern: rf"(?:{pattern})(?:$|(?=\.)|(?<=\.))")
    return matching.any_of(by_regex, ignore.where(str.endswith))


def _read_compressed_tensors(
    config: Config, hf_model: PreTrainedModel, modules: list[ServedModule]
) -> Reading:
    """Match a module by its name, or by the name of any of its classes."""
    classes = {name: type(module).__mro__ for name, module in hf_model.named_modules()}

    def forms(name: str) -> list[str]:
        return [name, *(cls.__name__ for cls in classes.get(name, [nn.Linear]))]

    skip = PatternList.read(config, "ignore").as_compressed_tensors(forms)
    target = matching.group_targets(config).as_compressed_tensors(forms)
    return Reading("ignore", modules, lambda m: skip(m.name), lambda m: target(m.name) is not None)
