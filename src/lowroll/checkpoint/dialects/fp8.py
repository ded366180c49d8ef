"""DeepSeek's dialect. Its `weight_scale_inv` multiplies, despite the name."""

from dataclasses import replace
from typing import Any

from lowroll.checkpoint.dialects.base import SCHEMES, QuantConfig, QuantRule, Suffixes, kv_format_of
from lowroll.checkpoint.json_section import JsonSection
from lowroll.formats import Scheme

NAME = "fp8"
QUANT_METHODS: tuple[str, ...] = ("fp8", "mxfp8")
WRITES: dict[str, tuple[str, ...]] = {
    "fp8_block": ("dynamic",),
    "fp8_block_ue8m0": ("dynamic",),
    "fp8_tensor": ("dynamic", "static"),
    "mxfp8": ("dynamic",),
}
_BLOCKWISE = Suffixes(scale=".weight_scale_inv")
READ_SUFFIXES: tuple[Suffixes, ...] = (
    _BLOCKWISE,
    Suffixes(),
    Suffixes(scale=".scale", input_scale=".activation_scale"),
    Suffixes(codes="", scale="_scale_inv", input_scale="_activation_scale"),  # stacked experts
)
KEEPS_UNIT_AXIS = False
KV_SUFFIXES: tuple[str, ...] = (".k_scale", ".v_scale")
EXPERT_DTYPE = "expert_dtype"
"""The key by which DeepSeek-V4 declares its routed experts `fp4`, which is MXFP4, or `fp8`."""
_FP4_EXPERTS = QuantRule(SCHEMES["mxfp4"], "none", (r"re:.*\.experts\.",))
_IGNORE_KEYS = ("ignored_layers", "modules_to_not_convert")


def suffixes(rule: QuantRule) -> Suffixes:
    if rule.scheme.is_fp4:
        return Suffixes(scale=".scale")
    return Suffixes() if rule.scheme.is_per_tensor else _BLOCKWISE


def parse(config: JsonSection) -> QuantConfig:
    config.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    config.choice("store_dtype", ("fp8",), "fp8")
    if config.get("moe_quant_algo", str):
        raise config.error("moe_quant_algo", "lowroll reads this dialect's experts in FP8 or MXFP4")
    if config.choice("quant_method", QUANT_METHODS) == "mxfp8":
        scheme = SCHEMES["mxfp8"]
    elif config.get("weight_block_size", list) is None:
        scheme = SCHEMES["fp8_tensor"]
    else:
        is_ue8m0 = config.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
        block = config.block_size("weight_block_size")
        scheme = Scheme(block=block, scale_rule="ue8m0" if is_ue8m0 else "amax/448")
    activations = config.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    if activations == "static" and not scheme.is_per_tensor:
        raise config.error("activation_scheme", "weights in blocks take only dynamic activations")
    rules = (QuantRule(scheme, activations),)
    ignore = config.string_lists(*_IGNORE_KEYS)
    return with_expert_dtype(QuantConfig(NAME, config, rules, ignore, kv_format_of(config)), config)


def with_expert_dtype(config: QuantConfig, section: JsonSection) -> QuantConfig:
    """Add any format that a section of config.json declares for the routed experts."""
    is_fp4 = section.choice(EXPERT_DTYPE, ("fp8", "fp4"), "fp8") == "fp4"
    return with_fp4_experts(config) if is_fp4 else config


def with_fp4_experts(config: QuantConfig) -> QuantConfig:
    """Give the routed experts MXFP4, whatever the rest has."""
    return replace(config, rules=(config.rules[0], _FP4_EXPERTS))


def serialize(rule: QuantRule, ignore: list[str], kv_format: str) -> dict[str, Any]:
    scheme = rule.scheme
    config: dict[str, Any] = {
        "quant_method": "mxfp8" if scheme.is_mx else "fp8",
        "fmt": "e4m3",
        "activation_scheme": rule.activations,
        # Left out, this would mean 128 by 128 to transformers.
        "weight_block_size": None if scheme.is_per_tensor else list(scheme.block),
    }
    if scheme.scale_rule == "ue8m0":
        config["scale_fmt"] = "ue8m0"
    if kv_format == "fp8":
        config["kv_cache_scheme"] = "static"
    # vLLM and SGLang prefer the first key, transformers the second.
    return config | dict.fromkeys(_IGNORE_KEYS, ignore)
