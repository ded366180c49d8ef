"""llm-compressor's dialect. Its NVFP4 global scales divide, for weights and inputs alike."""

import re
from typing import Any

from lowroll.checkpoint.dialects.declaration import (
    Declaration,
    Rule,
    Suffixes,
    ignore_lists,
    kv_format_of,
    named,
)
from lowroll.checkpoint.json_section import JsonSection
from lowroll.formats import E2M1, E8M0, FP32, Scheme

NAME = "compressed-tensors"
METHODS: tuple[str, ...] = ("compressed-tensors", "compressed_tensors")
WRITES: dict[str, tuple[str, ...]] = {
    "fp8_block": ("dynamic", "none"),
    "fp8_tensor": ("dynamic", "none", "static"),
    "fp8_channel": ("dynamic", "none", "static"),
    "nvfp4": ("none", "static"),
    "mxfp4": ("none", "dynamic"),
    "mxfp8": ("dynamic", "none"),
}
PACKED = Suffixes(".weight_packed", ".weight_scale", ".weight_global_scale", ".input_global_scale")
SPELLINGS: tuple[Suffixes, ...] = (Suffixes(), PACKED)
KEEPS_UNIT_AXIS = True
KV_SUFFIXES: tuple[str, ...] = (".k_scale", ".v_scale")
_STORAGE = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}


def suffixes(scheme: Scheme) -> Suffixes:
    return PACKED if scheme.element is E2M1 else Suffixes()


def parse(config: JsonSection) -> Declaration:
    if config.get("transform_config", dict):
        raise config.refuse("transform_config", "lowroll does not run rotated weights")
    config.section("sparsity_config").choice("format", ("dense",), "dense")
    groups = config.section("config_groups")
    rules = tuple(_rule(groups.section(name)) for name in groups.values)
    ignore = ignore_lists(config, "ignore")
    return Declaration(NAME, config.path, rules, ignore, kv_format_of(config))


def _rule(group: JsonSection) -> Rule:
    group.need("weights", dict)
    scheme = _scheme(group.section("weights"))
    for target in (targets := group.names("targets")):
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except re.error as error:
            raise group.refuse("targets", f"{target!r} is no pattern: {error}") from error
    return Rule(scheme, _activations(group.section("input_activations"), scheme), targets)


def _bits(arguments: JsonSection) -> int:
    arguments.choice("type", ("float",))
    if not arguments.get("symmetric", bool, True):
        raise arguments.refuse("symmetric", "lowroll reads no zero points")
    if (bits := arguments.need("num_bits", int)) not in (4, 8):
        raise arguments.refuse("num_bits", "lowroll reads floats of 4 or 8 bits")
    return bits


def _scheme(weights: JsonSection) -> Scheme:
    if _bits(weights) == 4:
        strategy = weights.choice("strategy", ("tensor_group", "group"))
        scheme = named("nvfp4" if strategy == "tensor_group" else "mxfp4")
    else:
        strategy = weights.choice("strategy", ("tensor", "channel", "block", "group"))
        if strategy == "block":
            return Scheme(block=weights.sides("block_structure"))
        scheme = named("mxfp8" if strategy == "group" else f"fp8_{strategy}")
    if (width := scheme.block[1]) and weights.need("group_size", int) != width:
        raise weights.refuse("group_size", f"{scheme.name} has groups of {width}")
    return scheme


def _activations(inputs: JsonSection, scheme: Scheme) -> str:
    if not inputs.values:
        return "none"
    if _bits(inputs) != scheme.element.bits:
        raise inputs.refuse("num_bits", f"lowroll rounds the inputs of {scheme.name} to its type")
    if inputs.values.get("dynamic") == "local" and scheme.has_global_scale:
        return "static"
    if inputs.get("dynamic", bool):
        return "dynamic"
    if not scheme.has_global_scale and scheme.block[1] is not None:
        raise inputs.refuse("dynamic", "weights in blocks take only dynamic activations")
    return "static"


def declare(rule: Rule, ignore: list[str], kv_format: str) -> dict[str, Any]:
    scheme, (rows, columns) = rule.scheme, rule.scheme.block
    weights = inputs = _FLOAT8 | {"num_bits": scheme.element.bits}
    dynamic: bool | str = rule.activations == "dynamic"
    if scheme.scale_type is not FP32:
        weights = inputs = weights | {
            "strategy": "group" if scheme.scale_type is E8M0 else "tensor_group",
            "group_size": columns,
            "scale_dtype": "torch.uint8" if scheme.scale_type is E8M0 else "torch.float8_e4m3fn",
        }
        dynamic = dynamic or "local"
    elif columns:
        weights = weights | {"strategy": "block", "block_structure": [rows, columns]}
        inputs = inputs | {"strategy": "group", "group_size": columns}
    else:
        weights = weights | {"strategy": "channel" if rows else "tensor"}
        # vLLM's experts take scales by token only beside weights with scales by channel.
        inputs = inputs | {"strategy": "token" if rows and dynamic else "tensor"}
    storage = _STORAGE.get(scheme.name, "float-quantized")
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


def mixed(configs: list[dict[str, Any]]) -> dict[str, Any]:
    """Several results of `declare`, whose rules name their targets, as one."""
    groups = {f"group_{i}": each["config_groups"]["group_0"] for i, each in enumerate(configs)}
    return configs[0] | {"format": "mixed-precision", "config_groups": groups}
