"""The body of a chat completion."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from lowroll.chat import ChatOptions
from lowroll.server.errors import APIError
from lowroll.server.protocol.base import OpenAIRequest
from lowroll.server.protocol.messages import MESSAGE_LIMITS, ChatMessage, ChatTemplateFields

_UNCONSTRAINED = "this server does not constrain what is sampled"
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatCompletionRequest(OpenAIRequest, ChatTemplateFields):
    """The body of POST /v1/chat/completions."""

    messages: Annotated[list[ChatMessage], MESSAGE_LIMITS]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool | None = None
    reasoning_effort: _Effort | None = None

    echo: ClassVar[bool] = False
    top_logprobs_param: ClassVar[str] = "top_logprobs"

    @property
    def prompts(self) -> list[Any]:
        """The one prompt, as its list of messages."""
        return [self.messages]

    def template_options(self) -> ChatOptions:
        """Return the chat template's options.

        `reasoning_effort` is one of its variables. As in vLLM it also sets `enable_thinking`, for
        the templates that know only that.
        """
        variables = dict(self.chat_template_kwargs or {})
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        options = self.chat_options(self.messages)
        return replace(options, tools=self.tools or None, chat_template_kwargs=variables)

    @property
    def callable_tools(self) -> list[dict[str, Any]] | None:
        """The tools whose calls are to be parsed. With `tool_choice="none"` they are only shown."""
        return self.tools if self.tools and self.tool_choice == "auto" else None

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
        """Refuse fields that contradict each other, or that cannot be honoured."""
        if self.top_logprobs and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs.", "top_logprobs")
        if self.max_tokens not in (None, self.max_new_tokens):
            raise APIError(400, "max_tokens and max_completion_tokens differ.", "max_tokens")
        if self.add_generation_prompt is False and not self.continue_final_message:
            message = "add_generation_prompt must be true, except with continue_final_message."
            raise APIError(400, message, "add_generation_prompt")
        if self.tool_choice not in ("auto", "none"):
            message = f"tool_choice must be 'auto' or 'none', as {_UNCONSTRAINED}."
            raise APIError(400, message, "tool_choice")
        for index, tool in enumerate(self.tools or ()):
            _check_tool(tool, index)


def _check_tool(tool: dict[str, Any], index: int) -> None:
    match tool:
        case {"function": {"strict": True}}:
            raise APIError(400, f"Tool {index} must not be strict, as {_UNCONSTRAINED}.", "tools")
        case {"function": {"name": str()}} if tool.get("type", "function") == "function":
            return
    shape = '{"type": "function", "function": {"name": ...}}'
    raise APIError(400, f"Tool {index} must have the form {shape}.", "tools")
