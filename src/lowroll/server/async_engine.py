"""The bridge between the event loop and the engine's loop, which run on different threads."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.types import Receive

from lowroll.engine import Engine, core_of
from lowroll.engine.requests import SampleRequest
from lowroll.server.config import ServerConfig
from lowroll.server.errors import APIError
from lowroll.server.metrics import ServerMetrics


class AsyncEngine:
    """An engine that coroutines submit requests to, while another thread runs its steps.

    Attributes:
        max_model_len: the most tokens in a prompt with its sample.
    """

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.config = config
        self.core = core_of(engine)
        self.metrics = ServerMetrics(self.core)
        engine_limit = self.core.processor.max_model_len
        self.max_model_len = min(engine_limit, config.max_model_len or engine_limit)
        self._format = engine.plan.format
        self._created = int(time.time())
        self._instance_id = secrets.token_hex(8)
        self._num_queued_seqs = 0  # Only the event loop changes it, so it needs no lock.
        self._has_work = threading.Event()
        self._is_draining = False
        self._is_shutting_down = False
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.

    def model_card(self) -> dict[str, Any]:
        """Describe the model for /v1/models.

        The same weights under the same settings have the same fingerprint, also after a restart if
        they were loaded or came whole from a remote sender.
        """
        state = self.core.receiver.state
        synced = f"{self._instance_id}-{state.version}"
        if state.digest:
            synced = state.digest + (state.adapters or "")
        card = {
            "id": self.config.name,
            "object": "model",
            "created": self._created,
            "owned_by": "lowroll",
            "max_model_len": self.max_model_len,
            "max_queued_seqs": self.config.max_queued_seqs,
            "format": self._format,
            "weight_version": state.version,
            "fingerprint": self.config.fingerprint + (f"-{synced}" if state.version else ""),
        }
        if max_episodes := self.core.max_remote_episodes:
            card["max_open_episodes"] = max_episodes
        return card

    def run_busy_loop(self) -> None:
        """Run the engine's steps until `shutdown`."""
        while self._has_work.wait() and not self._is_shutting_down:
            self._has_work.clear()
            if self._is_draining and self.core.is_paused:
                self.core.resume()
            while not (self.core.is_idle or self._is_shutting_down):
                try:
                    if not self.core.step():  # An update's thread is running the steps.
                        time.sleep(0.01)
                except Exception as error:  # Its requests have been told, and others may succeed.
                    logging.getLogger("uvicorn.error").error("A step failed.", exc_info=error)

    def pause(self, mode: str, clear_cache: bool) -> None:
        """Stop sampling, as `EngineCore.pause` does. This blocks, as does `resume`."""
        self.core.pause(mode, clear_cache)
        self._has_work.set()

    def resume(self) -> None:
        self.core.resume()
        self._has_work.set()

    def drain(self) -> None:
        """End any pause from now on, as no client could, so that the open requests finish."""
        self._is_draining = True
        self._has_work.set()

    def shutdown(self) -> None:
        self._is_shutting_down = True
        self._has_work.set()

    def check_capacity(self, num_seqs: int) -> None:
        """Refuse sequences that would never fit in the queue (400), or that do not now (429)."""
        limit = self.config.max_queued_seqs
        queued = self._num_queued_seqs
        if num_seqs > limit:
            message = f"This asks for {num_seqs:,} sequences, and the limit is {limit:,}."
            raise APIError(400, message, "n")
        if queued + num_seqs > limit:
            raise APIError(429, f"The queue is full: it holds {queued:,} sequences. Try again.")

    def submit(self, request: SampleRequest, receive: Receive, stream: bool) -> AsyncIterator[None]:
        """Queue a request, which is aborted if its client disconnects.

        The result yields when the request is done and, with `stream`, whenever it has new tokens.
        """
        self.check_capacity(len(request.samples))
        loop = asyncio.get_running_loop()
        has_output = asyncio.Event()
        started = time.monotonic()

        def finish() -> None:
            self._num_queued_seqs -= len(request.samples)
            self.metrics.observe(request, time.monotonic() - started)
            has_output.set()

        def notify() -> None:  # This runs on the engine's thread.
            if request.done.is_set():
                loop.call_soon_threadsafe(finish)
            elif stream:
                loop.call_soon_threadsafe(has_output.set)

        task = loop.create_task(self._abort_on_disconnect(request, receive))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        self._num_queued_seqs += len(request.samples)
        request.notify = notify
        self.core.submit(request)
        self._has_work.set()
        return _wait_for_outputs(request, has_output)

    async def _abort_on_disconnect(self, request: SampleRequest, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":  # It is also sent after the response.
            pass
        request.cancelled = True
        self._has_work.set()  # A paused engine frees the request too.


async def _wait_for_outputs(request: SampleRequest, event: asyncio.Event) -> AsyncIterator[None]:
    done = False
    while not done:
        await event.wait()
        event.clear()
        done = request.done.is_set()
        if request.error:
            raise APIError(500, str(request.error))
        yield
