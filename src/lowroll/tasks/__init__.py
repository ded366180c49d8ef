"""Prompts: the built-in ones, and the user's files."""

from lowroll.tasks.builtin import BUILT_IN_PROMPTS
from lowroll.tasks.encoding import encode_prompts
from lowroll.tasks.prompts import TextOrChat, read_prompts

__all__ = ["BUILT_IN_PROMPTS", "TextOrChat", "encode_prompts", "read_prompts"]
