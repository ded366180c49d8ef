"""gpt-oss's dialect: only experts, in stacks [E, N, K/32, 16] with gate and up interleaved."""

from typing import Any

from lowroll.checkpoint.dialects.declaration import (
    Declaration,
    Rule,
    Suffixes,
    ignore_lists,
    named,
)
from lowroll.checkpoint.json_section import JsonSection
from lowroll.formats import Scheme

NAME = "mxfp4"
METHODS: tuple[str, ...] = ("mxfp4",)
WRITES: dict[str, tuple[str, ...]] = {"mxfp4": ("none",)}
BLOCKS = Suffixes(codes="_blocks", scale="_scales")
SPELLINGS: tuple[Suffixes, ...] = (BLOCKS,)
KEEPS_UNIT_AXIS = False
KV_SUFFIXES: tuple[str, ...] = ()


def suffixes(scheme: Scheme) -> Suffixes:
    return BLOCKS


def parse(config: JsonSection) -> Declaration:
    ignore = ignore_lists(config, "modules_to_not_convert")
    return Declaration(NAME, config.path, (Rule(named("mxfp4"), "none"),), ignore)


def declare(rule: Rule, ignore: list[str], kv_format: str) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": ignore}
