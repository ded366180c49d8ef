"""The routes that generate."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from lowroll.engine import jobs
from lowroll.rollout import sampling_for
from lowroll.server.choices import Choice
from lowroll.server.refusals import Refusal
from lowroll.server.schemas import Chat, Completion, Tokenization
from lowroll.server.service import Service
from lowroll.server.wire import event, json_response


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions")
    async def complete(body: Completion, http: Request) -> Response:
        return await _reply(service, body, http)

    @router.post("/v1/chat/completions")
    async def chat(body: Chat, http: Request) -> Response:
        return await _reply(service, body, http)

    @router.post("/tokenize")
    def tokenize(body: Tokenization) -> Response:
        _check_model(service, body.model)
        if (body.prompt is None) == (body.messages is None):
            raise Refusal(400, "Give either prompt or messages.", "prompt")
        prompt = body.prompt or [message.for_template() for message in body.messages or ()]
        options = body.options(body.messages or (), body.tools)
        ids = service.requests.text.encode(prompt, 0, "The prompt", options)
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": service.longest})

    return router


def _check_model(service: Service, model: str | None) -> None:
    if model not in (None, name := service.settings.name):
        raise Refusal(404, f"This server has the model {name!r}, not {model!r:.100}.", "model")


def _check(service: Service, body: Completion | Chat) -> int:
    """Returns how many alternatives are wanted."""
    _check_model(service, body.model)
    if body.stream_options and not body.stream:
        raise Refusal(400, "stream_options needs stream.", "stream_options")
    if isinstance(body, Completion):
        param, top = "logprobs", body.logprobs or 0
        if body.max_tokens == 0 and not body.echo:
            raise Refusal(400, "max_tokens may be 0 only with echo.", "max_tokens")
    else:
        param, top = "top_logprobs", body.top_logprobs
        if top and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs.", param)
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise Refusal(400, "max_tokens and max_completion_tokens differ.", "max_tokens")
    if top > (most := service.settings.max_logprobs):
        raise Refusal(400, f"{param} must be at most {most}, not {top}.", param)
    service.check_room(body.n * (len(body.prompts) if isinstance(body, Completion) else 1))
    return top


def _prepare(
    service: Service, body: Completion | Chat, top: int
) -> tuple[jobs.Request, list[Choice]]:
    text, first = service.requests.text, body.first_prompt_index
    if isinstance(body, Completion):
        for prompt in body.prompts:
            if isinstance(prompt, list) and not all(type(token) is int for token in prompt):
                raise Refusal(400, "A prompt is a string or a list of token ids.", "prompt")
        prompts = [text.encode(p, 0, f"Prompt {i}") for i, p in enumerate(body.prompts, first)]
        max_tokens = max(1, body.max_tokens)
    else:
        messages = [message.for_template() for message in body.messages]
        prompts = [text.encode(messages, 0, "The chat", body.options(body.messages))]
        room = max(1, service.longest - len(prompts[0]))
        max_tokens = body.max_completion_tokens or body.max_tokens or room
    if (longest := max(map(len, prompts))) + max_tokens > service.longest:
        raise Refusal(
            400,
            f"A prompt of {longest:,} tokens and {max_tokens:,} new ones is too long: this server "
            f"takes {service.longest:,} in all.",
            "max_tokens",
        )
    sampling = sampling_for(
        max_tokens=max_tokens,
        top_k=max(0, body.top_k),
        seed=None if body.seed is None else body.seed % 2**64,
        **body.model_dump(
            include={"temperature", "top_p", "stop", "ignore_eos", "skip_special_tokens"}
        ),
    )
    request = service.requests.generation(prompts, body.n, sampling, first, top)
    scored = isinstance(body, Completion) and body.echo and body.logprobs is not None
    choices, scores = [], None
    for index, sample in enumerate(request.samples):
        if scored and index % body.n == 0:
            scores = service.requests.score_prompt(sample)
        choices.append(Choice(index, sample, body, text, scores))
    return request, choices


async def _reply(service: Service, body: Completion | Chat, http: Request) -> Response:
    request, choices = await run_in_threadpool(_prepare, service, body, _check(service, body))
    updates = service.start(request, http.receive, body.stream)
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, Chat):
        prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * body.stream
    head = {
        "id": f"{prefix}-{secrets.token_hex(16)}",
        "object": kind,
        "created": int(time.time()),
        "model": service.settings.name,
    }

    def news() -> list[dict[str, Any]]:
        return [piece for choice in choices if (piece := choice.take())]

    def usage() -> dict[str, int]:
        read = sum(sample.prompt_length for sample in request.samples[:: body.n])
        written = sum(choice.tokens for choice in choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def events() -> AsyncIterator[str]:
        try:
            async for _ in updates:
                if pieces := news():
                    yield "".join(event({**head, "choices": [piece]}) for piece in pieces)
            if body.stream_options and body.stream_options.include_usage:
                yield event({**head, "choices": [], "usage": usage()})
        except Refusal as refusal:
            yield event(refusal.document())
        yield "data: [DONE]\n\n"

    if body.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    async for _ in updates:
        pass
    return json_response({**head, "choices": await run_in_threadpool(news), "usage": usage()})
