"""The bodies of requests. Whatever is not listed is refused, and null means the default."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from lowroll.chat import NO_OPTIONS, ChatOptions
from lowroll.rollout import MAX_STOPS
from lowroll.server.config import MAX_MESSAGES, MAX_N, MAX_TOOLS
from lowroll.server.errors import APIError

# Clients send these unasked. They are taken only at the value that changes nothing.
_NEUTRAL_VALUES: dict[str, object] = {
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
_MESSAGE_LIMITS = Field(max_length=MAX_MESSAGES, fail_fast=True)


class OpenAIBaseModel(BaseModel):
    """A JSON object with strict types, from which nulls and neutral values are dropped."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls.model_fields
        neutral = {name: value for name, value in _NEUTRAL_VALUES.items() if name not in known}
        given = {k: v for k, v in fields.items() if v is not None and v != neutral.get(k)}
        # One unknown field is enough to refuse the body, and an error for each would be costly.
        if cls.model_config.get("extra") == "forbid":
            for name in [name for name in given if name not in known][1:]:
                del given[name]
        return given


class StreamOptions(OpenAIBaseModel):
    """The options of a streamed response."""

    include_usage: bool = False


class TextPart(OpenAIBaseModel):
    """A part of a message's content. Only text is supported."""

    type: Literal["text"]
    text: str


Content = str | Annotated[list[TextPart], Field(fail_fast=True)]


class ChatMessage(OpenAIBaseModel):
    """A message of a chat completion."""

    role: str
    content: Content
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Return the fields that were given, with the content's parts joined."""
        fields = self.model_dump(exclude_unset=True)
        if isinstance(self.content, list):
            fields["content"] = "\n".join(part.text for part in self.content)
        return fields


class TokenizeMessage(ChatMessage):
    """A message with whatever else a template reads, such as `tool_calls`."""

    model_config = ConfigDict(extra="allow")
    content: Content = ""


class ChatTemplateFields(OpenAIBaseModel):
    """The fields of a request that go to the chat template."""

    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def chat_options(self, messages: Sequence[ChatMessage], tools: Any = None) -> ChatOptions:
        """Return the template's options, unless they contradict each other or the messages."""
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be false with continue_final_message, else true."
            raise APIError(400, message, "add_generation_prompt")
        if self.continue_final_message and messages and messages[-1].role != "assistant":
            message = "continue_final_message needs a chat that ends with an assistant message."
            raise APIError(400, message, "continue_final_message")
        return ChatOptions(
            tools=tools,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )


class SamplingFields(OpenAIBaseModel):
    """The fields that completions and chat completions share."""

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


class CompletionRequest(SamplingFields):
    """The body of POST /v1/completions."""

    prompt: str | list[Any]
    max_tokens: NonNegativeInt = 16
    logprobs: NonNegativeInt | None = None
    echo: bool = False

    top_logprobs_param: ClassVar[str] = "logprobs"
    starts_text: ClassVar[bool] = False  # A completion continues its prompt.

    @property
    def prompts(self) -> list[Any]:
        """The prompts. `prompt` is one string or list of token ids, or a list of those."""
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            return prompt
        return [prompt]

    def named_prompts(self) -> tuple[dict[str, Any], ChatOptions]:
        """Return the prompts by their names in errors, and the chat template's options."""
        for prompt in self.prompts:
            if isinstance(prompt, list) and not all(type(token) is int for token in prompt):
                raise APIError(400, "A prompt is a string or a list of token ids.", "prompt")
        numbered = enumerate(self.prompts, self.first_prompt_index)
        return {f"Prompt {index}": prompt for index, prompt in numbered}, NO_OPTIONS

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None

    @property
    def top_logprobs(self) -> int:
        return self.logprobs or 0

    @property
    def max_new_tokens(self) -> int:
        """The most tokens to sample. The engine samples one even for a pure echo."""
        return max(1, self.max_tokens)

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        if self.max_tokens == 0 and not self.echo:
            raise APIError(400, "max_tokens may be 0 only with echo.", "max_tokens")


class ChatCompletionRequest(SamplingFields, ChatTemplateFields):
    """The body of POST /v1/chat/completions."""

    messages: Annotated[list[ChatMessage], _MESSAGE_LIMITS]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0

    echo: ClassVar[bool] = False
    top_logprobs_param: ClassVar[str] = "top_logprobs"

    @property
    def prompts(self) -> list[Any]:
        """The one prompt, as its list of messages."""
        return [self.messages]

    def named_prompts(self) -> tuple[dict[str, Any], ChatOptions]:
        """Return the prompts by their names in errors, and the chat template's options."""
        chat = [message.for_template() for message in self.messages]
        return {"The chat": chat}, self.chat_options(self.messages)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    @property
    def starts_text(self) -> bool:
        """Whether the sample is a text of its own, and continues none."""
        return not self.continue_final_message

    @property
    def max_new_tokens(self) -> int | None:
        """The most tokens to sample, if the request sets a limit."""
        return self.max_completion_tokens or self.max_tokens

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        if self.top_logprobs and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs.", "top_logprobs")
        if self.max_tokens not in (None, self.max_new_tokens):
            raise APIError(400, "max_tokens and max_completion_tokens differ.", "max_tokens")


AnyCompletionRequest = CompletionRequest | ChatCompletionRequest
"""Either body. Both have the same properties and methods, so that one handler serves them."""


class TokenizeRequest(ChatTemplateFields):
    """The body of POST /tokenize."""

    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[TokenizeMessage], _MESSAGE_LIMITS] | None = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] | None = None
