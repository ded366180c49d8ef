"""How vLLM 0.32.0 reads an ignore list."""

from dataclasses import replace
from fnmatch import translate

from transformers import PreTrainedModel

from lowroll.compat.ignore_lists import matching
from lowroll.compat.ignore_lists.matching import Config, Listed, Reading, any_of
from lowroll.planning import Plan, Role
from lowroll.planning.modules import ServedModule, served_modules

# Every other model builds its router unquantized, listed or not.
_QUANTIZABLE_ROUTERS = ("qwen3_moe", "qwen3_vl_moe", "lfm2_moe")


def read(dialect: str, config: Config, model: PreTrainedModel, plan: Plan) -> Reading:
    modules = [
        _renamed(module, plan.model_type)
        for module in served_modules(plan)
        if module.role is not Role.ROUTER or plan.model_type in _QUANTIZABLE_ROUTERS
    ]
    if dialect == "mxfp4":
        return matching.only_experts(modules)
    if dialect == "compressed-tensors":
        return _compressed_tensors(config, modules)
    if dialect == "modelopt":
        nested = config.get("quantization")
        listed = Listed.under(nested or config, "exclude_modules" if nested else "ignore")
        return _modelopt(listed, nested or config, modules)
    if config.get("quant_method") == "mxfp8":
        return _modelopt(Listed.under(config, "ignored_layers"), config, modules)
    key = "ignored_layers" if config.get("ignored_layers") else "modules_to_not_convert"
    listed = Listed.under(config, key)
    modules = [module for module in modules if module.role is not Role.HEAD]
    return Reading(key, modules, matching.with_experts_rule(listed, listed.equal_to()))


def _renamed(module: ServedModule, model_type: str) -> ServedModule:
    if model_type != "minimax_m2":
        return module
    name, *members = (
        each.replace(".block_sparse_moe.", ".mlp.") for each in (module.name, *module.members)
    )
    return replace(module, name=name, members=tuple(members))


def _modelopt(listed: Listed, section: Config, modules: list[ServedModule]) -> Reading:
    exactly = matching.with_experts_rule(listed, listed.equal_to())
    loosely = any_of(
        listed.where(lambda name, entry: entry in name),
        listed.as_patterns(lambda entry: translate(entry) if set(entry) & set("*?[") else None),
    )
    return Reading(
        listed.key,
        modules,
        lambda module: matching.first([exactly(module), loosely(module.name)]),
        matching.by_quantized_layers(section),
    )


def _compressed_tensors(config: Config, modules: list[ServedModule]) -> Reading:
    listed = Listed.under(config, "ignore")
    match = any_of(listed.equal_to(), listed.marked_patterns())

    def exempting(module: ServedModule) -> str | None:
        if module.role is Role.EXPERTS:  # the first expert speaks for all
            return matching.all_or_none(match, module.members)
        return matching.whole_or_members(match, module)

    return Reading(listed.key, modules, exempting, matching.by_group_targets(config))
