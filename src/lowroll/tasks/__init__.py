"""Prompts: the built-in ones, and the user's files."""

from lowroll.tasks.builtin import BUILT_IN_PROMPTS
from lowroll.tasks.encoding import encode_prompts
from lowroll.tasks.readers.prompts import Row, TextOrChat, read_prompts, read_rows
