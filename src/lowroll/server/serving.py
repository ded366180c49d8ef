"""Serving a request: checking it, tokenizing its prompts and submitting it to the engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

from anyio import CapacityLimiter
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from lowroll.chat import NO_OPTIONS
from lowroll.engine.requests import SampleRequest
from lowroll.rollout import check_token_ids, make_sampling
from lowroll.server.async_engine import AsyncEngine
from lowroll.server.choices import (
    ChatChoiceBuilder,
    ChoiceBuilder,
    CompletionChoiceBuilder,
    GenerateChoiceBuilder,
    ParsedChatChoiceBuilder,
    RawExpertsChoiceBuilder,
)
from lowroll.server.config import MAX_RESPONSE_ENTRIES
from lowroll.server.errors import APIError
from lowroll.server.protocol import (
    AnyCompletionRequest,
    ChatCompletionRequest,
    DetokenizeRequest,
    GenerateRequest,
    TokenizeRequest,
)
from lowroll.server.responses import ResponseWriter
from lowroll.server.tool_use import ToolUse

# With two threads, one long choice holds up no others. Each one competes with the event loop.
_WRITER_THREADS = 2
_SAMPLING_FIELDS = {
    *("temperature", "top_p", "min_tokens", "ignore_eos", "skip_special_tokens"),
    *("stop", "stop_token_ids", "include_stop_str_in_output"),
}


class OpenAIServing:
    """The handlers of the routes that take a prompt."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._config = engine.config
        self._text = engine.core.text
        self._tool_use = ToolUse(self._text, self._config.reasoning)
        self._limiter = CapacityLimiter(_WRITER_THREADS)

    def tokenize(self, body: TokenizeRequest) -> dict[str, Any]:
        self._check_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise APIError(400, "Give either prompt or messages.", "prompt")
        messages = body.messages or []
        if messages and body.add_special_tokens:
            reason = "add_special_tokens is for a prompt. A chat's template adds them itself."
            raise APIError(400, reason, "add_special_tokens")
        ids = self._text.encode(
            body.prompt or [message.for_template() for message in messages],
            0,
            "The prompt",
            body.chat_options(messages),
            add_special_tokens=body.add_special_tokens is not False,
            add_generation_prompt=body.add_generation_prompt is not False,
        )
        reply = {"tokens": ids, "count": len(ids), "max_model_len": self._engine.max_model_len}
        if body.return_token_strs:
            reply["token_strs"] = self._text.require_tokenizer("Text").convert_ids_to_tokens(ids)
        return reply

    def detokenize(self, body: DetokenizeRequest) -> dict[str, str]:
        """Decode tokens, the special ones too."""
        self._check_model(body.model)
        self._text.check_length(len(body.tokens), 0, "The text")
        if body.tokens:
            check_token_ids(body.tokens, self._text.vocab_size, "tokens")
        return {"prompt": self._text.decoder(skip_special_tokens=False).text(body.tokens)}

    async def generate(self, body: AnyCompletionRequest, raw_request: Request) -> Response:
        """Answer a request for samples, whole or as a stream."""
        self._check_request(body)
        if self._config.routed_experts and "return_routed_experts" not in body.model_fields_set:
            body.return_routed_experts = True
        request, choices = await run_in_threadpool(self._prepare, body)
        outputs = self._engine.submit(request, raw_request.receive, body.stream)
        writer = ResponseWriter(self._config.name, body, request, choices, self._limiter)
        if body.stream:
            return StreamingResponse(writer.stream(outputs), media_type="text/event-stream")
        return Response(await writer.full(outputs), media_type="application/json")

    def _check_model(self, model: str | None) -> None:
        name = self._config.name
        if model not in (None, name):
            raise APIError(404, f"This server has the model {name!r}, not {model!r:.100}.", "model")

    def _check_request(self, body: AnyCompletionRequest) -> None:
        """Make the checks that need no tokenizing."""
        self._check_model(body.model)
        if body.stream_options and not body.stream:
            raise APIError(400, "stream_options needs stream.", "stream_options")
        body.check()
        params = body.sampling_params
        if body.stream and params.prompt_logprobs is not None:
            raise APIError(400, "prompt_logprobs cannot be streamed.", "prompt_logprobs")
        limit = self._config.max_logprobs
        for param, count in (
            (body.top_logprobs_param, body.top_logprobs),
            ("prompt_logprobs", params.prompt_logprobs or 0),
        ):
            if count > limit:
                remedy = "Ask for fewer, or start the server with a higher --max-logprobs."
                message = f"{param} must be at most {limit}, not {count}. {remedy}"
                raise APIError(400, message, param)
        self._engine.check_capacity(params.n * len(body.prompts))

    def _prepare(self, body: AnyCompletionRequest) -> tuple[SampleRequest, list[ChoiceBuilder]]:
        """Build the engine's request, and a builder for each choice of the response."""
        prompts = self._encode_prompts(body)
        builder = self._choose_builder(body)
        params = body.sampling_params
        sampling = make_sampling(
            max_tokens=self._resolve_max_tokens(body, prompts),
            top_k=max(0, params.top_k),
            seed=None if params.seed is None else params.seed % 2**64,
            **params.model_dump(include=_SAMPLING_FIELDS),
        )
        processor = self._engine.core.processor
        request = processor.generation_request(
            prompts,
            params.n,
            sampling,
            body.first_prompt_index,
            body.top_logprobs,
            cache_salt=body.cache_salt,
            priority=body.priority,
        )
        scored_top = _top_of_prompt(body)
        choices: list[ChoiceBuilder] = []
        scores = None
        for index, sample in enumerate(request.samples):
            # A prompt's first sample scores it for all n of them.
            if scored_top is not None and index % params.n == 0:
                scores = processor.score_prompt(sample, scored_top)
            choices.append(builder(index, sample, body, self._text, scores))
        return request, choices

    def _choose_builder(self, body: AnyCompletionRequest) -> Callable[..., ChoiceBuilder]:
        """Choose the builder of the choices. One that parses makes the body keep special tokens."""
        if isinstance(body, GenerateRequest):
            return RawExpertsChoiceBuilder if self._config.raw_experts else GenerateChoiceBuilder
        if not isinstance(body, ChatCompletionRequest):
            return CompletionChoiceBuilder
        if (format := self._tool_use.reply_format(body)) is None:
            return ChatChoiceBuilder
        body.skip_special_tokens = False
        return partial(ParsedChatChoiceBuilder, format=format)

    def _encode_prompts(self, body: AnyCompletionRequest) -> list[list[int]]:
        """Return each prompt's ids, refusing at the first that leaves no room for its sample."""
        limit = self._engine.max_model_len
        num_new = body.max_new_tokens or 1
        if isinstance(body, ChatCompletionRequest):
            named_prompts = {"The chat": self._tool_use.history(body)}
            chat = body.template_options()
        else:
            named_prompts, chat = body.named_prompts(), NO_OPTIONS
        prompts = []
        for name, prompt in named_prompts.items():
            ids = self._text.encode(prompt, 0, name, chat, limit)
            if len(ids) + num_new > limit:
                message = (
                    f"A prompt of {len(ids):,} tokens and {num_new:,} new ones is too long: this "
                    f"server takes {limit:,} in all."
                )
                raise APIError(400, message, "max_tokens")
            if (start := body.sampling_params.routed_experts_prompt_start) >= len(ids):
                param = "routed_experts_prompt_start"
                raise APIError(400, f"{param} is {start:,}, which is past the prompt.", param)
            prompts.append(ids)
        return prompts

    def _resolve_max_tokens(self, body: AnyCompletionRequest, prompts: list[list[int]]) -> int:
        """Return the limit on new tokens. A request that sets none gets all the room there is."""
        top, n = body.top_logprobs, body.sampling_params.n
        max_tokens = body.max_new_tokens
        if max_tokens is None:
            max_tokens = self._engine.max_model_len - len(prompts[0])
            if top:
                max_tokens = min(max_tokens, max(1, MAX_RESPONSE_ENTRIES // (n * top)))
        scored = body.sampling_params.prompt_logprobs
        per_prompt_token = (1 + top if body.echo else 0) + (0 if scored is None else 1 + scored)
        entries = n * (sum(map(len, prompts)) * per_prompt_token + len(prompts) * max_tokens * top)
        if entries > MAX_RESPONSE_ENTRIES:
            message = (
                f"The reply could hold {entries:,} echoed tokens and alternatives, and the limit "
                f"is {MAX_RESPONSE_ENTRIES:,}. Ask for fewer samples, tokens or logprobs at a time."
            )
            raise APIError(400, message, "n")
        return max_tokens


def _top_of_prompt(body: AnyCompletionRequest) -> int | None:
    """Return how many top tokens the prompt's logprobs need, or None if none are asked for."""
    echoed = body.top_logprobs if body.echo and body.wants_logprobs else None
    counts = echoed, body.sampling_params.prompt_logprobs
    return max((count for count in counts if count is not None), default=None)
