"""The routes that replace the weights. An update is one request, so it ends with its connection."""

from contextlib import suppress

from anyio import from_thread
from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect

from lowroll.errors import LowrollError
from lowroll.server.refusals import Refusal
from lowroll.server.service import Service
from lowroll.sync.frames import MEDIA_TYPE


class _Body:
    """A request's body, for a worker thread to read."""

    def __init__(self, http: Request) -> None:
        self._chunks, self._buffer = http.stream(), bytearray()

    async def _fill(self, size: int) -> None:
        with suppress(StopAsyncIteration, ClientDisconnect):
            while len(self._buffer) < size:
                self._buffer += await anext(self._chunks)

    def read(self, size: int) -> bytes:
        if len(self._buffer) < size:
            from_thread.run(self._fill, size)
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


def routes(service: Service) -> APIRouter:
    async def enabled() -> None:
        if not service.settings.weight_updates:
            raise Refusal(
                403, "Weight updates are off. Start the server with --enable-weight-updates."
            )

    router, receiver = APIRouter(dependencies=[Depends(enabled)]), service.receiver

    @router.get("/weights")
    def state() -> dict[str, object]:
        return receiver.state.document()

    @router.get("/weights/plan")
    def plan() -> Response:
        return Response(receiver.plan_document, media_type="application/json")

    @router.post("/weights")
    def update(http: Request) -> dict[str, int]:
        # No web page can make a browser send this type to another origin.
        if http.headers.get("content-type") != MEDIA_TYPE:
            raise Refusal(415, f"An update has the type {MEDIA_TYPE}. lowroll.connect sends one.")
        try:
            version = receiver.receive(_Body(http).read)
        except LowrollError:
            service.metrics.updates.labels("refused").inc()
            raise
        service.metrics.updates.labels("landed").inc()
        return {"version": version}

    return router
