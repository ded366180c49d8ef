"""The routes that replace the weights. An update is one request, so it ends with its connection."""

from contextlib import suppress

from anyio import from_thread
from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect

from lowroll.errors import LowrollError
from lowroll.server.async_engine import AsyncEngine
from lowroll.server.errors import APIError
from lowroll.sync.frames import MEDIA_TYPE


def build_router(engine: AsyncEngine) -> APIRouter:
    """Build the routes under /weights, which answer 403 unless updates are enabled."""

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
            version = receiver.receive(_BodyReader(raw_request).read)
        except LowrollError:
            engine.metrics.weight_updates.labels("refused").inc()
            raise
        engine.metrics.weight_updates.labels("landed").inc()
        return {"version": version}

    return router


class _BodyReader:
    """A blocking reader of a request's body, for a worker thread."""

    def __init__(self, request: Request) -> None:
        self._chunks = request.stream()
        self._buffer = bytearray()

    def read(self, size: int) -> bytes:
        """Read `size` bytes, or fewer if the body or its connection ends."""
        if len(self._buffer) < size:
            from_thread.run(self._fill, size)
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    async def _fill(self, size: int) -> None:
        with suppress(StopAsyncIteration, ClientDisconnect):
            while len(self._buffer) < size:
                self._buffer += await anext(self._chunks)
