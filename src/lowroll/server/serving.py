"""Serving a request: checking it, tokenizing its prompts and submitting it to the engine."""

from typing import Any

from anyio import CapacityLimiter
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from lowroll.engine.requests import SampleRequest
from lowroll.rollout import make_sampling
from lowroll.server.async_engine import AsyncEngine
from lowroll.server.choices import ChatChoiceBuilder, ChoiceBuilder, CompletionChoiceBuilder
from lowroll.server.config import MAX_RESPONSE_ENTRIES
from lowroll.server.errors import APIError
from lowroll.server.protocol import AnyCompletionRequest, ChatCompletionRequest, TokenizeRequest
from lowroll.server.responses import ResponseWriter

# With two threads, one long choice holds up no others. Each one competes with the event loop.
_WRITER_THREADS = 2
_SAMPLING_FIELDS = {"temperature", "top_p", "stop", "ignore_eos", "skip_special_tokens"}


class OpenAIServing:
    """The handlers of the routes that take a prompt."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._config = engine.config
        self._text = engine.core.text
        self._limiter = CapacityLimiter(_WRITER_THREADS)

    def tokenize(self, body: TokenizeRequest) -> dict[str, Any]:
        self._check_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise APIError(400, "Give either prompt or messages.", "prompt")
        messages = body.messages or []
        prompt = body.prompt or [message.for_template() for message in messages]
        ids = self._text.encode(prompt, 0, "The prompt", body.chat_options(messages, body.tools))
        return {"tokens": ids, "count": len(ids), "max_model_len": self._engine.max_model_len}

    async def generate(self, body: AnyCompletionRequest, raw_request: Request) -> Response:
        """Answer a completion or a chat completion, whole or as a stream."""
        self._check_request(body)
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
        if body.top_logprobs > (limit := self._config.max_logprobs):
            param = body.top_logprobs_param
            raise APIError(400, f"{param} must be at most {limit}, not {body.top_logprobs}.", param)
        self._engine.check_capacity(body.n * len(body.prompts))

    def _prepare(self, body: AnyCompletionRequest) -> tuple[SampleRequest, list[ChoiceBuilder]]:
        """Build the engine's request, and a builder for each choice of the response."""
        prompts = self._encode_prompts(body)
        sampling = make_sampling(
            max_tokens=self._resolve_max_tokens(body, prompts),
            top_k=max(0, body.top_k),
            seed=None if body.seed is None else body.seed % 2**64,
            **body.model_dump(include=_SAMPLING_FIELDS),
        )
        processor = self._engine.core.processor
        first = body.first_prompt_index
        request = processor.generation_request(prompts, body.n, sampling, first, body.top_logprobs)
        is_chat_route = isinstance(body, ChatCompletionRequest)
        builder = ChatChoiceBuilder if is_chat_route else CompletionChoiceBuilder
        choices: list[ChoiceBuilder] = []
        scores = None
        for index, sample in enumerate(request.samples):
            # A prompt's first sample scores it for all n of them.
            if body.echo and body.wants_logprobs and index % body.n == 0:
                scores = processor.score_prompt(sample)
            choices.append(builder(index, sample, body, self._text, scores))
        return request, choices

    def _encode_prompts(self, body: AnyCompletionRequest) -> list[list[int]]:
        """Return each prompt's ids, refusing at the first that leaves no room for its sample."""
        limit = self._engine.max_model_len
        num_new = body.max_new_tokens or 1
        named_prompts, chat = body.named_prompts()
        prompts = []
        for name, prompt in named_prompts.items():
            ids = self._text.encode(prompt, 0, name, chat, limit)
            if len(ids) + num_new > limit:
                message = (
                    f"A prompt of {len(ids):,} tokens and {num_new:,} new ones is too long: this "
                    f"server takes {limit:,} in all."
                )
                raise APIError(400, message, "max_tokens")
            prompts.append(ids)
        return prompts

    def _resolve_max_tokens(self, body: AnyCompletionRequest, prompts: list[list[int]]) -> int:
        """Return the limit on new tokens. A chat that sets none gets all that there is room for."""
        top = body.top_logprobs
        max_tokens = body.max_new_tokens
        if max_tokens is None:
            max_tokens = self._engine.max_model_len - len(prompts[0])
            if top:
                max_tokens = min(max_tokens, max(1, MAX_RESPONSE_ENTRIES // (body.n * top)))
        num_echoed = sum(map(len, prompts)) if body.echo else 0
        entries = body.n * (num_echoed * (1 + top) + len(prompts) * max_tokens * top)
        if entries > MAX_RESPONSE_ENTRIES:
            message = (
                f"The reply could hold {entries:,} echoed tokens and alternatives, and the limit "
                f"is {MAX_RESPONSE_ENTRIES:,}. Ask for fewer samples, tokens or logprobs at a time."
            )
            raise APIError(400, message, "n")
        return max_tokens
