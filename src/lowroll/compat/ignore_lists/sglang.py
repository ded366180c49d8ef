"""How SGLang 1.0.1 reads an ignore list."""

from collections.abc import Iterator

from transformers import PreTrainedModel

from lowroll.compat.ignore_lists import matching
from lowroll.compat.ignore_lists.matching import Config, Listed, Matcher, Reading, any_of
from lowroll.planning import Plan, Role
from lowroll.planning.modules import ServedModule, served_modules

_LATENT = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


def read(dialect: str, config: Config, model: PreTrainedModel, plan: Plan) -> Reading:
    modules = [module for module in served_modules(plan) if module.role is not Role.ROUTER]
    if dialect == "mxfp4":
        return matching.only_experts(modules)
    if dialect == "compressed-tensors":
        return _compressed_tensors(config, modules)
    if dialect == "modelopt":
        return _modelopt(config, modules)
    key = "ignored_layers" if "ignored_layers" in config else "modules_to_not_convert"
    return _fp8(Listed.under(config, key), [m for m in modules if m.role is not Role.HEAD])


def _runs(name: str) -> Iterator[str]:
    """Every run of whole components, also with a dot after it."""
    for suffix in matching.suffixes(name):
        components = suffix.split(".")
        for end in range(1, len(components) + 1):
            run = ".".join(components[:end])
            yield from (run, f"{run}.")


def _fp8(listed: Listed, modules: list[ServedModule]) -> Reading:
    spellings = {
        prefix + entry.removeprefix("model."): entry
        for entry in listed.entries
        for prefix in ("", "model.")
    }
    both = Listed(listed.key, list(spellings))
    exempting = matching.with_experts_rule(both, both.equal_to(_runs))
    return Reading(
        listed.key, modules, lambda m: None if (e := exempting(m)) is None else spellings[e]
    )


def _modelopt(config: Config, modules: list[ServedModule]) -> Reading:
    flat = "quant_algo" in config
    section = config if flat else config.get("quantization") or {}
    listed = Listed.under(section, "ignore" if flat else "exclude_modules")
    as_fp8 = matching.with_experts_rule(listed, listed.equal_to(_runs))
    # Only the dot and the star are translated; any other sign keeps its regular meaning.
    glob = listed.as_patterns(lambda e: "(?:{})$".format(e.replace(".", r"\.").replace("*", ".*")))
    latent = _in_every_layer(listed)

    def exempting(module: ServedModule) -> str | None:
        forms = (module.name, module.name.removeprefix("language_model."), *module.name.split("."))
        strictly = None if module.role is Role.EXPERTS else as_fp8(module)
        return matching.first([strictly, *map(glob, dict.fromkeys(forms)), latent(module.leaf)])

    return Reading(listed.key, modules, exempting, matching.by_quantized_layers(section))


def _in_every_layer(listed: Listed) -> Matcher:
    """An entry that ends in a projection of latent attention exempts it in every layer."""
    by_leaf = {entry.rpartition(".")[2]: entry for entry in listed.entries}
    by_leaf = {leaf: entry for leaf, entry in by_leaf.items() if leaf in _LATENT}
    return lambda leaf: by_leaf.get("kv_a_proj_with_mqa" if leaf == "fused_qkv_a_proj" else leaf)


def _compressed_tensors(config: Config, modules: list[ServedModule]) -> Reading:
    listed = Listed.under(config, "ignore")
    plain = listed.equal_to(matching.suffixes)
    match = any_of(plain, listed.marked_patterns())
    member = any_of(match, lambda name: match(f"{name}.linear"))

    def exempting(module: ServedModule) -> str | None:
        if module.role is Role.EXPERTS:  # the first speaks for all, under these names only
            names = [f"{module.name}.0.{leaf}_proj" for leaf in ("gate", "up", "down")]
            return matching.all_or_none(match, names)
        if (entry := plain(module.name)) is not None:
            return entry
        return matching.first([matching.all_or_none(member, module.members), match(module.name)])

    by_targets = matching.by_group_targets(config)

    def targeted(module: ServedModule) -> bool:
        # A layer that is neither a target nor exempt raises, so a kept one needs its entry anyway.
        return by_targets(module) or not (module.quantized or module.role is Role.HEAD)

    return Reading(listed.key, modules, exempting, targeted)
