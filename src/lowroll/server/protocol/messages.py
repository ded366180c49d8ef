"""A chat's messages as OpenAI's clients send them, and the options of its template."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from lowroll.chat import ChatOptions
from lowroll.server.config import MAX_MESSAGES, MAX_TOOLS
from lowroll.server.errors import APIError
from lowroll.server.middleware import parse_json
from lowroll.server.protocol.base import OpenAIBaseModel

MESSAGE_LIMITS = Field(max_length=MAX_MESSAGES, fail_fast=True)


class TextPart(OpenAIBaseModel):
    """A part of a message's content. Only text is supported."""

    type: Literal["text"]
    text: str


class Message(OpenAIBaseModel):
    """A message with whatever a template reads, which is passed on as it is."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Return the fields that were given, with the content's parts joined."""
        fields = self.model_dump(exclude_unset=True)
        if isinstance(self.content, list):
            fields["content"] = "\n".join(part.text for part in self.content)
        return fields


class FunctionCall(OpenAIBaseModel):
    """The function that a call names. Clients add fields of their own, such as parsed arguments."""

    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: str | dict[str, Any] = ""

    def for_template(self) -> dict[str, Any]:
        """Return the call with its arguments as an object, which is how templates take them."""
        arguments: Any = self.arguments or {}
        if isinstance(arguments, str):
            try:
                arguments = parse_json(arguments)
            except ValueError:
                arguments = None
        if not isinstance(arguments, dict):
            message = f"The arguments of a call of {self.name!r:.100} are not a JSON object."
            raise APIError(400, message, "messages")
        return {"name": self.name, "arguments": arguments}


class ToolCall(OpenAIBaseModel):
    """A call in an earlier assistant message. One that was streamed still has its `index`."""

    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        identity = {} if self.id is None else {"id": self.id}
        return identity | {"type": self.type, "function": self.function.for_template()}


class ChatMessage(Message):
    """A message of a chat completion."""

    model_config = ConfigDict(extra="forbid")

    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Return the message as templates read it. They know reasoning by either of its names."""
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise APIError(
                400, f"A message of the role {self.role!r:.40} needs content.", "messages"
            )
        fields = {"role": self.role, "content": ""} | super().for_template()
        fields.pop("tool_calls", None)
        if self.tool_calls:
            fields["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if reasoning := self.reasoning or self.reasoning_content:
            fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return fields


class ChatTemplateFields(OpenAIBaseModel):
    """The fields of a request that go to the chat template."""

    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def chat_options(self, messages: Sequence[Message]) -> ChatOptions:
        """Return the template's options, unless they contradict each other or the messages."""
        if self.add_generation_prompt and self.continue_final_message:
            message = "add_generation_prompt must be false with continue_final_message."
            raise APIError(400, message, "add_generation_prompt")
        if self.continue_final_message and messages and messages[-1].role != "assistant":
            message = "continue_final_message needs a chat that ends with an assistant message."
            raise APIError(400, message, "continue_final_message")
        return ChatOptions(
            tools=self.tools,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )
