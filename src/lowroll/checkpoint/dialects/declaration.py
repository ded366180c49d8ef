"""What a checkpoint's configuration declares, in terms that every dialect shares."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from lowroll.checkpoint.json_section import JsonSection
from lowroll.formats import Scheme, scheme_for

EVERY_LAYER = "Linear"


@dataclass(frozen=True)
class Rule:
    """How some layers are quantized.

    Attributes:
        scheme: that of their weights.
        activations: `none`, `dynamic` or `static`.
        targets: names of modules, which cover what lies in them; `re:` patterns; or class names.
    """

    scheme: Scheme
    activations: str
    targets: tuple[str, ...] = (EVERY_LAYER,)


@dataclass(frozen=True)
class Declaration:
    """A checkpoint's account of itself. Its tensors may or may not agree.

    Attributes:
        dialect: `fp8`, `modelopt`, `compressed-tensors` or `mxfp4`.
        path: the file that says so.
        rules: one, or several for mixed precision; none if only the KV cache is quantized.
        ignore: each list of unquantized modules under its key, as written. Readers differ in which
            key they take and in how they match.
        kv_format: `fp8` if the checkpoint has scales for an FP8 KV cache, else `bf16`.
    """

    dialect: str
    path: Path
    rules: tuple[Rule, ...]
    ignore: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    kv_format: str = "bf16"

    @cached_property
    def ignored(self) -> dict[str, frozenset[str]]:
        return {key: frozenset(names) for key, names in self.ignore.items()}

    @cached_property
    def _targets(self) -> dict[str, Rule]:
        return {target: rule for rule in reversed(self.rules) for target in rule.targets}

    @cached_property
    def _patterns(self) -> list[tuple[str, Rule]]:
        return [(t[3:], rule) for rule in self.rules for t in rule.targets if t.startswith("re:")]

    @cached_property
    def _by_class(self) -> Rule | None:
        classes = (r for r in self.rules for t in r.targets if t.isidentifier() and t[0].isupper())
        return self._targets.get(EVERY_LAYER) or next(classes, None)

    def rule_for(self, modules: Sequence[str]) -> Rule | None:
        """The rule for a module with these names. A name beats a pattern, which beats a class."""
        for name in modules:
            while name:
                if name in self._targets:
                    return self._targets[name]
                name = name.rpartition(".")[0]
        matches = (r for p, r in self._patterns if any(re.match(p, name) for name in modules))
        return next(matches, self._by_class)


@dataclass(frozen=True)
class Suffixes:
    """What follows a module's name in the names of its tensors."""

    codes: str = ".weight"
    scale: str = ".weight_scale"
    global_scale: str = ".weight_scale_2"
    input_scale: str = ".input_scale"


class Dialect(Protocol):
    """A module that knows one way to describe and name quantized weights."""

    NAME: str
    METHODS: tuple[str, ...]
    """The values of `quant_method` that announce it."""
    WRITES: dict[str, tuple[str, ...]]
    """The formats that it is written in, each with the activations that it can declare."""
    SPELLINGS: tuple[Suffixes, ...]
    """Every naming of tensors that is read."""
    KEEPS_UNIT_AXIS: bool
    """Whether a matrix's scale is written [1] and its rows' scales [N, 1], or [] and [N]."""
    KV_SUFFIXES: tuple[str, ...]
    """What follows an attention module's name in those of its key and value scales."""

    def suffixes(self, scheme: Scheme) -> Suffixes:
        """The naming that is written."""

    def parse(self, config: JsonSection) -> Declaration:
        """What a `quantization_config` declares."""

    def declare(self, rule: Rule, ignore: list[str], kv_format: str) -> dict[str, Any]:
        """The `quantization_config` that says this."""


def named(format: str) -> Scheme:
    scheme = scheme_for(format)
    assert scheme
    return scheme


def ignore_lists(config: JsonSection, *keys: str) -> dict[str, tuple[str, ...]]:
    return {key: config.names(key) for key in keys if config.values.get(key) is not None}


def kv_format_of(config: JsonSection) -> str:
    """Scales for any other cache than FP8 are of no use, and the weights do not need them."""
    scheme = config.values.get("kv_cache_scheme") or config.values.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        static = scheme.get("dynamic") in (False, None)
        fp8 = static and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    else:
        fp8 = str(scheme).lower() in ("fp8", "static")
    return "fp8" if fp8 else "bf16"
