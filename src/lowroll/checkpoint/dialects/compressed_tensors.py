"""llm-compressor's dialect. Its NVFP4 global scales divide, for weights and inputs alike."""

import re
from typing import Any

from lowroll.checkpoint.dialects.base import SCHEMES, QuantConfig, QuantRule, Suffixes, kv_format_of
from lowroll.checkpoint.json_section import JsonSection
from lowroll.formats import FP32, Scheme
from lowroll.formats.scheme import integer_scheme

NAME = "compressed-tensors"
QUANT_METHODS: tuple[str, ...] = ("compressed-tensors", "compressed_tensors")
WRITES: dict[str, tuple[str, ...]] = {
    "fp8_block": ("dynamic", "none"),
    "fp8_tensor": ("dynamic", "none", "static"),
    "fp8_channel": ("dynamic", "none", "static"),
    "nvfp4": ("none", "static"),
    "mxfp4": ("none", "dynamic"),
    "mxfp8": ("dynamic", "none"),
}
PACKED = Suffixes(".weight_packed", ".weight_scale", ".weight_global_scale", ".input_global_scale")
READ_SUFFIXES: tuple[Suffixes, ...] = (Suffixes(), PACKED)
KEEPS_UNIT_AXIS = True
KV_SUFFIXES: tuple[str, ...] = (".k_scale", ".v_scale")
_STORAGE_FORMATS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}


def suffixes(scheme: Scheme) -> Suffixes:
    return PACKED if scheme.is_fp4 else Suffixes()


def parse(config: JsonSection) -> QuantConfig:
    if config.get("transform_config", dict):
        raise config.error("transform_config", "lowroll does not run rotated weights")
    config.section("sparsity_config").choice("format", ("dense",), "dense")
    groups = config.section("config_groups")
    rules = tuple(_parse_rule(groups.section(name)) for name in groups.values)
    return QuantConfig(NAME, config, rules, config.string_lists("ignore"), kv_format_of(config))


def _parse_rule(group: JsonSection) -> QuantRule:
    group.require("weights", dict)
    scheme = _parse_scheme(group.section("weights"))
    targets = group.strings("targets")
    for target in targets:
        try:
            if target.startswith("re:"):
                re.compile(target.removeprefix("re:"))
        except re.error as error:
            raise group.error("targets", f"{target!r} is no pattern: {error}") from error
    if scheme.is_int4 and group.get("input_activations", dict):
        raise group.error("input_activations", "lowroll reads INT4 only with unquantized inputs")
    activations = _parse_activations(group.section("input_activations"), scheme)
    return QuantRule(scheme, activations, targets)


def _check_symmetric(arguments: JsonSection) -> None:
    if not arguments.get("symmetric", bool, True):
        raise arguments.error("symmetric", "lowroll reads no zero points")


def _parse_int4(weights: JsonSection) -> Scheme:
    _check_symmetric(weights)
    if weights.require("num_bits", int) != 4:
        raise weights.error("num_bits", "lowroll reads integers of 4 bits")
    weights.choice("strategy", ("group",))
    size = weights.require("group_size", int)
    if not 0 < size < 2**31 or size % 8:
        raise weights.error("group_size", "it must be a positive multiple of 8")
    return integer_scheme(4, size, FP32)


def _parse_bits(arguments: JsonSection) -> int:
    arguments.choice("type", ("float",))
    _check_symmetric(arguments)
    if (bits := arguments.require("num_bits", int)) not in (4, 8):
        raise arguments.error("num_bits", "lowroll reads floats of 4 or 8 bits")
    return bits


def _parse_scheme(weights: JsonSection) -> Scheme:
    # The other orders leave the columns of a group side by side.
    if weights.values.get("actorder") not in (None, False, "weight", "static"):
        raise weights.error("actorder", "lowroll reads no reordered groups")
    if weights.choice("type", ("float", "int")) == "int":
        return _parse_int4(weights)
    if _parse_bits(weights) == 4:
        strategy = weights.choice("strategy", ("tensor_group", "group"))
        scheme = SCHEMES["nvfp4" if strategy == "tensor_group" else "mxfp4"]
    else:
        strategy = weights.choice("strategy", ("tensor", "channel", "block", "group"))
        if strategy == "block":
            return Scheme(block=weights.block_size("block_structure"))
        scheme = SCHEMES["mxfp8" if strategy == "group" else f"fp8_{strategy}"]
    if (size := scheme.block[1]) and weights.require("group_size", int) != size:
        raise weights.error("group_size", f"{scheme.name} has groups of {size}")
    return scheme


def _parse_activations(inputs: JsonSection, scheme: Scheme) -> str:
    if not inputs.values:
        return "none"
    if _parse_bits(inputs) != scheme.bits:
        raise inputs.error("num_bits", f"lowroll rounds the inputs of {scheme.name} to its type")
    if inputs.values.get("dynamic") == "local" and scheme.has_global_scale:
        return "static"
    if inputs.get("dynamic", bool):
        return "dynamic"
    if "static" not in scheme.activation_choices:
        raise inputs.error("dynamic", "weights in blocks take only dynamic activations")
    return "static"


def serialize(rule: QuantRule, ignore: list[str], kv_format: str) -> dict[str, Any]:
    scheme = rule.scheme
    weights = inputs = _FLOAT8 | {"num_bits": scheme.bits}
    dynamic: bool | str = rule.activations == "dynamic"
    if scheme.is_grouped:
        weights = inputs = weights | {
            "strategy": "group" if scheme.is_mx else "tensor_group",
            "group_size": scheme.block[1],
            "scale_dtype": "torch.uint8" if scheme.is_mx else "torch.float8_e4m3fn",
        }
        dynamic = dynamic or "local"  # a static global scale, with dynamic scales for groups
    elif scheme.is_block_fp8:
        weights = weights | {"strategy": "block", "block_structure": list(scheme.block)}
        inputs = inputs | {"strategy": "group", "group_size": scheme.block[1]}
    else:
        weights = weights | {"strategy": "channel" if scheme.is_per_channel else "tensor"}
        # vLLM's experts take scales by token only beside weights with scales by channel.
        inputs = inputs | {"strategy": "token" if scheme.is_per_channel and dynamic else "tensor"}
    storage = _STORAGE_FORMATS.get(scheme.name, "float-quantized")
    group = {
        "targets": list(rule.targets),
        "format": storage,
        "weights": weights,
        "input_activations": None if rule.activations == "none" else inputs | {"dynamic": dynamic},
    }
    return {
        "quant_method": NAME,
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": _FLOAT8 | {"strategy": "tensor"} if kv_format == "fp8" else None,
        "ignore": ignore,
    }


def merge_configs(configs: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge results of `serialize`, whose rules name their targets, for mixed precision."""
    groups = {f"group_{i}": config["config_groups"]["group_0"] for i, config in enumerate(configs)}
    return configs[0] | {"format": "mixed-precision", "config_groups": groups}
