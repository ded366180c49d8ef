"""A reply's JSON, written on worker threads so that the event loop stays free."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from anyio import CapacityLimiter, to_thread

from lowroll.engine.requests import SampleRequest
from lowroll.server.choices import Choice
from lowroll.server.refusals import Refusal
from lowroll.server.schemas import Chat, Completion
from lowroll.server.wire import encoded, encoded_in_steps, event

_TURN_BYTES = 2**16  # what a reply writes before the others get their turn
_LONG = 256  # tokens


class Reply:
    """`writers` limits the threads that write, since each competes with the event loop."""

    def __init__(
        self,
        model: str,
        body: Completion | Chat,
        request: SampleRequest,
        choices: list[Choice],
        writers: CapacityLimiter,
    ) -> None:
        self._body, self._request, self._choices, self._writers = body, request, choices, writers
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, Chat):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * body.stream
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> AsyncIterator[str]:
        """Yield, in parts, the document of a request that is done."""
        yield self._opening()
        separator = ""
        async for pieces in self._news():
            yield separator + ",".join(pieces)
            separator = ","
        yield f'],"usage":{encoded(self._usage())}}}'

    async def events(self, updates: AsyncIterator[None]) -> AsyncIterator[str]:
        """Yield an event for each new piece of a choice, whenever `updates` tells of news."""
        opening, options = self._opening(), self._body.stream_options
        try:
            async for _ in updates:
                async for pieces in self._news():
                    yield "".join(event(opening + piece + "]}") for piece in pieces)
            if options and options.include_usage:
                yield event(encoded({**self._head, "choices": [], "usage": self._usage()}))
        except Refusal as refusal:
            yield event(encoded(refusal.document()))
        yield event("[DONE]")

    def _opening(self) -> str:
        return encoded(self._head).removesuffix("}") + ',"choices":['

    def _usage(self) -> dict[str, int]:
        read = sum(sample.prompt_length for sample in self._request.samples[:: self._body.n])
        written = sum(choice.tokens for choice in self._choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def _news(self) -> AsyncIterator[list[str]]:
        choices = iter(self._choices)
        while not self._request.cancelled:
            pieces, is_done = await to_thread.run_sync(_turn, choices, limiter=self._writers)
            if pieces:
                yield pieces
            if is_done:
                return


def _turn(choices: Iterator[Choice]) -> tuple[list[str], bool]:
    """Write the news of the next few choices, and tell whether those were the last."""
    pieces, size = [], 0
    for choice in choices:
        if piece := choice.take():
            pieces.append(encoded_in_steps(piece) if _is_long(piece) else encoded(piece))
            size += len(pieces[-1])
            if size > _TURN_BYTES:
                return pieces, False
    return pieces, True


def _is_long(piece: dict[str, Any]) -> bool:
    return any(len(entries) > _LONG for entries in (piece["logprobs"] or {}).values())
