"""Tools and reasoning in a chat: how its history is written, and whether its reply is parsed."""

from functools import cached_property
from typing import Any

from lowroll.conversation import ResponseFormat
from lowroll.engine.text import TextProcessor
from lowroll.errors import LowrollError
from lowroll.server.protocol import ChatCompletionRequest


class ToolUse:
    """Decides what a chat needs of the model's `ResponseFormat`. A plain chat needs nothing.

    With `splits_reasoning`, every reply is parsed.
    """

    def __init__(self, text: TextProcessor, splits_reasoning: bool) -> None:
        self._text = text
        self._splits_reasoning = splits_reasoning
        if splits_reasoning and not self._format.has_reasoning:
            raise LowrollError(
                "This model's chat template shows no reasoning. Leave out --enable-reasoning, or "
                "describe the reasoning in its tokenizer's response_template."
            )

    @cached_property
    def _format(self) -> ResponseFormat:
        return ResponseFormat(self._text.require_tokenizer("A chat"))

    def history(self, body: ChatCompletionRequest) -> list[dict[str, Any]]:
        """Return the messages in the template's own form, unless it would drop their tools."""
        messages = [message.for_template() for message in body.messages]
        has_tools = body.tools or any("tool_calls" in message for message in messages)
        if body.callable_tools or (has_tools and not self._format.template.tools_prompt):
            self._format.require_tools()
        if not has_tools and not any("reasoning" in message for message in messages):
            return messages
        return list(map(self._adapt, messages))

    def _adapt(self, message: dict[str, Any]) -> dict[str, Any]:
        """Adapt a message. A result that becomes a user's message is still marked as a result."""
        adapted = self._format.adapt(message)
        if (message["role"], adapted["role"]) == ("tool", "user"):
            adapted.setdefault("tool_call_id", None)
        return adapted

    def reply_format(self, body: ChatCompletionRequest) -> ResponseFormat | None:
        """Return the format in which a reply is parsed, or None if all its text is content."""
        asks = self._splits_reasoning or body.include_reasoning is not None
        is_parsed = body.callable_tools or (asks and self._format.has_reasoning)
        return self._format if is_parsed else None
