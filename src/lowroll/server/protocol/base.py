"""The fields that several routes share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from lowroll.rollout import MAX_STOPS
from lowroll.server.config import MAX_ID_LENGTH, MAX_N

# Clients send these unasked. They are taken only at the value that changes nothing.
_NEUTRAL_VALUES: dict[str, object] = {
    "annotations": [],
    "bad_words": [],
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
    "use_beam_search": False,
}

TokenIds = Annotated[list[int], Field(fail_fast=True)]
_Identifier = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]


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


class SamplingFields(OpenAIBaseModel):
    """The fields of vLLM's `SamplingParams` that have the same type on every route."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[str], Field(max_length=MAX_STOPS)] | str | None = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOPS)] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: NonNegativeInt = 0
    skip_special_tokens: bool = True
    prompt_logprobs: NonNegativeInt | None = None
    routed_experts_prompt_start: NonNegativeInt = 0


class RequestFields(OpenAIBaseModel):
    """The fields that say how a request for samples is scheduled and answered."""

    model: str | None = None
    request_id: _Identifier | None = None
    cache_salt: _Identifier | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_routed_experts: bool = False
    return_weight_version: bool = False
    first_prompt_index: Annotated[int, Field(ge=0, lt=2**62)] = 0


class OpenAIRequest(RequestFields, SamplingFields):
    """A body of OpenAI's, which holds its sampling parameters itself."""

    @property
    def sampling_params(self) -> SamplingFields:
        return self

    @property
    def wants_text(self) -> bool:
        return True
