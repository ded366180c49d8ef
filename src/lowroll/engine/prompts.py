"""Listing the prompts in whatever a caller passes: an iterable, or a tokenizer's output."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lowroll.chat import NO_OPTIONS, ChatOptions, is_chat
from lowroll.errors import LowrollError, short_list
from lowroll.rollout import as_iterable

# These are all the keys that a tokenizer may return. A processor adds images and sounds, which
# would be lost.
_TOKENIZER_KEYS = {
    "assistant_masks",
    "attention_mask",
    "input_ids",
    "length",
    "offset_mapping",
    "special_tokens_mask",
    "token_type_ids",
}


def list_prompts(given: Any, chat: ChatOptions = NO_OPTIONS) -> list[Any]:
    """List the prompts in an iterable, a lone string or a tokenizer's output.

    A mapping or a table is refused, because iterating over it gives its keys. The prompts
    themselves are checked when they are encoded.
    """
    if isinstance(given, Mapping) and "input_ids" in given:
        prompts = _unpadded(given)
    elif isinstance(given, Mapping) or hasattr(given, "columns"):
        raise LowrollError(
            f"The prompts are a {type(given).__name__}, which has keys or columns. Pass a list, "
            "such as the one that holds the texts."
        )
    else:
        prompts = list(as_iterable(given))
    if prompts and (options := list(chat.document())) and not any(map(is_chat, prompts)):
        warnings.warn(
            f"No prompt is a list of chat messages, so {short_list(options)} changes nothing.",
            stacklevel=1,
        )
    return prompts


def to_list(value: Any) -> Any:
    """Turn a tensor or an array into a list, and leave anything else as it is."""
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def _unpadded(encoding: Mapping[Any, Any]) -> list[list[Any]]:
    """Return the rows of a tokenizer's output, without their padding."""
    if others := [repr(key) for key in encoding if key not in _TOKENIZER_KEYS]:
        raise LowrollError(
            f"The prompts hold {short_list(others)} beside input_ids, and lowroll samples from "
            "tokens alone. Pass a list of texts, chats or token ids."
        )
    rows = _rows(encoding, "input_ids")
    if encoding.get("attention_mask") is None:
        return [list(row) for row in rows]
    masks = _rows(encoding, "attention_mask")
    if list(map(len, masks)) != list(map(len, rows)):
        raise LowrollError("The prompts' attention_mask does not have the shape of input_ids.")
    return [
        [token for token, attended in zip(row, mask, strict=True) if attended]
        for row, mask in zip(rows, masks, strict=True)
    ]


def _rows(encoding: Mapping[Any, Any], key: str) -> list[Sequence[Any]]:
    """Return a row for each text. A tokenizer that was given a lone text returns a bare row."""
    if not isinstance(items := to_list(encoding[key]), list | tuple):
        raise LowrollError(f"The prompts' {key} must be a list, not {type(items).__name__}.")
    rows = list(map(to_list, items))
    return rows if all(isinstance(row, list | tuple) for row in rows) else [rows]
