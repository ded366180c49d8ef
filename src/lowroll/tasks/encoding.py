"""Tokenizing the prompts from a file or the command line, before any weights are loaded."""

import sys
from collections.abc import Sequence
from typing import Any

from lowroll.checkpoint import load_tokenizer
from lowroll.engine.text import PromptTooLong, TextProcessor
from lowroll.planning import Model, family_of, read_config
from lowroll.tasks.readers.cells import TextOrChat
from lowroll.tasks.readers.prompts import Row


def as_chat(prompt: TextOrChat) -> list[dict[str, Any]]:
    """Make text a user's turn in a chat."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


class PromptEncoder:
    """A tokenizer of prompts that must leave room for `max_tokens` in the model's context.

    Text becomes a user's turn in the chat template, unless `raw` is set or the model has none.
    A model that the engine cannot run is refused, unless it `is_served` by another program.

    Attributes:
        context_length: the model's, or `max_length` if that is less.
    """

    def __init__(
        self,
        model: Model,
        max_tokens: int,
        raw: bool,
        is_served: bool = False,
        max_length: int | None = None,
    ) -> None:
        config = read_config(model)
        if not is_served:
            family_of(config)
        self._text = TextProcessor(load_tokenizer(model), config)
        self._max_tokens = max_tokens
        self.context_length = min(self._text.context_length, max_length or sys.maxsize)
        template = self._text.require_tokenizer("A text prompt").chat_template
        self._as_chat = bool(template) and not raw

    def encode(self, row: Row, number: int, count: int) -> list[int]:
        """Return the token ids of a prompt, which errors call the `number`th of `count`."""
        what = (f"{row.where}: " if row.where else "") + f"Prompt {number} of {count}"
        prompt = as_chat(row.prompt) if self._as_chat else row.prompt
        ids = self._text.encode(prompt, self._max_tokens, what, row.chat)
        if len(ids) + self._max_tokens > self.context_length:
            raise PromptTooLong(
                f"{what} is too long: its {len(ids):,} tokens and {self._max_tokens:,} new ones "
                f"exceed the max_length of {self.context_length:,}. Raise that."
            )
        return ids


def encode_prompts(
    model: Model, prompts: Sequence[Row | TextOrChat], max_tokens: int, raw: bool
) -> list[list[int]]:
    """Encode prompts that `max_tokens` will follow, or refuse the first that does not fit."""
    encoder = PromptEncoder(model, max_tokens, raw)
    rows = (prompt if isinstance(prompt, Row) else Row(prompt) for prompt in prompts)
    return [encoder.encode(row, number, len(prompts)) for number, row in enumerate(rows, start=1)]
