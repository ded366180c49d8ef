"""The table of dialects, and the detection of the one that a checkpoint is in."""

import os
from collections.abc import Iterable
from dataclasses import replace

import torch

from lowroll.checkpoint.dialects import compressed_tensors, fp8, modelopt, mxfp4
from lowroll.checkpoint.dialects.base import Dialect, QuantConfig
from lowroll.checkpoint.files import TensorHeader, config_path
from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError
from lowroll.planning import fetch

_ALL: tuple[Dialect, ...] = (fp8, modelopt, compressed_tensors, mxfp4)
_BY_METHOD = {method: dialect for dialect in _ALL for method in dialect.QUANT_METHODS}
DIALECTS = {dialect.NAME: dialect for dialect in _ALL}
CONFIG_KEYS = ("quantization_config", "compression_config")
"""The keys that may hold a quantization config, in config.json or in its `text_config`."""


def is_divisor(scale_name: str) -> bool:
    """Say whether the scale of this name divides. All others multiply."""
    packed = compressed_tensors.PACKED
    return scale_name.endswith((packed.global_scale, packed.input_scale))


def read_quant_config(model: str | os.PathLike[str]) -> QuantConfig | None:
    """Read what config.json and hf_quant_config.json declare, if either declares anything."""
    path = fetch(model, "config.json")
    main = _parse_model_config(JsonSection.read(path)) if path else None
    if (path := fetch(model, modelopt.FILE)) is None:
        return main
    sidecar = modelopt.parse(JsonSection.read(path))
    if main is None:
        return sidecar
    if main.dialect != sidecar.dialect or _unordered_rules(main) != _unordered_rules(sidecar):
        raise LowrollError(
            f"{main.path} and {sidecar.path} declare different quantizations. Remove or correct "
            "the one that is out of date."
        )
    kv_format = "fp8" if "fp8" in (main.kv_format, sidecar.kv_format) else "bf16"
    return replace(main, ignore={**sidecar.ignore, **main.ignore}, kv_format=kv_format)


def complete_quant_config(
    model: str | os.PathLike[str], config: QuantConfig, headers: Iterable[TensorHeader]
) -> QuantConfig:
    """Add what only tensors show: DeepSeek-V4's first files do not declare their FP4 experts."""
    if config.dialect != fp8.NAME or not any(header.dtype is torch.int8 for header in headers):
        return config
    values = JsonSection.read(config_path(model)).values
    is_undeclared = fp8.EXPERT_DTYPE not in values | config.raw.values
    is_v4 = values.get("model_type") == "deepseek_v4"
    return fp8.with_fp4_experts(config) if is_v4 and is_undeclared else config


def _unordered_rules(config: QuantConfig) -> set[object]:
    return {(rule.scheme, rule.activations, frozenset(rule.targets)) for rule in config.rules}


def _parse_model_config(config: JsonSection) -> QuantConfig | None:
    for parent in (config, config.section("text_config")):
        for section in map(parent.section, CONFIG_KEYS):
            if section.values:
                # Older releases of ModelOpt name no method.
                is_modelopt = section.values.keys() & {"quant_algo", "quantization"}
                default = modelopt.NAME if is_modelopt else None
                method = section.choice("quant_method", tuple(_BY_METHOD), default)
                parsed = _BY_METHOD[method].parse(section)
                is_fp8 = parsed.dialect == fp8.NAME
                return fp8.with_expert_dtype(parsed, parent) if is_fp8 else parsed
    return None
