"""The ways in which readers match a module's name against a list, and the rules that they share.

An item of a list is called a pattern here, even where a reader takes it as a plain name.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowroll.errors import LowrollError
from lowroll.planning import Role
from lowroll.planning.modules import ServedModule

Config = Mapping[str, Any]
"""A `quantization_config`, or a section of one."""
Forms = Callable[[str], Iterable[str]]
"""A function from a module's name to the strings that stand for it in a list."""
Matcher = Callable[[str], str | None]
"""A function from a module's name to a pattern that matches it, or None."""
ModuleMatcher = Callable[[ServedModule], str | None]
"""A function from a module to the pattern that exempts it. It may raise `PartlyExemptError`."""


@dataclass(frozen=True)
class Reading:
    """One reader's understanding of one configuration.

    Attributes:
        key: where it looks for the ignore list; None if it reads none.
        modules: those that it is able to quantize, under its own names for them.
        exempted_by: gives the pattern that exempts a module, or None.
        is_targeted: says whether the configuration assigns a module a format in the first place.
    """

    key: str | None
    modules: Sequence[ServedModule]
    exempted_by: ModuleMatcher = lambda _: None
    is_targeted: Callable[[ServedModule], bool] = lambda _: True


class PartlyExemptError(Exception):
    """A pattern, which is the argument, exempts some members of a fused module but not all."""


class BadPatternError(Exception):
    """A pattern does not compile. The arguments are its list's key and the pattern."""


@dataclass(frozen=True)
class PatternList:
    """The patterns under one key of a configuration. Each method gives one way to match them."""

    key: str
    patterns: Sequence[str]

    @classmethod
    def read(cls, config: Config, key: str) -> "PatternList":
        """Read the list under a key, which may be absent."""
        patterns = config.get(key) or []
        if not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
            raise LowrollError(f"{key} in the quantization config must be a list of strings.")
        return cls(key, patterns)

    def equal_to(self, forms: Forms = lambda name: [name]) -> Matcher:
        """Match the patterns that equal the name, or one of these forms of it."""
        patterns = set(self.patterns)
        return lambda name: next((form for form in forms(name) if form in patterns), None)

    def where(self, holds: Callable[[str, str], bool]) -> Matcher:
        """Match the patterns for which `holds(name, pattern)`."""
        return lambda name: next((each for each in self.patterns if holds(name, each)), None)

    def as_regexes(self, to_regex: Callable[[str], str | None]) -> Matcher:
        """Match at the name's start by each pattern's regular expression, if it has one."""
        compiled = {}
        for pattern in self.patterns:
            try:
                if (regex := to_regex(pattern)) is not None:
                    compiled[pattern] = re.compile(regex)
            except (re.error, OverflowError, RecursionError) as error:
                raise BadPatternError(self.key, pattern) from error
        return lambda name: next((p for p, regex in compiled.items() if regex.match(name)), None)

    def as_compressed_tensors(self, forms: Forms = lambda name: [name]) -> Matcher:
        """Match as `equal_to` does, and then by the patterns that are `re:` and an expression."""
        regexes = self.as_regexes(lambda each: each[3:] if each.startswith("re:") else None)
        return any_of(self.equal_to(forms), regexes)


def any_of(*matchers: Matcher) -> Matcher:
    """Combine matchers, which are tried in order."""
    return lambda name: first_match(match(name) for match in matchers)


def first_match(patterns: Iterable[str | None]) -> str | None:
    """Return the first that is not None. An empty pattern counts: every name contains it."""
    return next((pattern for pattern in patterns if pattern is not None), None)


def suffixes(name: str) -> list[str]:
    """List the name without none, one, two or more of its leading components."""
    components = name.split(".")
    return [".".join(components[start:]) for start in range(len(components))]


def all_or_none(match: Matcher, names: Sequence[str]) -> str | None:
    """Match the members of a fused module, and raise if only some of them are exempt."""
    matches = [match(name) for name in names]
    if (pattern := first_match(matches)) is not None and None in matches:
        raise PartlyExemptError(pattern)
    return pattern


def whole_or_members(match: Matcher, module: ServedModule) -> str | None:
    """Match a fused layer by its own name, or else by those of all its members."""
    pattern = match(module.name)
    return all_or_none(match, module.members) if pattern is None else pattern


def with_experts_rule(ignore: PatternList, match: Matcher) -> ModuleMatcher:
    """Extend a matcher as both servers do, so that a pattern for one expert exempts its whole set.

    They exempt whatever has `experts` in its name if any pattern contains that name.
    """
    about_experts = PatternList(ignore.key, [each for each in ignore.patterns if "experts" in each])
    match_experts = any_of(match, about_experts.where(lambda name, pattern: name in pattern))

    def exempted_by(module: ServedModule) -> str | None:
        if module.members and module.role is not Role.EXPERTS:
            return whole_or_members(match, module)
        return match_experts(module.name) if "experts" in module.name else match(module.name)

    return exempted_by


def as_written(match: ModuleMatcher, spellings: Mapping[str, str]) -> ModuleMatcher:
    """Make a matcher of rewritten patterns answer with the patterns that the list holds."""
    return lambda module: None if (found := match(module)) is None else spellings.get(found, found)


def group_targets(config: Config) -> PatternList:
    """Collect the `targets` of all the `config_groups` of compressed-tensors."""
    groups = (config.get("config_groups") or {}).values()
    lists = (PatternList.read(group, "targets") for group in groups if group.get("weights"))
    return PatternList("targets", [target for each in lists for target in each.patterns])


def by_group_targets(config: Config) -> Callable[[ServedModule], bool]:
    """Tell the modules that servers find targeted in compressed-tensors.

    For them the class `Linear` stands for experts too, but never for the LM head.
    """
    targets = group_targets(config)
    match = targets.as_compressed_tensors()

    def is_targeted(module: ServedModule) -> bool:
        if module.role is not Role.HEAD and "Linear" in targets.patterns:
            return True
        if module.role is not Role.EXPERTS and match(module.name) is not None:
            return True
        return bool(module.members) and None not in map(match, module.members)

    return is_targeted


def by_quantized_layers(section: Config) -> Callable[[ServedModule], bool]:
    """Tell the modules that ModelOpt targets: all, or those that `MIXED_PRECISION` lists."""
    if str(section.get("quant_algo")).upper() != "MIXED_PRECISION":
        return lambda _: True
    names = set(section.get("quantized_layers") or ())
    return lambda module: not names.isdisjoint((module.name, *module.members))


def only_experts(modules: Sequence[ServedModule]) -> Reading:
    """Read gpt-oss's dialect as servers do: with no list, all experts and nothing else."""
    return Reading(None, modules, is_targeted=lambda module: module.role is Role.EXPERTS)
