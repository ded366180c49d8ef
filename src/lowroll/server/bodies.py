"""Reading a request's JSON off the event loop, and at a bounded cost."""

import json
import re
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from lowroll.server.settings import MAX_DEPTH, MAX_VALUES

# A string needs no closing quote here, or an open one would be scanned again from each `\"`.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_STRUCTURE = re.compile(_STRING + r"|[\[\]{}]", re.DOTALL)
_STRUCTURE_AND_COMMAS = re.compile(_STRING + r"|[\[\]{},]", re.DOTALL)


def bounded_route(most_prompts: int) -> type[APIRoute]:
    """Make the class of routes whose bodies are held to `MAX_VALUES` and `MAX_DEPTH`.

    A completion may hold `most_prompts` more values, and its token ids do not count.
    """

    class Bounded(Request):
        async def json(self) -> Any:
            has_ids = self.scope["path"] == "/v1/completions"
            most = MAX_VALUES + most_prompts * has_ids
            return await run_in_threadpool(_parsed, await self.body(), most, has_ids)

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handler = super().get_route_handler()

            async def handle(request: Request) -> Response:
                return await handler(Bounded(request.scope, request.receive))

            return handle

    return Route


def _parsed(data: bytes, most: int, has_ids: bool) -> Any:
    text = data.decode("utf-8-sig", "surrogatepass")
    _check_shape(text, most, _STRUCTURE if has_ids else _STRUCTURE_AND_COMMAS)
    # The parser keeps the interpreter's lock unless it calls Python code, as it then does.
    return json.loads(text, parse_int=lambda x: int(x), parse_float=lambda x: float(x))


def _check_shape(text: str, most: int, marks: re.Pattern[str]) -> None:
    values, depth, previous = 0, 0, ""
    for found in marks.finditer(text):
        mark = text[found.start()]
        depth += (mark in "[{") - (mark in "]}")
        # A comma that follows no string and no closing bracket follows a number or a literal.
        values += mark in '"[{' or (mark == "," and previous in "[{,")
        previous = mark
        if depth > MAX_DEPTH:
            raise HTTPException(400, f"The body is nested more than {MAX_DEPTH} deep")
        if values > most:
            raise HTTPException(400, f"The body holds more than {most:,} keys and values")
        if depth <= 0:  # the parser refuses whatever follows
            return
