"""What stands in a prompt file's cell, as a prompt: text, or chat messages."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from lowroll.errors import LowrollError
from lowroll.tasks.limits import check_nesting

TextOrChat = str | list[dict[str, Any]]
Cell = tuple[str, Any]
"""Where a prompt stands in its file, and what stands there."""

_STARTS_AS_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?)|\}\s+\{""")
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_chat(value: Any) -> bool:
    """Whether a list is meant as one conversation. A later message may still be faulty."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and {"role", "content"} <= first.keys()


def _parsed_chat(text: str, where: str) -> Any:
    """A table holds a chat as JSON, or as Python prints it, or as NumPy does: without commas."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or "}, {", text))
    raise LowrollError(
        f"{where}: the prompt starts as a list of messages but is not a whole one. Mend it, or, "
        "if it is meant as text, make it the content of a message."
    )


def _messages(chat: list[Any], where: str) -> list[dict[str, Any]]:
    check_nesting(chat, where)
    messages = []
    for number, message in enumerate(chat, start=1):
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise LowrollError(f"{where}: message {number} needs a role and content, both as text.")
        # Parquet gives every message every field, and chat templates ask which ones are there.
        messages.append({k: v for k, v in message.items() if v is not None or k == "content"})
    while messages and messages[-1]["role"] == "assistant":  # a fine-tuning file's answer
        messages.pop()
    return messages


def as_prompt(value: Any, where: str) -> TextOrChat:
    if isinstance(value, str) and _STARTS_AS_CHAT.match(value):
        value = _parsed_chat(value, where)
    if is_chat(value):
        value = _messages(value, where)
        contents = [message.get("content") for message in value]
    elif value is None or isinstance(value, str):
        contents = [value]
    else:
        raise LowrollError(
            f"{where}: a prompt is text, or a list of messages with a role and content, "
            f"not {value!r:.60}."
        )
    if all(map(is_blank, contents)):
        raise LowrollError(f"{where}: the prompt is empty. Fill it in, or delete it.")
    if any(isinstance(text, str) and _HALF_A_CHARACTER.search(text) for text in contents):
        raise LowrollError(
            f"{where}: the prompt holds half a character (a \\ud800 to \\udfff without its pair). "
            "Delete that half."
        )
    return value
