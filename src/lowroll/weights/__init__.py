"""The weight stream: named tensors become shards of a plan's entries, and are quantized."""

from lowroll.weights.policy import Policy, named_tensors
from lowroll.weights.quantizing import as_planned
from lowroll.weights.scales import Scales
from lowroll.weights.shards import Assembler, Part, parts_of

__all__ = ["Assembler", "Part", "Policy", "Scales", "as_planned", "named_tensors", "parts_of"]
