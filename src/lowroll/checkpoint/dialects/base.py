"""The interface of a dialect, and the quantization config that every dialect is parsed into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError
from lowroll.formats import BF16, FORMATS, FP32, Scheme, scheme_for

SCHEMES = {name: scheme for name in FORMATS if (scheme := scheme_for(name))}
"""The scheme of each format that a checkpoint can declare."""
ALL_LINEAR = "Linear"
"""The target that covers every linear layer."""
_GROUP_MULTIPLE = 32  # of the integers that the kernels take


@dataclass(frozen=True)
class QuantRule:
    """The quantization of some layers. compressed-tensors calls this a config group.

    Attributes:
        scheme: the scheme of their weights.
        activations: `none`, `dynamic`, `static` or `int8`.
        targets: names of modules, which cover their children; `re:` patterns; or class names.
    """

    scheme: Scheme
    activations: str
    targets: tuple[str, ...] = (ALL_LINEAR,)

    def with_scale_dtype(self, dtype: torch.dtype) -> "QuantRule":
        """Fit the rule to stored scales. No config says what type those of integers have."""
        if self.scheme.scale_type is not BF16 or dtype is torch.bfloat16:
            return self
        return replace(self, scheme=replace(self.scheme, scale_type=FP32))


@dataclass(frozen=True)
class QuantConfig:
    """A checkpoint's quantization config, in any dialect. Its tensors may or may not agree.

    Attributes:
        dialect: `fp8`, `modelopt`, `compressed-tensors` or `mxfp4`.
        raw: the config word for word, since each target reads other keys of it.
        rules: one, or several for mixed precision; none if only the KV cache is quantized.
        ignore: each list of unquantized modules under its key, as written. Targets differ in which
            key they take and in how they match.
        kv_format: `fp8` if the checkpoint has scales for an FP8 KV cache, else `bf16`.
    """

    dialect: str
    raw: JsonSection
    rules: tuple[QuantRule, ...]
    ignore: Mapping[str, tuple[str, ...]]
    kv_format: str = "bf16"

    @property
    def path(self) -> Path:
        """The file that holds the config."""
        return self.raw.path

    @cached_property
    def ignore_sets(self) -> dict[str, frozenset[str]]:
        """The ignore lists as sets, since one may name every expert of a model."""
        return {key: frozenset(names) for key, names in self.ignore.items()}

    @cached_property
    def _rules_by_target(self) -> dict[str, QuantRule]:
        """The first rule that lists each target, in the order of the config."""
        rules: dict[str, QuantRule] = {}
        for rule in self.rules:
            for target in rule.targets:
                rules.setdefault(target, rule)
        return rules

    @cached_property
    def _rules_by_pattern(self) -> dict[str, QuantRule]:
        rules = self._rules_by_target.items()
        return {target[3:]: rule for target, rule in rules if target.startswith("re:")}

    @cached_property
    def _rule_by_class(self) -> QuantRule | None:
        rules = self._rules_by_target
        classes = (target for target in rules if target.isidentifier() and target[0].isupper())
        return rules.get(ALL_LINEAR) or rules.get(next(classes, ALL_LINEAR))

    @property
    def odd_group_size(self) -> int | None:
        """A size of integer groups that can be decoded, but that no kernel takes, if it has one."""
        sizes = (rule.scheme.block[1] for rule in self.rules if rule.scheme.is_integer)
        return next((size for size in sizes if size and size % _GROUP_MULTIPLE), None)

    def check_group_sizes(self) -> None:
        """Refuse to run or update weights that have an `odd_group_size`."""
        if size := self.odd_group_size:
            raise LowrollError(
                f"{self.path} declares integers in groups of {size}, but lowroll's kernels take "
                f"multiples of {_GROUP_MULTIPLE}. Name a format to quantize it to, with "
                "`lowroll convert` or for the engine."
            )

    def rule_for(self, module_names: Sequence[str]) -> QuantRule | None:
        """Find the rule of a module with these names. A name beats a pattern, and that a class."""
        for name in module_names:
            while name:
                if name in self._rules_by_target:
                    return self._rules_by_target[name]
                name = name.rpartition(".")[0]
        for pattern, rule in self._rules_by_pattern.items():
            if any(re.match(pattern, name) for name in module_names):
                return rule
        return self._rule_by_class


class Suffixes(NamedTuple):
    """The suffixes that turn a module's name into the names of its tensors."""

    codes: str = ".weight"
    scale: str = ".weight_scale"
    global_scale: str = ".weight_scale_2"
    input_scale: str = ".input_scale"


class Dialect(Protocol):
    """A module that implements one convention for declaring and naming quantized weights."""

    NAME: str
    QUANT_METHODS: tuple[str, ...]
    """The values of `quant_method` that select it."""
    WRITES: dict[str, tuple[str, ...]]
    """The formats that it is written in, each with the activations that it can declare."""
    READ_SUFFIXES: tuple[Suffixes, ...]
    """Every naming of tensors that is read."""
    KEEPS_UNIT_AXIS: bool
    """Whether per-tensor and per-channel scales are written [1] and [N, 1], or [] and [N]."""
    KV_SUFFIXES: tuple[str, ...]
    """The suffixes of an attention module's key and value scales."""

    def suffixes(self, rule: QuantRule) -> Suffixes:
        """Return the naming of tensors that is written."""

    def parse(self, config: JsonSection) -> QuantConfig:
        """Parse a `quantization_config`."""

    def serialize(self, rule: QuantRule, ignore: list[str], kv_format: str) -> dict[str, Any]:
        """Build a `quantization_config`."""


def kv_format_of(config: JsonSection) -> str:
    """Read the KV cache's format. Any but static FP8 counts as `bf16`, and its scales go unused."""
    scheme = config.values.get("kv_cache_scheme") or config.values.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        is_static = scheme.get("dynamic") in (False, None)
        is_fp8 = is_static and scheme.get("type") == "float" and scheme.get("num_bits") == 8
    else:
        is_fp8 = str(scheme).lower() in ("fp8", "static")
    return "fp8" if is_fp8 else "bf16"
