"""Tokenizing a chat so that only its template can write control tokens."""

import re
import uuid
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from lowroll.errors import LowrollError

# Letters and digits pass through a template's filters unchanged, and no message can guess these.
_KEY = uuid.uuid4().hex
_PLACEHOLDER = re.compile(rf"{_KEY}(\d*)x")  # without an id, it only keeps two texts apart


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that its chat template writes.

    Pass a message through `hide` before it is rendered, and the rendered text through `encode`. A
    control token that the message spells out is then encoded as ordinary text.

    Attributes:
        ids: the id of each control token, by its spelling.
        pattern: a regular expression that matches any of them, as its only group.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        source, special = template_source(tokenizer), set(tokenizer.all_special_ids)
        self.ids: dict[str, int] = {
            token.content: id
            for id, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or id in special
            or (token.content in source and not token.content.isspace())
        }
        self._spellings = {id: spelling for spelling, id in self.ids.items()}
        self.pattern = re.compile(f"({any_of(self.ids)})")

    def hide(self, value: Any) -> Any:
        """Copy a message, or any part of one, with a placeholder for each control token in it."""
        if isinstance(value, str):
            return self.pattern.sub(lambda match: f"{_KEY}{self.ids[match[0]]}x", value)
        if isinstance(value, Mapping):
            hidden = {self.hide(key): self.hide(item) for key, item in value.items()}
            if isinstance(hidden.get("text"), str):
                hidden["text"] = self._kept_apart(hidden["text"])
            return hidden
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def encode(self, text: str, *, follows: int | None = None) -> list[int]:
        """Tokenize a rendered chat, or a later part of one, which `follows` a token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LowrollError(f"A message is not valid Unicode: {error.reason}.") from error
        # Some tokenizers put a space before a text's first word, so a later part gets a lead.
        lead = "" if follows is None else self._spellings.get(follows, next(iter(self.ids), ""))
        pieces = [lead, *self.pattern.split(text), ""]
        ids = []
        for before, piece, after in zip(pieces[:-1:2], pieces[1::2], pieces[2::2], strict=True):
            shown = _PLACEHOLDER.sub(
                lambda match: self._spellings.get(int(match[1] or -1), ""), piece
            )
            ids += self._encode_between(before, shown, after) if shown else []
            ids += [self.ids[after]] if after else []
        return ids

    def _kept_apart(self, part: str) -> str:
        """Keep the next part of a message's content from completing a token that this begins."""
        text = part.rstrip()
        begins_token = text.endswith(self._beginnings)
        return f"{text}{_KEY}x{part[len(text) :]}" if begins_token else part

    @cached_property
    def _beginnings(self) -> tuple[str, ...]:
        return tuple({token[:length] for token in self.ids for length in range(1, len(token))})

    def _encode_between(self, before: str, text: str, after: str) -> list[int]:
        """Tokenize the text between two control tokens, which may absorb its whitespace."""
        ids = self._tokenizer.encode(before + text + after, add_special_tokens=False, verbose=False)
        ids = ids[bool(before) : len(ids) - bool(after)]
        if self._spellings.keys().isdisjoint(ids):
            return ids
        # A vocabulary may also reach a control token by its merges. That one is spelled out.
        return [
            part
            for id in self._encode_plain(text)
            for part in (self._spell(id) if id in self._spellings else [id])
        ]

    def _spell(self, id: int) -> list[int]:
        return [part for character in self._spellings[id] for part in self._encode_plain(character)]

    def _encode_plain(self, text: str) -> list[int]:
        """Tokenize text from the middle of a chat, and match no added token in it."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return self._plain_tokenizer.encode(_KEY + text).ids[1:]

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        """The tokenizer with only a lead as an added token. It shares the vocabulary's memory."""
        backend = self._tokenizer.backend_tokenizer
        plain = Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        plain.add_special_tokens([_KEY])
        return plain


def template_source(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the text of a tokenizer's chat template, or of all of them if it has several."""
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, Mapping) else template


def any_of(literals: Iterable[str]) -> str:
    """Write a regular expression that matches the longest of these strings, and else nothing."""
    return "|".join(map(re.escape, sorted(literals, key=len, reverse=True))) or "(?!)"
