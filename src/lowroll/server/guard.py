"""What every request passes first: the key, and the limits on its body."""

import hmac
from dataclasses import dataclass

import anyio
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowroll.server.refusals import Refusal
from lowroll.server.settings import Settings

_OPEN = "/health"
_UPDATES = "/weights"  # the plan bounds an update's size


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, path = Headers(scope=scope), scope["path"]
        if path != _OPEN and not self._has_key(headers):
            refusal = Refusal(401, "This server needs its key, as 'Authorization: Bearer KEY'.")
            return await refusal.response()(scope, receive, send)
        limit = None if path == _UPDATES else self.settings.max_body_bytes
        return await self.app(scope, self._limited(receive, headers, limit), send)

    def _has_key(self, headers: Headers) -> bool:
        if self.settings.api_key is None:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given, expected = key.strip().encode("latin-1"), self.settings.api_key.encode()
        return hmac.compare_digest(given, expected) and scheme.lower() == "bearer"

    def _limited(self, receive: Receive, headers: Headers, limit: int | None) -> Receive:
        size, more = 0, True

        def check(size: int) -> None:
            if limit is not None and size > limit:
                raise HTTPException(413, f"The body is larger than {limit:,} bytes")

        async def limited() -> Message:
            nonlocal size, more
            if not more:  # only a disconnection can follow
                return await receive()
            check(int(headers.get("content-length", 0)))
            with anyio.move_on_after(seconds := self.settings.stall_seconds):
                message = await receive()
                size, more = size + len(message.get("body", b"")), message.get("more_body", False)
                check(size)
                return message
            raise HTTPException(408, f"Nothing arrived for {seconds:g} seconds")

        return limited
