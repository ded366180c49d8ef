"""llm-compressor's dialect. Its NVFP4 global scales divide, for weights and inputs alike."""

import re
from typing import Any

from lowroll.checkpoint.dialects.base import SCHEMES, QuantConfig, QuantRule, Suffixes, kv_format_of
from lowroll.checkpoint.json_section import JsonSection
from lowroll.formats import BF16, FP32, Scheme
from lowroll.formats.scheme import INT8_INPUTS, integer_scheme

NAME = "compressed-tensors"
QUANT_METHODS: tuple[str, ...] = ("compressed-tensors", "compressed_tensors")
WRITES: dict[str, tuple[str, ...]] = {
    "fp8_block": ("dynamic", "none"),
    "fp8_tensor": ("dynamic", "none", "static"),
    "fp8_channel": ("dynamic", "none", "static"),
    "nvfp4": ("none", "static"),
    "mxfp4": ("none", "dynamic"),
    "mxfp8": ("dynamic", "none"),
    "int8": ("dynamic", "none"),
    "int8_channel": ("dynamic", "none", "static"),
    "int4": ("none", "int8"),
}
PACKED = Suffixes(".weight_packed", ".weight_scale", ".weight_global_scale", ".input_global_scale")
SHAPE_SUFFIX = ".weight_shape"
"""The suffix of the tensor that holds the shape of a weight whose integers are packed."""
READ_SUFFIXES: tuple[Suffixes, ...] = (Suffixes(), PACKED)
KEEPS_UNIT_AXIS = True
KV_SUFFIXES: tuple[str, ...] = (".k_scale", ".v_scale")
_STORAGE_FORMATS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}


def packs_integers(scheme: Scheme, activations: str) -> bool:
    """Say whether codes are written in int32s. Servers take plain int8 only for W8A8 by channel."""
    is_w8a8 = scheme.is_int8 and scheme.is_per_channel and activations != "none"
    return scheme.is_integer and not is_w8a8


def storage_format(rule: QuantRule) -> str:
    """Name the way in which a rule's codes are written, as the key `format` does."""
    if packs_integers(rule.scheme, rule.activations):
        return "pack-quantized"
    usual = "int-quantized" if rule.scheme.is_integer else "float-quantized"
    return _STORAGE_FORMATS.get(rule.scheme.name, usual)


def suffixes(rule: QuantRule) -> Suffixes:
    return PACKED if storage_format(rule).endswith("pack-quantized") else Suffixes()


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
    activations = _parse_activations(group.section("input_activations"), scheme)
    return QuantRule(scheme, activations, targets)


def _parse_integers(weights: JsonSection) -> Scheme:
    """Parse a scheme of integers. Groups are taken to have BF16 scales until a header is seen."""
    bits = _parse_bits(weights, "int")
    if weights.choice("strategy", ("group", "channel")) == "channel":
        return integer_scheme(bits, None, FP32)
    size = weights.require("group_size", int)
    if not 0 < size < 2**31 or size % 8:
        raise weights.error("group_size", "it must be a positive multiple of 8")
    return integer_scheme(bits, size, BF16)


def _parse_bits(arguments: JsonSection, number_type: str) -> int:
    arguments.choice("type", (number_type,))
    if not arguments.get("symmetric", bool, True):
        raise arguments.error("symmetric", "lowroll reads no zero points")
    if (bits := arguments.require("num_bits", int)) not in (4, 8):
        raise arguments.error("num_bits", "lowroll reads codes of 4 or 8 bits")
    return bits


def _parse_scheme(weights: JsonSection) -> Scheme:
    # The other orders leave the columns of a group side by side.
    if weights.values.get("actorder") not in (None, False, "weight", "static"):
        raise weights.error("actorder", "lowroll reads no reordered groups")
    if weights.choice("type", ("float", "int")) == "int":
        return _parse_integers(weights)
    if _parse_bits(weights, "float") == 4:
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
    bits = 8 if scheme.is_integer else scheme.bits
    if _parse_bits(inputs, _number_type(scheme)) != bits:
        raise inputs.error("num_bits", f"lowroll rounds the inputs of {scheme.name} to {bits} bits")
    if inputs.values.get("dynamic") == "local" and scheme.has_global_scale:
        return "static"
    if inputs.get("dynamic", bool):
        return "int8" if scheme.is_int4 else "dynamic"
    if "static" not in scheme.activation_choices:
        raise inputs.error("dynamic", f"{scheme.name} takes no static activations")
    return "static"


def _number_type(scheme: Scheme) -> str:
    return "int" if scheme.is_integer else "float"


def serialize(rule: QuantRule, ignore: list[str], kv_format: str) -> dict[str, Any]:
    scheme = rule.scheme
    weights = inputs = _FLOAT8 | {"num_bits": scheme.bits, "type": _number_type(scheme)}
    dynamic: bool | str = rule.activations != "static"
    if scheme.is_grouped and scheme.is_integer:
        weights = weights | {"strategy": "group", "group_size": scheme.block[1]}
        inputs = weights | {"num_bits": 8, "group_size": INT8_INPUTS.block[1]}
    elif scheme.is_grouped:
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
        strategy = "token" if scheme.is_per_channel and dynamic else "tensor"
        inputs = inputs | {"num_bits": 8, "strategy": strategy}
    storage = storage_format(rule)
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
    # SGLang loads packed experts only if the whole checkpoint is declared packed.
    is_packed = all(config["format"] == "pack-quantized" for config in configs)
    storage = "pack-quantized" if is_packed else "mixed-precision"
    return configs[0] | {"format": storage, "config_groups": groups}
