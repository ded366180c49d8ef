"""The bodies of vLLM's routes for clients that work with token ids."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from lowroll.server.errors import APIError
from lowroll.server.protocol.base import OpenAIBaseModel, RequestFields, SamplingFields, TokenIds
from lowroll.server.protocol.messages import MESSAGE_LIMITS, ChatTemplateFields, Message


class SamplingParams(SamplingFields):
    """vLLM's `SamplingParams`. As there, `stream` decides in place of `output_kind`."""

    max_tokens: PositiveInt | None = None
    logprobs: NonNegativeInt | None = None
    detokenize: bool = True
    output_kind: Literal[0, 1, 2] | None = None
    return_token_ids: Literal[True] = True  # prime-rl sends it here, and choices always have them.


class GenerateRequest(RequestFields):
    """The body of POST /inference/v1/generate."""

    token_ids: TokenIds
    sampling_params: SamplingParams
    output_mode: Literal["tokens", "text"] = "tokens"

    echo: ClassVar[bool] = False
    starts_text: ClassVar[bool] = False
    top_logprobs_param: ClassVar[str] = "logprobs"

    @property
    def prompts(self) -> list[Any]:
        return [self.token_ids]

    def named_prompts(self) -> dict[str, Any]:
        """Return the prompts by their names in errors."""
        return {"token_ids": self.token_ids}

    @property
    def wants_text(self) -> bool:
        return self.output_mode == "text"

    @property
    def wants_logprobs(self) -> bool:
        return self.sampling_params.logprobs is not None

    @property
    def top_logprobs(self) -> int:
        return self.sampling_params.logprobs or 0

    @property
    def max_tokens(self) -> int | None:
        return self.sampling_params.max_tokens

    @property
    def max_new_tokens(self) -> int | None:
        """The most tokens to sample, if the request sets a limit."""
        return self.max_tokens

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        if self.wants_text and not self.sampling_params.detokenize:
            raise APIError(400, "output_mode 'text' needs detokenize.", "output_mode")


class TokenizeRequest(ChatTemplateFields):
    """The body of POST /tokenize."""

    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], MESSAGE_LIMITS] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(OpenAIBaseModel):
    """The body of POST /detokenize."""

    model: str | None = None
    tokens: TokenIds
