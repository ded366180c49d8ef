"""The rules by which SGLang 1.0.1 reads an ignore list."""

from collections.abc import Iterator
from dataclasses import replace

from transformers import PreTrainedModel

from lowroll.compat.ignore_lists import matching
from lowroll.compat.ignore_lists.matching import Config, PatternList, Reading
from lowroll.planning import Plan, Role
from lowroll.planning.modules import ServedModule
from lowroll.planning.server_names import modules_in

_MLA_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
# Only the dot and the star are translated; any other sign keeps its meaning in a regex.
_GLOB_TO_REGEX = str.maketrans({".": r"\.", "*": ".*"})


def read(dialect: str, config: Config, hf_model: PreTrainedModel, plan: Plan) -> Reading:
    """Read a quantization config as SGLang does."""
    modules = [module for module in modules_in("sglang", plan) if module.role is not Role.ROUTER]
    reading = _read_dialect(dialect, config, modules)
    if plan.model_type != "hunyuan_v1_moe":
        return reading
    # SGLang gives this model's layers no names, so a list of full names exempts none of them.
    exempted_by = reading.exempted_by
    return replace(reading, exempted_by=lambda m: exempted_by(m) if m.role is Role.HEAD else None)


def _read_dialect(dialect: str, config: Config, modules: list[ServedModule]) -> Reading:
    if dialect == "mxfp4":
        return matching.only_experts(modules)
    if dialect == "compressed-tensors":
        return _read_compressed_tensors(config, modules)
    if dialect == "modelopt":
        return _read_modelopt(config, modules)
    return _read_fp8(config, [module for module in modules if module.role is not Role.HEAD])


def _runs(name: str) -> Iterator[str]:
    """Yield every run of a name's whole components, without and with a dot after it."""
    for suffix in matching.suffixes(name):
        components = suffix.split(".")
        for end in range(1, len(components) + 1):
            run = ".".join(components[:end])
            yield from (run, f"{run}.")


def _read_fp8(config: Config, modules: list[ServedModule]) -> Reading:
    """Match any run of a name's components, whether or not the pattern starts with `model.`."""
    key = "ignored_layers" if "ignored_layers" in config else "modules_to_not_convert"
    spellings = {
        prefix + pattern.removeprefix("model."): pattern
        for pattern in PatternList.read(config, key).patterns
        for prefix in ("", "model.")
    }
    ignore = PatternList(key, list(spellings))
    match = matching.with_experts_rule(ignore, ignore.equal_to(_runs))
    return Reading(key, modules, matching.as_written(match, spellings))


def _read_modelopt(config: Config, modules: list[ServedModule]) -> Reading:
    """Match by runs of components, then by glob, and then by the leaf of latent attention."""
    is_flat = "quant_algo" in config
    section = config if is_flat else config.get("quantization") or {}
    written = PatternList.read(section, "ignore" if is_flat else "exclude_modules")
    spellings = {
        form: pattern
        for pattern in written.patterns
        for form in (pattern.removeprefix("language_model."), pattern)
    }
    ignore = PatternList(written.key, list(spellings))
    by_run = matching.with_experts_rule(ignore, ignore.equal_to(_runs))
    by_glob = ignore.as_regexes(lambda glob: f"(?:{glob.translate(_GLOB_TO_REGEX)})$")
    # A pattern that ends in a projection of latent attention exempts it in every layer.
    by_leaf = {pattern.rpartition(".")[2]: pattern for pattern in ignore.patterns}

    def exempted_by(module: ServedModule) -> str | None:
        matches = [] if module.role is Role.EXPERTS else [by_run(module)]
        forms = (module.name, module.name.removeprefix("language_model."), *module.name.split("."))
        matches += map(by_glob, dict.fromkeys(forms))
        leaf = "kv_a_proj_with_mqa" if module.leaf == "fused_qkv_a_proj" else module.leaf
        if leaf in _MLA_PROJECTIONS:
            matches.append(by_leaf.get(leaf))
        return matching.first_match(matches)

    match = matching.as_written(exempted_by, spellings)
    return Reading(ignore.key, modules, match, matching.by_quantized_layers(section))


def _read_compressed_tensors(config: Config, modules: list[ServedModule]) -> Reading:
    ignore = PatternList.read(config, "ignore")
    by_suffix = ignore.equal_to(matching.suffixes)
    match = ignore.as_compressed_tensors(matching.suffixes)
    match_member = matching.any_of(match, lambda name: match(f"{name}.linear"))
    in_targets = matching.by_group_targets(config)

    def exempted_by(module: ServedModule) -> str | None:
        if module.role is Role.EXPERTS:  # The first expert stands for all, under these names only.
            names = [f"{module.name}.0.{leaf}_proj" for leaf in ("gate", "up", "down")]
            return matching.all_or_none(match, names)
        if (pattern := by_suffix(module.name)) is not None:
            return pattern
        by_members = matching.all_or_none(match_member, module.members)
        return matching.first_match([by_members, match(module.name)])

    def is_targeted(module: ServedModule) -> bool:
        # A layer that is neither a target nor exempt raises, so a kept one must be listed anyway.
        return in_targets(module) or not (module.quantized or module.role is Role.HEAD)

    return Reading("ignore", modules, exempted_by, is_targeted)
