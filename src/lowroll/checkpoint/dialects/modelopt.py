"""NVIDIA ModelOpt's dialect. It is declared twice: flat in config.json, nested in its own file."""

from importlib.metadata import version
from typing import Any

from lowroll.checkpoint.dialects.declaration import (
    EVERY_LAYER,
    Declaration,
    Rule,
    Suffixes,
    ignore_lists,
    kv_format_of,
    named,
)
from lowroll.checkpoint.json_section import JsonSection
from lowroll.formats import Scheme

NAME = "modelopt"
FILE = "hf_quant_config.json"
METHODS: tuple[str, ...] = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed")
WRITES: dict[str, tuple[str, ...]] = {
    "nvfp4": ("none", "static"),
    "fp8_tensor": ("static",),
    "fp8_channel": ("dynamic",),
    "mxfp8": ("dynamic",),
}
SPELLINGS: tuple[Suffixes, ...] = (
    Suffixes(),
    Suffixes("", "_weight_scale", "_weight_scale_2", "_input_scale"),  # stacked experts
)
KEEPS_UNIT_AXIS = False
KV_SUFFIXES: tuple[str, ...] = (".k_proj.k_scale", ".v_proj.v_scale")
_ALGORITHMS = {
    "FP8": ("fp8_tensor", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8_channel", "dynamic"),
    "FP8_PB_WO": ("fp8_block", "none"),
    "NVFP4": ("nvfp4", "static"),
    "W4A16_NVFP4": ("nvfp4", "none"),
    "MXFP8": ("mxfp8", "dynamic"),
    "MXFP4": ("mxfp4", "dynamic"),
    "W4A16_MXFP4": ("mxfp4", "none"),
}
_MIXED = "MIXED_PRECISION"


def suffixes(scheme: Scheme) -> Suffixes:
    return Suffixes()


def parse(config: JsonSection) -> Declaration:
    if config.get("quantization", dict):
        config = config.section("quantization")
    kv_format = kv_format_of(config)
    rules: tuple[Rule, ...]
    if config.get("quant_algo", str) is None and kv_format == "fp8":
        rules = ()
    elif config.choice("quant_algo", (*_ALGORITHMS, _MIXED)) == _MIXED:
        layers = config.section("quantized_layers")
        targets: dict[tuple[Scheme, str], list[str]] = {}
        for name in config.need("quantized_layers", dict):
            targets.setdefault(_algorithm(layers.section(name)), []).append(name)
        rules = tuple(Rule(*algorithm, tuple(names)) for algorithm, names in targets.items())
    else:
        rules = (Rule(*_algorithm(config)),)
    ignore = ignore_lists(config, "ignore", "exclude_modules")
    return Declaration(NAME, config.path, rules, ignore, kv_format)


def _algorithm(config: JsonSection) -> tuple[Scheme, str]:
    format, activations = _ALGORITHMS[config.choice("quant_algo", tuple(_ALGORITHMS))]
    scheme = named(format)
    if (width := scheme.block[1]) and config.get("group_size", int, width) != width:
        raise config.refuse("group_size", f"{format} has groups of {width}")
    return scheme, activations


def declare(rule: Rule, ignore: list[str], kv_format: str) -> dict[str, Any]:
    scheme = rule.scheme
    algorithms = {meaning: name for name, meaning in _ALGORITHMS.items()}
    size = {"group_size": scheme.block[1]} if scheme.block[1] else {}
    weights = {"dynamic": False, "num_bits": scheme.element.bits, "type": "float", **size}
    group: dict[str, Any] = {"targets": [EVERY_LAYER], "weights": weights}
    if rule.activations != "none":
        group["input_activations"] = weights | {"dynamic": rule.activations == "dynamic"}
    config: dict[str, Any] = {
        "quant_method": NAME,
        "producer": {"name": "lowroll", "version": version("lowroll")},
        "quant_algo": algorithms[scheme.name, rule.activations],
        **size,
        "config_groups": {"group_0": group},
    }
    if kv_format == "fp8":
        config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    return config | {"ignore": ignore}


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """What `declare` says, as hf_quant_config.json says it."""
    quantization = {key: flat[key] for key in ("quant_algo", "group_size") if key in flat} | {
        "kv_cache_quant_algo": "FP8" if "kv_cache_scheme" in flat else None,
        "exclude_modules": flat["ignore"],
    }
    return {"producer": flat["producer"], "quantization": quantization}
