"""The checks before a route: the API key, and the limits on a body's size, pace and JSON."""

import hmac
import json
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import anyio
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowroll.server.config import MAX_JSON_DEPTH, MAX_JSON_VALUES, ServerConfig
from lowroll.server.errors import APIError

# A string needs no closing quote here, or an open one would be scanned again from each `\"`.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_STRUCTURE = re.compile(_STRING + r"|[\[\]{}]", re.DOTALL)
_STRUCTURE_AND_COMMAS = re.compile(_STRING + r"|[\[\]{},]", re.DOTALL)
_ROUTES_WITH_IDS = ("/v1/completions", "/inference/v1/generate", "/detokenize")


@dataclass(frozen=True)
class AuthenticationMiddleware:
    """Middleware that requires the API key, as a bearer token, on every route but /health."""

    app: ASGIApp
    api_key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if not is_right or scheme.lower() != "bearer":
                error = APIError(401, "This server needs its key, as 'Authorization: Bearer KEY'.")
                return await error.to_response()(scope, receive, send)
        return await self.app(scope, receive, send)


@dataclass(frozen=True)
class BodyLimitMiddleware:
    """Middleware that refuses a body that is too large, or that stops arriving."""

    app: ASGIApp
    config: ServerConfig

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0
        more_body = scope["type"] == "http"

        def check_size(size: int) -> None:
            limit = self.config.max_body_bytes
            if size > limit and scope["path"] != "/weights":  # The plan bounds an update's size.
                raise HTTPException(413, f"The body is larger than {limit:,} bytes")

        async def limited_receive() -> Message:
            nonlocal received, more_body
            if not more_body:  # Only a disconnection can follow, and that may take any time.
                return await receive()
            check_size(int(Headers(scope=scope).get("content-length", 0)))
            with anyio.move_on_after(self.config.stall_seconds):
                message = await receive()
                received += len(message.get("body", b""))
                more_body = message.get("more_body", False)
                check_size(received)
                return message
            raise HTTPException(408, f"Nothing arrived for {self.config.stall_seconds:g} seconds")

        await self.app(scope, limited_receive, send)


def bounded_json_route(max_prompts: int) -> type[APIRoute]:
    """Make a class of routes that parse JSON off the event loop, and at a bounded cost.

    Where a route takes token ids they do not count, and a body may hold `max_prompts` more values.
    """

    class BoundedJsonRequest(Request):
        async def json(self) -> Any:
            has_ids = self.scope["path"] in _ROUTES_WITH_IDS
            max_values = MAX_JSON_VALUES + (max_prompts if has_ids else 0)
            return await run_in_threadpool(_parse_body, await self.body(), max_values, has_ids)

    class BoundedJsonRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handler = super().get_route_handler()

            async def handle(request: Request) -> Response:
                return await handler(BoundedJsonRequest(request.scope, request.receive))

            return handle

    return BoundedJsonRoute


def _parse_body(data: bytes, max_values: int, has_ids: bool) -> Any:
    return parse_json(data.decode("utf-8-sig", "surrogatepass"), max_values, has_ids)


def parse_json(text: str, max_values: int = MAX_JSON_VALUES, has_ids: bool = False) -> Any:
    """Parse a client's JSON, unless it is beyond the limits. With `has_ids`, numbers are free."""
    _check_json_size(text, max_values, _STRUCTURE if has_ids else _STRUCTURE_AND_COMMAS)
    # The parser holds the GIL unless it calls Python code, which these hooks make it do.
    return json.loads(text, parse_int=lambda x: int(x), parse_float=lambda x: float(x))


def _check_json_size(text: str, max_values: int, marks: re.Pattern[str]) -> None:
    """Refuse JSON that is too deep or has too many values, from its punctuation alone."""
    num_values = depth = 0
    previous = ""
    for found in marks.finditer(text):
        mark = text[found.start()]
        depth += (mark in "[{") - (mark in "]}")
        # A comma that follows no string and no closing bracket follows a number or a literal.
        num_values += mark in '"[{' or (mark == "," and previous in "[{,")
        previous = mark
        if depth > MAX_JSON_DEPTH:
            raise HTTPException(400, f"The body is nested more than {MAX_JSON_DEPTH} deep")
        if num_values > max_values:
            raise HTTPException(400, f"The body holds more than {max_values:,} keys and values")
        if depth <= 0:  # The parser refuses whatever follows.
            return
