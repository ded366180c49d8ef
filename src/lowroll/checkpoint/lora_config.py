"""PEFT's adapter_config.json, as far as it describes plain LoRA. peft itself is not needed."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError
from lowroll.planning.modules import module_of
from lowroll.weights.lora import LoraFactors

LAYOUT_VERSION = (0, 19, 1)
"""The first release of PEFT that lays out the factors of stacked experts as lowroll does."""
_APPLIED = (
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "init_lora_weights", "bias"),
)
# These describe the training or the files, or count only beside a key that is refused.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("ensure_weight_tying", "merge_weights"),
)
_MERGEABLE = {
    "use_dora": "DoRA",
    "lora_bias": "a bias in an adapter",
    "modules_to_save": "modules that were trained in full",
    "trainable_token_indices": "trained token embeddings",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "kasa_config": "KaSA",
}
_NOT_MERGEABLE = {
    "alora_invocation_tokens": "an adapter that only some tokens use cannot be applied or merged",
    "arrow_config": "an adapter that routes among others cannot be applied or merged",
    "layer_replication": "lowroll cannot repeat a model's layers",
    "megatron_config": "that makes PEFT import a module that it names",
}
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_INITS_THAT_PEFT_REPEATS = ("pissa", "olora", "loftq")
_MERGE_IT = (
    ", which lowroll does not apply unmerged. Merge it into the unquantized model with `lowroll "
    "convert MODEL OUT --adapter`, or load it with PEFT and give that as the model."
)
_ANY_PARENT = r"[^.]*"


class NeedsMerging(LowrollError):
    """A refusal of an adapter that is more than plain LoRA, and that PEFT may be able to merge."""

    @classmethod
    def of(cls, folder: Path, what: str) -> "NeedsMerging":
        return cls(f"The adapter {folder} has {what}{_MERGE_IT}")

    @property
    def cause(self) -> str:
        """The message without its remedy."""
        return str(self).removesuffix(_MERGE_IT)


@dataclass(frozen=True)
class LoraConfig:
    """The settings that decide which layers have adapters, and what each is multiplied by."""

    raw: JsonSection

    @classmethod
    def read(cls, path: Path) -> "LoraConfig":
        """Read the file, and refuse by name whatever is not plain LoRA."""
        raw = JsonSection.read(path)
        _refuse_other_features(raw)
        for key in ("r", "lora_alpha"):
            _check_number(raw, key)
        for key in ("rank_pattern", "alpha_pattern"):
            for pattern in (section := raw.section(key)).values:
                _check_number(section, pattern)
        return cls(raw)

    @property
    def base_model(self) -> str | None:
        """The name of the model that it was trained on, if that is recorded."""
        return self.raw.get("base_model_name_or_path", str) or None

    @property
    def peft_version(self) -> tuple[int, ...]:
        """The release of PEFT that saved it. This is empty for early ones, which did not say."""
        numbers = re.findall(r"\d{1,9}", self.raw.get("peft_version", str, ""))
        return tuple(map(int, numbers[:3]))

    def rank(self, name: str) -> float:
        """Return the rank of a module's or a parameter's adapter."""
        return self._setting("rank_pattern", "r", name)

    def scale(self, name: str) -> float:
        """Return what the output of a module's or a parameter's adapter is multiplied by."""
        rank = self.rank(name)
        divisor = math.sqrt(rank) if self.raw.get("use_rslora", bool) else rank
        return self._setting("alpha_pattern", "lora_alpha", name) / divisor

    def _setting(self, patterns: str, default: str, name: str) -> float:
        for pattern, value in self.raw.section(patterns).values.items():
            if self._compile(patterns, rf"(.*\.)?({pattern})$").match(name):
                return value
        return self.raw.values[default]

    def targets_parameter(self, name: str) -> bool:
        """Say whether PEFT would wrap the parameter of this name."""
        return _ends_in(name, self.raw.strings("target_parameters"))

    def targets_module(self, name: str) -> bool:
        """Say whether PEFT would give the linear layer of this name an adapter."""
        if self._selects("exclude_modules", name):
            return False
        targets = self.raw.values.get("target_modules")
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or self._selects("target_modules", name)
        if not self._selects("target_modules", name):
            return False
        return name in self.raw.strings("target_modules") or self._is_in_chosen_layer(name)

    def _selects(self, key: str, name: str) -> bool:
        """Match a setting that is either a regex, or a list of the ends of names."""
        if isinstance(pattern := self.raw.values.get(key), str):
            return bool(self._compile(key, pattern).fullmatch(name))
        return _ends_in(name, self.raw.strings(key))

    def _is_in_chosen_layer(self, name: str) -> bool:
        layers, parents = map(self._as_list, ("layers_to_transform", "layers_pattern"))
        if not layers:
            return True
        for parent in filter(None, parents) if any(parents) else [_ANY_PARENT]:
            pattern = self._compile("layers_pattern", rf"(?:.*?\.)??(?:{parent})\.(?P<n>\d+)\.")
            if found := pattern.match(name):
                return int(found["n"]) in layers
        return False

    def _as_list(self, key: str) -> list[Any]:
        value = self.raw.values.get(key)
        return [] if value is None else value if isinstance(value, list) else [value]

    def _compile(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise self.raw.error(key, f"that is no regular expression: {error.msg}") from None


def _ends_in(name: str, ends: tuple[str, ...]) -> bool:
    return f".{name}".endswith(tuple(f".{end}" for end in ends))


def _check_number(section: JsonSection, key: str) -> None:
    value = section.values.get(key)
    if type(value) not in (int, float) or not 0 < value < 1e30:  # type: ignore[operator]
        raise section.error(key, "it must be a positive number")


def _refuse_other_features(raw: JsonSection) -> None:
    folder = raw.path.parent
    for key, reason in _NOT_MERGEABLE.items():
        if raw.values.get(key):
            raise raw.error(key, reason)
    if (tuner := raw.require("peft_type", str)) != "LORA":
        raise NeedsMerging.of(folder, f"the tuner {tuner!r:.40}")
    if raw.get("task_type", str, "CAUSAL_LM") != "CAUSAL_LM":
        raise raw.error("task_type", "lowroll runs causal language models")
    if raw.get("bias", str, "none") != "none":
        raise NeedsMerging.of(folder, "trained biases (bias)")
    init = raw.values.get("init_lora_weights")
    init = init.lower() if isinstance(init, str) else init
    if init in _INITS_THAT_PEFT_REPEATS:
        what = f"an initialization that changed the base weights (init_lora_weights {init})"
        raise NeedsMerging.of(folder, what)
    if init not in _INITS_THAT_KEEP_THE_BASE:
        reason = (
            "the base weights may have been changed by it, in a way that cannot be repeated. Save "
            "it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
        raise raw.error("init_lora_weights", reason)
    for key, value in raw.values.items():
        if value and key not in (*_APPLIED, *_WITHOUT_EFFECT):
            feature = _MERGEABLE.get(key, "a setting that this release does not know")
            raise NeedsMerging.of(folder, f"{feature} ({key:.60})")


def config_document(
    modules: Mapping[str, LoraFactors], stacks: Mapping[str, LoraFactors], base_model: str | None
) -> dict[str, Any]:
    """Describe adapters on these linear layers and stacks of experts, given by their entries.

    Targets are whole names. PEFT would take `down_proj` alone for the experts' too.
    """
    named = {module_of(name): each for name, each in modules.items()} | dict(stacks)
    settings = {name: (each.rank, _alpha(each)) for name, each in named.items()}
    rank, alpha = max(settings.values())  # vLLM reads no pattern, and allocates by `r`
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "peft_version": ".".join(map(str, LAYOUT_VERSION)),
        "base_model_name_or_path": base_model,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "rank_pattern": {re.escape(name): r for name, (r, _) in settings.items() if r != rank},
        "alpha_pattern": {re.escape(name): a for name, (_, a) in settings.items() if a != alpha},
        "target_modules": [module_of(name) for name in modules],
        "target_parameters": list(stacks) or None,
    }


def _alpha(factors: LoraFactors) -> float:
    """Find the alpha that gives the scale back to its last bit, and prefer a whole one."""
    product = factors.scale * factors.rank
    near = round(product), product, *(math.nextafter(product, to) for to in (0, math.inf))
    return next((alpha for alpha in near if alpha / factors.rank == factors.scale), product)
