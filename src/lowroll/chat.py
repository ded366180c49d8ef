"""Chat prompts: how one is recognized, and the options of its template."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import isfunction, ismethod
from typing import Any

from lowroll.errors import LowrollError, short_message

Tool = Mapping[str, Any] | Callable[..., Any]
"""A JSON schema, or a function with type hints and a docstring, as transformers takes them."""

# These keywords steer `apply_chat_template` itself, as do all that begin with `return_`. Its
# `documents` only reach the template, so they count as a variable.
_RESERVED_KWARGS = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "conversations",
    "max_length",
    "messages",
    "padding",
    "sanitize_control_tokens",
    "self",
    "tokenize",
    "tokenizer_kwargs",
    "tools",
    "truncation",
}
_RESULT_ROLES = ("tool", "tool_response", "ipython", "function")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The arguments of `apply_chat_template` that a caller may set, under vLLM's names.

    Attributes:
        tools: the tools that the model may call. A function is replaced by its JSON schema.
        chat_template_kwargs: the template's own variables, such as `enable_thinking`.
        continue_final_message: continue a final assistant message, and begin no new one. A chat
            that ends with another role's message is answered as usual.
    """

    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if self.tools is not None:
            object.__setattr__(self, "tools", _tool_schemas(self.tools))
        if self.chat_template_kwargs is not None:
            _check_template_kwargs(self.chat_template_kwargs)
            object.__setattr__(self, "chat_template_kwargs", dict(self.chat_template_kwargs))
        if not isinstance(self.continue_final_message, bool):
            raise LowrollError(
                "continue_final_message must be true or false, "
                f"not {self.continue_final_message!r:.40}."
            )

    def document(self) -> dict[str, Any]:
        """Return the options that are set, named as in requests and in `generate`."""
        options = {
            "tools": self.tools,
            "chat_template_kwargs": self.chat_template_kwargs or None,
            "continue_final_message": self.continue_final_message or None,
        }
        return {name: value for name, value in options.items() if value is not None}

    def continues(self, messages: Sequence[Any]) -> bool:
        """Tell whether a chat's last message is continued, and warn if an assistant's is closed."""
        last = messages[-1]
        is_assistant = isinstance(last, Mapping) and last.get("role") == "assistant"
        if is_assistant and not self.continue_final_message:
            warnings.warn(
                "A chat ends with an assistant message, which is closed, and the model begins "
                "another. To have it continued, set continue_final_message.",
                stacklevel=1,
            )
        return is_assistant and self.continue_final_message


NO_OPTIONS = ChatOptions()


def is_chat(prompt: Any, *, strict: bool = False) -> bool:
    """Tell whether a prompt is a list of messages, by its first. A later one may still be faulty.

    In a file, a list of objects may also be a list of records. There `strict` tells them apart, by
    requiring a role and content.
    """
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and (not strict or {"role", "content"} <= first.keys())


def is_tool_result(message: Mapping[str, Any]) -> bool:
    """Tell whether a message holds a tool's output, under any of the roles that templates use."""
    return message["role"] in _RESULT_ROLES or "tool_call_id" in message


def _tool_schemas(tools: Any) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple):
        raise LowrollError(
            f"tools must be a list of JSON schemas or functions, not {type(tools).__name__}."
        )
    return [_tool_schema(tool, index) for index, tool in enumerate(tools)]


def _tool_schema(tool: Any, index: int) -> dict[str, Any]:
    if isinstance(tool, Mapping):
        return dict(tool)
    if not (isfunction(tool) or ismethod(tool)):
        raise LowrollError(
            f"Tool {index} is of type {type(tool).__name__}. A tool is a JSON schema, as a "
            "dictionary, or a function."
        )
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers' parsing errors have no narrower base
        raise LowrollError(
            f"The tool {tool.__name__} needs type hints and a Google-style docstring: "
            f"{short_message(error)}"
        ) from error


def _check_template_kwargs(given: Any) -> None:
    """Refuse anything but a mapping of the template's own variables."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise LowrollError(
            f"chat_template_kwargs must be a dictionary of names and values, not {given!r:.60}."
        )
    for name in given:
        if name in _RESERVED_KWARGS or name.startswith("return_"):
            is_option = name in ("tools", "continue_final_message")
            raise LowrollError(
                f"chat_template_kwargs holds {name!r:.60}, which is an argument of "
                "apply_chat_template and no variable of a template. "
                + ("Give it as an option of its own." if is_option else "Leave it out.")
            )
