"""The conventions for declaring and naming quantized weights in a checkpoint, a module for each."""

from lowroll.checkpoint.dialects.base import Dialect, QuantConfig, QuantRule, Suffixes
from lowroll.checkpoint.dialects.registry import (
    CONFIG_KEYS,
    DIALECTS,
    complete_quant_config,
    is_divisor,
    read_quant_config,
)
