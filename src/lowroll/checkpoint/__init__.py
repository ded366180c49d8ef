"""A model's files."""

from lowroll.checkpoint.parts import Assembler, Part, parts_of
from lowroll.checkpoint.quantizing import as_planned
from lowroll.checkpoint.reader import Checkpoint
from lowroll.checkpoint.scales import Scales
from lowroll.checkpoint.tokenizer import end_tokens, load_tokenizer

__all__ = [
    "Assembler",
    "Checkpoint",
    "Part",
    "Scales",
    "as_planned",
    "end_tokens",
    "load_tokenizer",
    "parts_of",
]
