"""A model's files."""

from lowroll.checkpoint.reader import Checkpoint
from lowroll.checkpoint.tokenizer import end_tokens, load_tokenizer

__all__ = ["Checkpoint", "end_tokens", "load_tokenizer"]
