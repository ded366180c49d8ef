"""How many positions a model takes."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig


def context_length(whole: PreTrainedConfig) -> int:
    """Give `max_position_embeddings`, or as far as YaRN or linear rotary scaling extends it.

    Where layers differ in their scaling, the one that reaches least decides.
    """
    config = whole.get_text_config()
    stated: int = config.max_position_embeddings
    rotary = getattr(config, "rope_parameters", None) or {}
    kinds = [rotary] if "rope_type" in rotary else filter(None, rotary.values())
    return max(stated, min((_reach(each, stated) for each in kinds), default=stated))


def _reach(rotary: Mapping[str, Any], stated: int) -> int:
    factor: Any = rotary.get("factor")
    is_scaled = isinstance(factor, int | float) and math.isfinite(factor)
    if not is_scaled or rotary["rope_type"] not in ("yarn", "linear"):
        return stated
    return int((rotary.get("original_max_position_embeddings") or stated) * factor)
