"""Checks of the headers: which weights are there, which are quantized, and how they are shaped."""

from collections.abc import Iterator

from lowroll.checkpoint import JsonSection, StoredWeight
from lowroll.checkpoint.decoding import HeaderFault, header_errors
from lowroll.compat.ignore_lists import declared_kept
from lowroll.conversion.check import issues
from lowroll.conversion.check.checked import CheckedCheckpoint, without_opaque_mapping
from lowroll.conversion.check.issues import Issue
from lowroll.errors import LowrollError
from lowroll.planning import Role
from lowroll.planning.modules import fold_indices, served_modules
from lowroll.planning.plans import Caution
from lowroll.planning.ties import is_tied
from lowroll.weights.extra_keys import count_mtp_layers
from lowroll.weights.shards import Coverage, check_shape

ROUTING_ROLES = (Role.ROUTER, Role.ROUTER_BIAS, Role.ROUTER_PART)
# Any other fault in a weight's headers is blamed on the config.
_SCALE_ISSUES = {
    HeaderFault.MISSING_SCALE: issues.MISSING_SCALE,
    HeaderFault.SCALE_SHAPE: issues.SCALE_SHAPE,
}


def check_coverage(ckpt: CheckedCheckpoint) -> Iterator[Issue]:
    """Find the weights that are repeated, missing or unexpected."""
    coverage = Coverage(ckpt.bf16_plan)
    for weights in ckpt.inventory.by_entry.values():
        for weight in weights:
            assert weight.mapping
            if weight.codes and (weight is weights[0] or not weight.mapping.entry.tied):
                try:
                    coverage.add(weight.mapping)
                except LowrollError:
                    yield issues.REPEATED_WEIGHT.at(weight.name)
    yield from map(issues.MISSING_WEIGHT.at, coverage.missing())

    yield from map(issues.UNKNOWN_TENSOR.at, ckpt.inventory.unknown(ckpt.extras))
    for weight in ckpt.inventory.unexpected:
        if weight.name in ckpt.extras:
            yield issues.EXTRA_LAYER.at(weight.header.name)


def foreign_tensor(ckpt: CheckedCheckpoint) -> str | None:
    """Find an unknown tensor that is not merely in a layer or an expert beyond the last.

    It may belong to a format that lowroll does not know, and then no value can be judged.
    """
    if not (unknown := ckpt.inventory.unknown(ckpt.extras)):
        return None
    patterns = {fold_indices(name) for name in ckpt.tensors.headers.keys() - unknown}
    return next((name for name in unknown if fold_indices(name) not in patterns), None)


def check_model_config(ckpt: CheckedCheckpoint) -> Iterator[Issue]:
    """Find MTP layers or a tied head that config.json declares and the files contradict."""
    path = str(ckpt.config_path)
    raw = JsonSection.read(ckpt.config_path)
    sections = (raw.values, raw.section("text_config").values)
    count = max(map(count_mtp_layers, sections))
    if count and not any(ckpt.extras.is_mtp(weight.name) for weight in ckpt.inventory.unexpected):
        yield issues.ABSENT_MTP_LAYER.at(path, f"{path} declares {count}.")
    if not is_tied(ckpt.config) and any(section.get("tie_word_embeddings") for section in sections):
        yield issues.UNTIED_HEAD.at(path)


def check_headers(ckpt: CheckedCheckpoint, weight: StoredWeight) -> Issue | None:
    """Find what in its headers keeps a weight that has codes from being decoded, if anything."""
    assert weight.codes
    name = weight.name
    if weight.quantized:
        errors = list(header_errors(without_opaque_mapping(weight), ckpt.quant_config))
        if not errors:
            return None
        issue_type = _SCALE_ISSUES.get(min(error.fault for error in errors), issues.CONTRADICTION)
        return issue_type.at(name, " ".join(error.message for error in errors))
    if weight.mapping is None:
        return None
    if weight.mapping.entry.dtype.is_floating_point and not weight.codes.dtype.is_floating_point:
        return issues.CONTRADICTION.at(name, f"{name} is {weight.codes}, and has no scale.")
    try:
        check_shape(weight.mapping, weight.codes.shape)
    except LowrollError as error:
        return issues.CONTRADICTION.at(name, str(error))
    return None


def check_quantized_layers(ckpt: CheckedCheckpoint) -> Iterator[Issue]:
    """Find quantized routers, shared-expert gates and indexers, and unquantized experts."""
    quantized = [weight for weight in ckpt.weights if weight.quantized]
    for weight in quantized:
        if weight.role in ROUTING_ROLES:
            yield issues.QUANTIZED_ROUTER.at(weight.name)
        elif weight.role is Role.SHARED_GATE:
            yield issues.QUANTIZED_GATE.at(weight.name)
        elif weight.mapping and weight.mapping.entry.caution is Caution.INDEXER:
            yield issues.QUANTIZED_INDEXER.at(weight.name)

    config = ckpt.quant_config
    if config is None or not config.rules:
        return
    if not quantized:
        detail = f"{config.path} declares quantized weights, but there are none."
        yield issues.CONTRADICTION.at(str(config.path), detail)
        return
    experts = [module for module in served_modules(ckpt.plan) if module.role is Role.EXPERTS]
    # Writers list whatever they did not quantize, so a list of all experts shows no intent.
    kept_on_purpose: set[str] = set()
    if {module.quantized for module in experts} == {True, False}:
        kept_on_purpose = declared_kept(config.dialect, config.raw.values, ckpt.hf_model, ckpt.plan)
    for module in experts:
        is_kept = not module.quantized and module.entries[0].name in kept_on_purpose
        issue_type = issues.KEPT_EXPERTS if is_kept else issues.SKIPPED_EXPERTS
        weights = (w for entry in module.entries for w in ckpt.inventory.by_entry[entry.name])
        yield from (issue_type.at(weight.name) for weight in weights if not weight.quantized)
