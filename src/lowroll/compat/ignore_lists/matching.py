"""The ways in which readers hold a module's name against a list, and what they share besides."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowroll.errors import LowrollError
from lowroll.planning.modules import ServedModule
from lowroll.planning.plans import Role

Config = Mapping[str, Any]
Matcher = Callable[[str], str | None]
"""From a module's name to an entry that matches it, or None."""


@dataclass(frozen=True)
class Reading:
    """What one reader makes of one configuration.

    Attributes:
        key: where it looks for the ignore list; None if it reads none.
        modules: those that it is able to quantize, under its own names for them.
        exempting: the entry that exempts a module, or None. It may raise `PartlyExemptError`.
        targeted: whether the configuration assigns a module a format in the first place.
    """

    key: str | None
    modules: Sequence[ServedModule]
    exempting: Callable[[ServedModule], str | None] = lambda _: None
    targeted: Callable[[ServedModule], bool] = lambda _: True


class PartlyExemptError(Exception):
    """Its argument is an entry that exempts some members of a fused module, but not all."""


class BadPatternError(Exception):
    """Its arguments are a key, and an entry under it that does not compile."""


@dataclass(frozen=True)
class Listed:
    """The entries under one key. Each method gives one way of matching them."""

    key: str
    entries: Sequence[str]

    @classmethod
    def under(cls, config: Config, key: str) -> "Listed":
        entries = config.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(each, str) for each in entries):
            raise LowrollError(f"{key} in the quantization config must be a list of strings.")
        return cls(key, entries)

    def equal_to(self, forms: Callable[[str], Iterable[str]] = lambda name: [name]) -> Matcher:
        """Entries that equal the name, or one of these forms of it."""
        entries = set(self.entries)
        return lambda name: next((form for form in forms(name) if form in entries), None)

    def where(self, holds: Callable[[str, str], bool]) -> Matcher:
        """Entries for which `holds(name, entry)`."""
        return lambda name: next((entry for entry in self.entries if holds(name, entry)), None)

    def as_patterns(self, regex_of: Callable[[str], str | None]) -> Matcher:
        """Entries whose regular expression, if they have one, matches at the name's start."""
        compiled = {}
        for entry in self.entries:
            try:
                if (regex := regex_of(entry)) is not None:
                    compiled[entry] = re.compile(regex)
            except (re.error, OverflowError, RecursionError) as error:
                raise BadPatternError(self.key, entry) from error
        return lambda name: next((e for e, regex in compiled.items() if regex.match(name)), None)

    def marked_patterns(self) -> Matcher:
        """Entries that are `re:` and a regular expression."""
        return self.as_patterns(lambda entry: entry[3:] if entry.startswith("re:") else None)


def any_of(*matchers: Matcher) -> Matcher:
    return lambda name: first(match(name) for match in matchers)


def first(entries: Iterable[str | None]) -> str | None:
    # An empty entry is an entry too, and as a substring it matches everything.
    return next((entry for entry in entries if entry is not None), None)


def suffixes(name: str) -> list[str]:
    """The name without none, one, two or more of its leading components."""
    components = name.split(".")
    return [".".join(components[start:]) for start in range(len(components))]


def all_or_none(match: Matcher, names: Sequence[str]) -> str | None:
    matches = [match(name) for name in names]
    if (entry := first(matches)) is not None and None in matches:
        raise PartlyExemptError(entry)
    return entry


def whole_or_members(match: Matcher, module: ServedModule) -> str | None:
    """A fused layer is exempt under its own name, or else under those of all its members."""
    entry = match(module.name)
    return all_or_none(match, module.members) if entry is None else entry


def with_experts_rule(listed: Listed, match: Matcher) -> Callable[[ServedModule], str | None]:
    """Both servers exempt whatever has `experts` in its name if any entry contains that name.

    So an entry for one expert exempts the layer's whole set.
    """
    about_experts = Listed(listed.key, [entry for entry in listed.entries if "experts" in entry])
    inside = any_of(match, about_experts.where(lambda name, entry: name in entry))

    def exempting(module: ServedModule) -> str | None:
        if module.members and module.role is not Role.EXPERTS:
            return whole_or_members(match, module)
        return (inside if "experts" in module.name else match)(module.name)

    return exempting


def group_targets(config: Config) -> Listed:
    """The `targets` of all the `config_groups` of compressed-tensors."""
    groups = (config.get("config_groups") or {}).values()
    lists = (Listed.under(group, "targets") for group in groups if group.get("weights"))
    return Listed("targets", [target for listed in lists for target in listed.entries])


def by_group_targets(config: Config) -> Callable[[ServedModule], bool]:
    """In servers, the class `Linear` stands for experts too, but never for the LM head."""
    targets = group_targets(config)
    match = any_of(targets.equal_to(), targets.marked_patterns())

    def targeted(module: ServedModule) -> bool:
        if module.role is not Role.HEAD and "Linear" in targets.entries:
            return True
        if module.role is not Role.EXPERTS and match(module.name) is not None:
            return True
        return bool(module.members) and None not in map(match, module.members)

    return targeted


def by_quantized_layers(section: Config) -> Callable[[ServedModule], bool]:
    """ModelOpt's `MIXED_PRECISION` lists what is quantized. Its other algorithms cover all."""
    if str(section.get("quant_algo")).upper() != "MIXED_PRECISION":
        return lambda _: True
    names = set(section.get("quantized_layers") or ())
    return lambda module: not names.isdisjoint((module.name, *module.members))


def only_experts(modules: Sequence[ServedModule]) -> Reading:
    """For gpt-oss's dialect, servers read no list: all experts are quantized, and nothing else."""
    return Reading(None, modules, targeted=lambda module: module.role is Role.EXPERTS)
