"""NVIDIA ModelOpt's dialect. It is declared twice: flat in config.json, nested in its own file."""

from importlib.metadata import version
from typing import Any

from lowroll.checkpoint.dialects.base import SCHEMES, QuantConfig, QuantRule, Suffixes, kv_format_of
from lowroll.checkpoint.json_section import JsonSection
from lowroll.formats import Scheme

NAME = "modelopt"
FILE = "hf_quant_config.json"
QUANT_METHODS: tuple[str, ...] = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed")
WRITES: dict[str, tuple[str, ...]] = {
    "nvfp4": ("none", "static"),
    "fp8_tensor": ("static",),
    "fp8_channel": ("dynamic",),
    "mxfp8": ("dynamic",),
}
READ_SUFFIXES: tuple[Suffixes, ...] = (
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


def suffixes(rule: QuantRule) -> Suffixes:
    return Suffixes()


def parse(raw: JsonSection) -> QuantConfig:
    config = raw.section("quantization") if raw.get("quantization", dict) else raw
    kv_format = kv_format_of(config)
    rules: tuple[QuantRule, ...]
    if config.get("quant_algo", str) is None and kv_format == "fp8":
        rules = ()
    elif config.choice("quant_algo", (*_ALGORITHMS, _MIXED)) == _MIXED:
        layers = config.section("quantized_layers")
        targets: dict[tuple[Scheme, str], list[str]] = {}
        for name in config.require("quantized_layers", dict):
            targets.setdefault(_parse_algorithm(layers.section(name)), []).append(name)
        rules = tuple(QuantRule(*algorithm, tuple(names)) for algorithm, names in targets.items())
    else:
        rules = (QuantRule(*_parse_algorithm(config)),)
    ignore = config.string_lists("ignore", "exclude_modules")
    return QuantConfig(NAME, raw, rules, ignore, kv_format)


def _parse_algorithm(config: JsonSection) -> tuple[Scheme, str]:
    """Return the scheme and the activations that `quant_algo` stands for."""
    format, activations = _ALGORITHMS[config.choice("quant_algo", tuple(_ALGORITHMS))]
    scheme = SCHEMES[format]
    if (size := scheme.block[1]) and config.get("group_size", int, size) != size:
        raise config.error("group_size", f"{format} has groups of {size}")
    return scheme, activations


def serialize(rule: QuantRule, ignore: list[str], kv_format: str) -> dict[str, Any]:
    scheme = rule.scheme
    algorithms = {meaning: name for name, meaning in _ALGORITHMS.items()}
    group_size = {"group_size": scheme.block[1]} if scheme.block[1] else {}
    weights = {"dynamic": False, "num_bits": scheme.bits, "type": "float", **group_size}
    group: dict[str, Any] = {"targets": list(rule.targets), "weights": weights}
    if rule.activations != "none":
        group["input_activations"] = weights | {"dynamic": rule.activations == "dynamic"}
    config: dict[str, Any] = {
        "quant_method": NAME,
        "producer": {"name": "lowroll", "version": version("lowroll")},
        "quant_algo": algorithms[scheme.name, rule.activations],
        **group_size,
        "config_groups": {"group_0": group},
    }
    if kv_format == "fp8":
        config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    return config | {"ignore": ignore}


def sidecar_config(flat: dict[str, Any]) -> dict[str, Any]:
    """Restate a result of `serialize` as the contents of hf_quant_config.json."""
    quantization = {key: flat[key] for key in flat if key in ("quant_algo", "group_size")}
    quantization["kv_cache_quant_algo"] = "FP8" if "kv_cache_scheme" in flat else None
    quantization["exclude_modules"] = flat["ignore"]
    return {"producer": flat["producer"], "quantization": quantization}
