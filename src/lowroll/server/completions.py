"""The routes that generate."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from lowroll.chat import NO_OPTIONS
from lowroll.engine import requests
from lowroll.rollout import sampling_for
from lowroll.server.bodies import bounded_route
from lowroll.server.choices import Choice
from lowroll.server.refusals import Refusal
from lowroll.server.replies import Reply
from lowroll.server.schemas import Chat, Completion, Tokenization
from lowroll.server.service import Service
from lowroll.server.settings import MAX_ENTRIES
from lowroll.server.wire import json_response


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=bounded_route(service.settings.max_queued_seqs))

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


def _encoded(service: Service, body: Completion | Chat) -> list[list[int]]:
    """Give each prompt's ids, refusing at the first that leaves no room for its sample."""
    given: dict[str, Any]
    if isinstance(body, Completion):
        given = {f"Prompt {i}": p for i, p in enumerate(body.prompts, body.first_prompt_index)}
        options, new = NO_OPTIONS, max(1, body.max_tokens)
        for prompt in given.values():
            if isinstance(prompt, list) and not all(type(token) is int for token in prompt):
                raise Refusal(400, "A prompt is a string or a list of token ids.", "prompt")
    else:
        given = {"The chat": [message.for_template() for message in body.messages]}
        options = body.options(body.messages)
        new = body.max_completion_tokens or body.max_tokens or 1
    prompts = []
    for what, prompt in given.items():
        prompts.append(
            ids := service.requests.text.encode(prompt, 0, what, options, service.longest)
        )
        if len(ids) + new > service.longest:
            raise Refusal(
                400,
                f"A prompt of {len(ids):,} tokens and {new:,} new ones is too long: this server "
                f"takes {service.longest:,} in all.",
                "max_tokens",
            )
    return prompts


def _max_tokens(
    service: Service, body: Completion | Chat, prompts: list[list[int]], top: int
) -> int:
    """Give a sample's most tokens. A chat that sets none gets as many as the limits allow."""
    echoed = 0
    if isinstance(body, Completion):
        new, echoed = max(1, body.max_tokens), sum(map(len, prompts)) * body.echo
    else:
        room = service.longest - len(prompts[0])
        room = min(room, max(1, MAX_ENTRIES // (body.n * top))) if top else room
        new = body.max_completion_tokens or body.max_tokens or room
    if (entries := body.n * (echoed * (1 + top) + len(prompts) * new * top)) > MAX_ENTRIES:
        raise Refusal(
            400,
            f"The reply could hold {entries:,} echoed tokens and alternatives, and the limit is "
            f"{MAX_ENTRIES:,}. Ask for fewer samples, tokens or logprobs at a time.",
            "n",
        )
    return new


def _prepare(
    service: Service, body: Completion | Chat, top: int
) -> tuple[requests.SampleRequest, list[Choice]]:
    text, first = service.requests.text, body.first_prompt_index
    prompts = _encoded(service, body)
    sampling = sampling_for(
        max_tokens=_max_tokens(service, body, prompts, top),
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
    reply = Reply(service.settings.name, body, request, choices, service.writers)
    if body.stream:
        return StreamingResponse(reply.events(updates), media_type="text/event-stream")
    async for _ in updates:
        pass
    document = "".join([part async for part in reply.whole()])
    return Response(document, media_type="application/json")
