"""The routes that replace the weights, and those that pause sampling meanwhile.

An update is one request, so it ends with its connection.
"""

from collections.abc import Iterator
from contextlib import suppress

from anyio import from_thread
from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect

from lowroll.errors import LowrollError
from lowroll.server.async_engine import AsyncEngine
from lowroll.server.errors import APIError
from lowroll.sync.frames import MEDIA_TYPE, read_from

_READ_AHEAD_BYTES = 2**21


def build_router(engine: AsyncEngine) -> APIRouter:
    """Build the routes, which answer 403 unless updates are enabled."""

    async def check_enabled() -> None:
        if not engine.config.weight_updates:
            message = "Weight updates are off. Start the server with --enable-weight-updates."
            raise APIError(403, message)

    router = APIRouter(dependencies=[Depends(check_enabled)])
    receiver = engine.core.receiver

    @router.get("/weights")
    def get_state() -> dict[str, object]:
        return receiver.state.document()

    @router.get("/weights/plan")
    def get_plan() -> Response:
        return Response(receiver.plan_document, media_type="application/json")

    @router.post("/weights")
    def update_weights(raw_request: Request) -> dict[str, int]:
        # No web page can make a browser send this type to another origin.
        if raw_request.headers.get("content-type") != MEDIA_TYPE:
            raise APIError(415, f"An update has the type {MEDIA_TYPE}. lowroll.connect sends one.")
        try:
            version = receiver.receive(read_from(_body_chunks(raw_request)))
        except LowrollError:
            engine.metrics.weight_updates.labels("refused").inc()
            raise
        engine.metrics.weight_updates.labels("landed").inc()
        return {"version": version}

    @router.post("/pause", dependencies=[Depends(_refuse_browsers)])
    def pause(mode: str = "abort", clear_cache: bool = True) -> dict[str, str]:
        engine.pause(mode, clear_cache)
        return {"status": "paused"}

    @router.post("/resume", dependencies=[Depends(_refuse_browsers)])
    def resume() -> dict[str, str]:
        engine.resume()
        return {"status": "resumed"}

    @router.get("/is_paused")
    async def is_paused() -> dict[str, bool]:
        return {"is_paused": engine.core.is_paused}

    return router


async def _refuse_browsers(request: Request) -> None:
    """Refuse a web page's request. Any page may send an empty POST, but it then has an origin."""
    if "origin" in request.headers:
        raise APIError(403, "A web page may not pause or resume this server.")


def _body_chunks(request: Request) -> Iterator[bytes]:
    """Yield a request's body on a worker thread. A body that breaks off simply ends."""
    stream = request.stream()

    async def read_ahead() -> list[bytes]:
        """Gather many chunks, as each passage between the threads costs as much as a chunk."""
        chunks = []
        size = 0
        with suppress(StopAsyncIteration, ClientDisconnect):
            while size < _READ_AHEAD_BYTES:
                chunks.append(await anext(stream))
                size += len(chunks[-1])
        return chunks

    while chunks := from_thread.run(read_ahead):
        yield from chunks
