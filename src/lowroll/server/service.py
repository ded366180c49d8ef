"""Between the event loop and the engine's loop, which are on different threads."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator

from anyio import CapacityLimiter
from starlette.types import Receive

from lowroll.engine import Engine, core_of
from lowroll.engine.requests import SampleRequest
from lowroll.server.metrics import Metrics
from lowroll.server.refusals import Refusal
from lowroll.server.settings import Settings

_WRITERS = 2  # threads that write replies, so that one long choice holds up no others


class Service:
    """`queued` counts the sequences that are not done. Only the event loop changes it."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings, self.queued = engine, settings, 0
        self.core = core_of(engine)
        self.requests = self.core.processor
        self.receiver = self.core.receiver
        self.longest = min(self.requests.longest, settings.max_model_len or self.requests.longest)
        self.metrics, self.started = Metrics(self.core), int(time.time())
        self.writers = CapacityLimiter(_WRITERS)
        self._instance = secrets.token_hex(8)
        self._work, self._stopping = threading.Event(), False
        self._watchers: set[asyncio.Task[None]] = set()

    @property
    def fingerprint(self) -> str:
        """The same weights under the same settings have the same one, also after a restart."""
        state = self.receiver.state
        synced = state.digest or f"{self._instance}-{state.version}"
        return self.settings.fingerprint + (f"-{synced}" if state.version else "")

    def stop(self) -> None:
        self._stopping = True
        self._work.set()

    def drive(self) -> None:
        """Run the engine's steps until `stop`."""
        while self._work.wait() and not self._stopping:
            self._work.clear()
            while not (self.core.is_idle or self._stopping):
                try:
                    if not self.core.step():  # an update is taking the turns
                        time.sleep(0.01)
                except Exception as error:  # its requests have been told, and others may succeed
                    logging.getLogger("uvicorn.error").error("A step failed.", exc_info=error)

    def check_room(self, sequences: int) -> None:
        if sequences > (most := self.settings.max_queued_seqs):
            raise Refusal(
                400, f"This asks for {sequences:,} sequences, and the limit is {most:,}.", "n"
            )
        if self.queued + sequences > most:
            raise Refusal(429, f"The queue is full: it holds {self.queued:,} sequences. Try again.")

    def start(self, request: SampleRequest, receive: Receive, streams: bool) -> AsyncIterator[None]:
        """Queue a request, for as long as its client stays. The result yields at any news."""
        self.check_room(count := len(request.samples))
        events, news, start = asyncio.get_running_loop(), asyncio.Event(), time.monotonic()

        def ended() -> None:
            self.queued -= count
            self.metrics.observe(request, time.monotonic() - start)
            news.set()

        def notify() -> None:
            if request.done.is_set():
                events.call_soon_threadsafe(ended)
            elif streams:
                events.call_soon_threadsafe(news.set)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":  # also sent after the response
                pass
            request.cancelled = True

        async def updates() -> AsyncIterator[None]:
            done = False
            while not done:
                await news.wait()
                news.clear()
                done = request.done.is_set()
                if request.error:
                    raise Refusal(500, str(request.error))
                yield

        self._watchers.add(watcher := events.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        self.queued, request.notify = self.queued + count, notify
        self.core.submit(request)
        self._work.set()
        return updates()
