"""Checks of what vLLM, SGLang and transformers would make of a checkpoint."""

from collections.abc import Iterator, Set
from dataclasses import replace
from itertools import product

from lowroll.compat import shapes
from lowroll.compat.ignore_lists import READERS, Misreading, Mistake, misreadings
from lowroll.compat.loaders import reported_fault
from lowroll.conversion.check.checked import CheckedCheckpoint
from lowroll.conversion.check.issues import Issue, IssueType
from lowroll.planning import Role

_Kind = tuple[Mistake, str | None, bool]
"""A mistake, the key of the list that it is made in, and whether it fails the check."""

_LIST_FULL_NAMES = "List each unquantized module by its full name under {key}, and nothing else."
# The cause and the remedy of each mistake.
_MISTAKES = {
    Mistake.EXEMPTS: (
        "For {who}, {key} exempts modules that are stored quantized. Loading fails, or takes "
        "their codes for weights.",
        _LIST_FULL_NAMES,
    ),
    Mistake.MISSES: (
        "For {who}, {key} does not exempt modules that are stored unquantized. Loading fails, or "
        "casts them and makes up their scales.",
        "Add the names shown to {key}.",
    ),
    Mistake.UNTARGETED: (
        "For {who}, modules that are stored quantized are assigned no format.",
        "Name them in full among the configuration's targets.",
    ),
    Mistake.SPLITS: (
        "For {who}, {key} exempts only part of a fused module, which is an error.",
        _LIST_FULL_NAMES,
    ),
    Mistake.RAISES: (
        "For {who}, an entry of {key} is a regular expression that does not compile.",
        _LIST_FULL_NAMES,
    ),
}
_NO_IGNORE_LIST = IssueType(
    "unsupported",
    "In the mxfp4 dialect, vLLM and SGLang read no ignore list: they expect all experts quantized "
    "and nothing else.",
    "Convert again without keeping experts.",
)


def check_ignore_lists(
    ckpt: CheckedCheckpoint, target: str | None, skipped_entries: Set[str]
) -> Iterator[Issue]:
    """Find where the target would misread the ignore list, except in `skipped_entries`.

    One list can suit every target, so without one it is checked against them all. A tower is then
    only noted, since publishers leave out the towers that servers never quantize.
    """
    config = ckpt.quant_config
    if config is None or not config.rules or ckpt.plan.format == "bf16":
        return
    # Targets that make the same mistake in the same modules share a finding.
    shared: dict[tuple[_Kind, tuple[tuple[str, str], ...]], list[str]] = {}
    towers = {entry.name for entry in ckpt.plan.entries if entry.role is Role.TOWER}
    for reader in [target] if target else READERS:
        by_mistake: dict[_Kind, list[tuple[str, str]]] = {}
        for m in misreadings(reader, config.dialect, config.raw.values, ckpt.hf_model, ckpt.plan):
            if skipped_entries.isdisjoint(m.weights):
                is_tower = m.mistake is Mistake.MISSES and not towers.isdisjoint(m.weights)
                fails = bool(target) or not is_tower
                by_mistake.setdefault((m.mistake, m.key, fails), []).append(_name_and_detail(m))
        for kind, found in by_mistake.items():
            shared.setdefault((kind, tuple(found)), []).append(reader)

    for ((mistake, key, fails), details), readers in shared.items():
        who = " and ".join(shapes.TARGETS.get(reader, reader) for reader in readers)
        cause, remedy = (text.format(who=who, key=f"`{key}`") for text in _MISTAKES[mistake])
        if key:
            issue_type = IssueType("ignore-list", cause, remedy, fails)
        else:
            issue_type = replace(_NO_IGNORE_LIST, fails=bool(target))
        yield from (issue_type.at(name, detail) for name, detail in details)


def _name_and_detail(misreading: Misreading) -> tuple[str, str]:
    pattern = misreading.pattern
    if misreading.module is None:
        return str(pattern), repr(pattern)
    return misreading.module, "" if pattern is None else f"{pattern!r} matches {misreading.module}."


def check_loading(
    ckpt: CheckedCheckpoint, target: str | None, tp_size: int, expert_parallel: bool
) -> Iterator[Issue]:
    """Find the weights and shapes that a target's loader fails on or gets wrong.

    Few checkpoints suit every target, so unless one is asked for these are only noted.
    """
    required = shapes.required_targets(target, tp_size)
    targets = required or tuple(shapes.TARGETS)
    fails = bool(required)
    config = ckpt.quant_config
    quantized = [weight for weight in ckpt.weights if weight.quantized]
    for name, weight in product(targets, quantized):
        if config and (fault := reported_fault(name, config, ckpt.plan.model_type, weight)):
            yield IssueType("unsupported", fault.cause, fault.remedy, fails).at(weight.name)
    for problem in shapes.shape_problems(
        ckpt.plan, ckpt.config, targets, tp_size, ckpt.dialect, expert_parallel
    ):
        yield from map(IssueType("shape", problem.cause, problem.remedy, fails).at, problem.modules)
