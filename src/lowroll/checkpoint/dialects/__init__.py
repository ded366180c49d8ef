"""The ways in which checkpoints describe and name their quantized weights: one module each."""

from lowroll.checkpoint.dialects.declaration import Declaration, Dialect, Rule, Suffixes
from lowroll.checkpoint.dialects.selection import CONFIG_KEYS, DIALECTS, divides, read_declaration
