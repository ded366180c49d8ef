"""gpt-oss's dialect: only experts, in stacks [E, N, K/32, 16] with gate and up interleaved."""

from typing import Any

from lowroll.checkpoint.dialects.base import SCHEMES, QuantConfig, QuantRule, Suffixes
from lowroll.checkpoint.json_section import JsonSection

NAME = "mxfp4"
QUANT_METHODS: tuple[str, ...] = ("mxfp4",)
WRITES: dict[str, tuple[str, ...]] = {"mxfp4": ("none",)}
BLOCKS = Suffixes(codes="_blocks", scale="_scales")
READ_SUFFIXES: tuple[Suffixes, ...] = (BLOCKS,)
KEEPS_UNIT_AXIS = False
KV_SUFFIXES: tuple[str, ...] = ()


def suffixes(rule: QuantRule) -> Suffixes:
    return BLOCKS


def parse(config: JsonSection) -> QuantConfig:
    rule = QuantRule(SCHEMES["mxfp4"], "none")
    return QuantConfig(NAME, config, (rule,), config.string_lists("modules_to_not_convert"))


def serialize(rule: QuantRule, ignore: list[str], kv_format: str) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": ignore}
