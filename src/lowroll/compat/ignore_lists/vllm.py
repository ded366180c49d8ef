"""The rules by which vLLM 0.32.0 reads an ignore list."""

from fnmatch import translate

from transformers import PreTrainedModel

from lowroll.compat.ignore_lists import matching
from lowroll.compat.ignore_lists.matching import Config, PatternList, Reading
from lowroll.planning import Plan, Role
from lowroll.planning.modules import ServedModule
from lowroll.planning.server_names import modules_in

# Every other model builds its router unquantized, listed or not.
_QUANTIZABLE_ROUTERS = ("qwen3_moe", "qwen3_vl_moe", "lfm2_moe")


def read(dialect: str, config: Config, hf_model: PreTrainedModel, plan: Plan) -> Reading:
    """Read a quantization config as vLLM does."""
    modules = [
        module
        for module in modules_in("vllm", plan)
        if module.role is not Role.ROUTER or plan.model_type in _QUANTIZABLE_ROUTERS
    ]
    if dialect == "mxfp4":
        return matching.only_experts(modules)
    if dialect == "compressed-tensors":
        return _read_compressed_tensors(config, modules)
    if dialect == "modelopt":
        nested = config.get("quantization")
        return _read_modelopt(nested or config, "exclude_modules" if nested else "ignore", modules)
    if config.get("quant_method") == "mxfp8":
        return _read_modelopt(config, "ignored_layers", modules)
    key = "ignored_layers" if config.get("ignored_layers") else "modules_to_not_convert"
    ignore = PatternList.read(config, key)
    modules = [module for module in modules if module.role is not Role.HEAD]
    return Reading(key, modules, matching.with_experts_rule(ignore, ignore.equal_to()))


def _read_modelopt(section: Config, key: str, modules: list[ServedModule]) -> Reading:
    """Match as in the fp8 dialect, then by substring, and then by glob."""
    ignore = PatternList.read(section, key)
    by_name = matching.with_experts_rule(ignore, ignore.equal_to())
    by_substring = ignore.where(lambda name, pattern: pattern in name)
    by_glob = ignore.as_regexes(lambda glob: translate(glob) if set(glob) & set("*?[") else None)

    def exempted_by(module: ServedModule) -> str | None:
        matches = [by_name(module), by_substring(module.name), by_glob(module.name)]
        return matching.first_match(matches)

    return Reading(key, modules, exempted_by, matching.by_quantized_layers(section))


def _read_compressed_tensors(config: Config, modules: list[ServedModule]) -> Reading:
    match = PatternList.read(config, "ignore").as_compressed_tensors()

    def exempted_by(module: ServedModule) -> str | None:
        if module.role is Role.EXPERTS:  # The first expert stands for all.
            return matching.all_or_none(match, module.members)
        return matching.whole_or_members(match, module)

    return Reading("ignore", modules, exempted_by, matching.by_group_targets(config))
