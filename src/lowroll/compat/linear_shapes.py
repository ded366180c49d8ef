"""The matrices that servers see in a linear layer, which a checkpoint may hold as one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from lowroll.compat.shape_rules import ModuleShape
from lowroll.planning.modules import ServedModule, TensorSplit

Settings = Mapping[int | None, Mapping[str, int]]
"""A configuration's integers: those of each layer that has its own, and under None the rest."""


def integer_settings(config: PreTrainedConfig) -> Settings:
    """Read a configuration's integers, under each of their names."""

    def integers(values: Mapping[str, Any]) -> dict[str, int]:
        aliases = {alias: values.get(key) for alias, key in config.attribute_map.items()}
        return {key: value for key, value in {**values, **aliases}.items() if type(value) is int}

    values = config.to_dict()
    by_layer = values.get("per_layer_config") or {}
    return {None: integers(values)} | {
        int(i): integers(values | own) for i, own in by_layer.items()
    }


def linear_shape(module: ServedModule, settings: Settings) -> ModuleShape:
    """Describe a linear layer for the rules, with the rows of each matrix in it."""
    layer = re.search(r"\.(\d+)\.", module.name)
    own = settings.get(int(layer[1]) if layer else None, settings[None])
    first = module.entries[0]
    rows = tuple(entry.part_shape[1] for entry in module.entries for _ in range(entry.parts))
    shape = ModuleShape(
        module.leaf, module.split, rows, first.part_shape[2], first.scheme, module.mixed
    )
    if shape.split is TensorSplit.HEADS:
        return _attention(shape, own)
    if module.name.endswith((".mixer.in_proj", ".mamba.in_proj")):
        return _mamba(shape, own)
    if module.name.endswith(".conv.in_proj"):  # two gates, and the convolution's input
        return replace(shape, split=TensorSplit.ROWS, rows=_divide(rows, 1, 1, 1))
    if shape.name in ("gate_up_proj", "input_linear"):
        return replace(shape, rows=_divide(rows, 1, 1))
    if shape.name in ("in_proj_qkvz", "in_proj_ba"):
        return _linear_attention(shape, own)
    return shape


def _divide(rows: tuple[int, ...], *ratios: int) -> tuple[int, ...]:
    """Divide a matrix that is fused on disk already in these ratios. Leave several as they are."""
    return tuple(rows[0] * ratio // sum(ratios) for ratio in ratios) if len(rows) == 1 else rows


def _attention(shape: ModuleShape, settings: Mapping[str, int]) -> ModuleShape:
    heads = settings.get("num_attention_heads") or 1
    kv_heads = settings.get("num_key_value_heads") or heads
    is_qkv = shape.name in ("qkv_proj", "wqkv")
    rows = _divide(shape.rows, heads, kv_heads, kv_heads) if is_qkv else shape.rows
    return replace(shape, rows=rows, heads=(heads, *[kv_heads] * (len(rows) - 1)))


def _mamba(shape: ModuleShape, settings: Mapping[str, int]) -> ModuleShape:
    """Divide Mamba-2's projection into the gate, the input, B, C and a step for each head."""
    heads = settings.get("mamba_num_heads") or settings.get("mamba_n_heads")
    groups = settings.get("n_groups") or settings.get("mamba_n_groups")
    state = settings.get("ssm_state_size") or settings.get("mamba_d_state")
    if not (heads and groups and state):
        return shape
    inner = (shape.rows[0] - heads) // 2 - groups * state
    rows = (inner, inner, groups * state, groups * state, heads)
    counts = (heads, heads, groups, groups, heads)
    return replace(shape, split=TensorSplit.HEADS, rows=rows, heads=counts)


def _linear_attention(shape: ModuleShape, settings: Mapping[str, int]) -> ModuleShape:
    """Divide a gated delta rule's projections. vLLM leaves those that are fused on disk whole."""
    rows = _divide(shape.rows, 1, 1)
    if shape.name == "in_proj_qkvz":
        values = settings.get("linear_num_value_heads", 0) * settings.get(
            "linear_value_head_dim", 0
        )
        keys = sum(shape.rows) // 2 - values
        rows = (keys, keys, values, values) if values else shape.rows
    return replace(shape, rows=rows, whole_in_vllm=len(shape.rows) == 1)
