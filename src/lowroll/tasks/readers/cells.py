"""Turning a cell of a prompt file into a prompt: text, or chat messages."""

import re
from typing import Any

from lowroll.chat import is_chat
from lowroll.errors import LowrollError
from lowroll.tasks.readers import literals
from lowroll.tasks.readers.limits import check_nesting

TextOrChat = str | list[dict[str, Any]]

_STARTS_AS_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def drop_nulls(value: Any) -> Any:
    """Undo Parquet's padding, which gives every object in a column every key."""
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    return list(map(drop_nulls, value)) if isinstance(value, list) else value


def drop_final_answer(prompt: TextOrChat) -> TextOrChat:
    """Drop the assistant's messages from the end of a chat, where a fine-tuning file has them."""
    while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    return prompt


def parse_prompt(cell: Any, where: str, is_padded: bool) -> TextOrChat:
    """Check a cell, and return it as text or as messages. `is_padded` is its table's."""
    if isinstance(cell, str) and _STARTS_AS_CHAT.match(cell):
        try:
            cell = literals.parse(cell)
        except ValueError:
            raise LowrollError(
                f"{where}: the prompt starts as a list of messages but is not a whole one. Mend "
                "it, or, if it is meant as text, make it the content of a message."
            ) from None
    if is_chat(cell, strict=True):
        cell = _parse_messages(cell, where, is_padded)
        contents = [message.get("content") for message in cell]
        question = contents[: len(drop_final_answer(cell))]
    elif cell is None or isinstance(cell, str):
        contents = question = [cell]
    else:
        raise LowrollError(
            f"{where}: a prompt is text, or a list of messages with a role and content, "
            f"not {cell!r:.60}."
        )
    if all(map(is_blank, question)):
        raise LowrollError(f"{where}: the prompt is empty. Fill it in, or delete it.")
    if any(isinstance(text, str) and _LONE_SURROGATE.search(text) for text in contents):
        raise LowrollError(
            f"{where}: the prompt holds half a character (a \\ud800 to \\udfff without its pair). "
            "Delete that half."
        )
    return cell


def _parse_messages(chat: list[Any], where: str, is_padded: bool) -> list[dict[str, Any]]:
    check_nesting(chat, where)
    messages = []
    for number, message in enumerate(chat, start=1):
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise LowrollError(f"{where}: message {number} needs a role and content, both as text.")
        # Chat templates ask which fields are there, and any file may have come from Parquet.
        fields = {k: v for k, v in message.items() if v is not None or k == "content"}
        messages.append({k: drop_nulls(v) for k, v in fields.items()} if is_padded else fields)
    return messages
