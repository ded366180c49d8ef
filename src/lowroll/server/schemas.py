"""The bodies of requests. Whatever is not listed is refused, and null means the default."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lowroll.chat import ChatOptions
from lowroll.rollout import MAX_STOPS
from lowroll.server.refusals import Refusal
from lowroll.server.settings import MAX_MESSAGES, MAX_N, MAX_TOOLS

# Clients send these unasked. They are taken only at the value that changes nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "min_p": 0,
    "min_tokens": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "store": False,
    "tool_choice": "none",
    "tools": [],
}
Count = Annotated[int, Field(ge=0)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        neutral = {name: value for name, value in _NEUTRAL.items() if name not in cls.model_fields}
        given = {k: v for k, v in fields.items() if v is not None and v != neutral.get(k)}
        if cls.model_config.get("extra") == "forbid":  # an error for each would be costly
            known = cls.model_fields
            for name in [name for name in given if name not in known][1:]:
                del given[name]
        return given


class StreamOptions(Body):
    include_usage: bool = False


class TextPart(Body):
    type: Literal["text"]
    text: str


Content = str | Annotated[list[TextPart], Field(fail_fast=True)]


class Message(Body):
    role: str
    content: Content
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_unset=True)
        if isinstance(self.content, list):
            fields["content"] = "\n".join(part.text for part in self.content)
        return fields


class AnyMessage(Message):
    """A message with whatever else a template reads, such as `tool_calls`."""

    model_config = ConfigDict(extra="allow")
    content: Content = ""


class Templated(Body):
    """The options of the chat template."""

    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def options(self, messages: Sequence[Message], tools: list[Any] | None = None) -> ChatOptions:
        if self.add_generation_prompt == self.continue_final_message:
            raise Refusal(
                400,
                "add_generation_prompt must be false with continue_final_message, else true.",
                "add_generation_prompt",
            )
        if self.continue_final_message and messages and messages[-1].role != "assistant":
            raise Refusal(
                400,
                "continue_final_message needs a chat that ends with an assistant message.",
                "continue_final_message",
            )
        return ChatOptions(
            tools=tools,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )


class Generation(Body):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[str], Field(max_length=MAX_STOPS)] | str | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_routed_experts: bool = False
    return_weight_version: bool = False
    first_prompt_index: Annotated[int, Field(ge=0, lt=2**62)] = 0


class Completion(Generation):
    prompt: str | list[Any]
    max_tokens: Count = 16
    logprobs: Count | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        many = (
            isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        )
        return list(self.prompt) if many else [self.prompt]


class Chat(Generation, Templated):
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Count = 0


class Tokenization(Templated):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[AnyMessage], Field(max_length=MAX_MESSAGES, fail_fast=True)] | None = (
        None
    )
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] | None = None
