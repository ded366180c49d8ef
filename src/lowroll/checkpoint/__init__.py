"""A model's files: reading them in any dialect, and writing them."""

from lowroll.checkpoint.reader import Checkpoint
from lowroll.checkpoint.tokenizer import end_tokens, load_tokenizer
