"""What stands in a prompt file's cell, as a prompt: text, or chat messages."""

import re
from typing import Any

from lowroll.errors import LowrollError
from lowroll.tasks.readers import literals
from lowroll.tasks.readers.limits import check_nesting

TextOrChat = str | list[dict[str, Any]]
Cell = tuple[str, Any]
"""Where a prompt stands in its file, and what stands there."""

_STARTS_AS_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_chat(value: Any) -> bool:
    """Whether a list is meant as one conversation. A later message may still be faulty."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and {"role", "content"} <= first.keys()


def without_nulls(value: Any) -> Any:
    """Undo Parquet's padding, which gives every object in a column every key."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _parsed_chat(text: str, where: str) -> Any:
    try:
        return literals.parse(text)
    except ValueError:
        raise LowrollError(
            f"{where}: the prompt starts as a list of messages but is not a whole one. Mend it, "
            "or, if it is meant as text, make it the content of a message."
        ) from None


def _messages(chat: list[Any], where: str, padded: bool) -> list[dict[str, Any]]:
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
        messages.append({k: without_nulls(v) for k, v in fields.items()} if padded else fields)
    return messages


def without_answer(prompt: TextOrChat) -> TextOrChat:
    """Drop the assistant's messages from the end of a chat, where a fine-tuning file has them."""
    while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    return prompt


def as_prompt(value: Any, where: str, padded: bool = False) -> TextOrChat:
    """Check a cell, and give it as text or as messages. `padded` is `Table.pads`."""
    if isinstance(value, str) and _STARTS_AS_CHAT.match(value):
        value = _parsed_chat(value, where)
    if is_chat(value):
        value = _messages(value, where, padded)
        contents = [message.get("content") for message in value]
    elif value is None or isinstance(value, str):
        contents = [value]
    else:
        raise LowrollError(
            f"{where}: a prompt is text, or a list of messages with a role and content, "
            f"not {value!r:.60}."
        )
    asked = contents[: len(without_answer(value))] if isinstance(value, list) else contents
    if all(map(is_blank, asked)):
        raise LowrollError(f"{where}: the prompt is empty. Fill it in, or delete it.")
    if any(isinstance(text, str) and _HALF_A_CHARACTER.search(text) for text in contents):
        raise LowrollError(
            f"{where}: the prompt holds half a character (a \\ud800 to \\udfff without its pair). "
            "Delete that half."
        )
    return value
