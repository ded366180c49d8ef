"""The worker processes of one reward function.

A process, unlike a thread, can be stopped at a time limit, and cannot take the trainer with it.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import psutil

from lowroll.errors import LowrollError
from lowroll.rewards.forms import FORMS, Call, Parameters
from lowroll.utils import memory

Outcome = dict[str, Any]
"""A call's `value` with what it logged; or its `failure` and `detail`; or that it `timed_out`."""

ASYNC_CALLS = 64
"""How many calls of an async function one worker has in flight."""
_ASYNC_GRACE_SECONDS = 2  # an async call is cancelled at the limit, without a loss of the others
_EXIT_SECONDS = 2


class _Worker:
    """One process at a time: after one has died, the next call starts another."""

    def __init__(self, name: str, options: Mapping[str, Any], seconds: float) -> None:
        self._name, self._options, self._seconds = name, dict(options), seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed, self._is_busy = False, False

    def start(self) -> dict[str, Any]:
        """Load the function, and give its description."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lowroll.rewards.worker", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the trainer, which then closes its workers
        )
        reply = self._ask((sys.path, self._name, self._options, self._seconds))
        if reply is None or "failure" in reply:
            cause = reply["failure"] if reply else f"importing it {self._ending()}"
            raise LowrollError(f"Cannot use {self._name!r} as the reward ({cause}). {FORMS}")
        return reply

    def call(self, calls: Sequence[Call], limit: float) -> list[Outcome]:
        if self._process is None or self._process.poll() is not None:
            self._release()
            self.start()
        timer = threading.Timer(limit, self._kill)
        started = time.monotonic()
        timer.start()
        try:
            reply = self._ask(list(calls))
        finally:
            timer.cancel()
            timer.join()
        if reply is not None:
            return reply
        if time.monotonic() - started >= limit:
            return [{"timed_out": True}] * len(calls)
        return [{"failure": self._ending(), "detail": "A reward must return its score."}]

    def _ask(self, request: Any) -> Any:
        """Give the reply, or None if the process ended without one."""
        process, self._is_busy = self._process, True
        if process is None or self._is_closed:
            return None
        assert process.stdin
        assert process.stdout
        with suppress(OSError, ValueError):
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply = json.loads(process.stdout.readline())
            self._is_busy = False
            return reply
        return None

    def _ending(self) -> str:
        """Say how the process ended. Its pipes close before its status is set."""
        status = 0
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            self._kill()
            status = self._process.returncode
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def _kill(self) -> None:
        """Kill the process, and those that it started, such as a program under test."""
        if process := self._process:
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @property
    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss if self._process else 0
        return 0

    def _release(self) -> None:
        """End the process. An idle one has a moment to run its exit handlers."""
        if process := self._process:
            if not self._is_busy and process.stdin:
                with suppress(OSError, subprocess.TimeoutExpired):
                    process.stdin.close()
                    process.wait(_EXIT_SECONDS)
            self._kill()
            with suppress(OSError), process:  # which closes its pipes
                pass

    def close(self) -> None:
        self._is_closed = True
        self._release()


class Pool:
    """Runs calls of one function, each within a time limit.

    It starts with one worker. Whenever calls have waited for as long as a worker takes to start,
    it doubles their number, up to `most` and while memory lasts. So a quick function costs one
    process, and a reward model is not loaded eight times for nothing.

    Attributes:
        parameters: the function's signature, without what the options fill.
        options: the names of the options that it took.
    """

    def __init__(self, name: str, options: Mapping[str, Any], most: int, seconds: float) -> None:
        self._most, self._seconds = most, seconds
        self._workers = [_Worker(name, options, seconds) for _ in range(most)]
        self._running, self._threads = 1, ThreadPoolExecutor(most, "lowroll-reward")
        started = time.monotonic()
        try:
            description = self._workers[0].start()
        except BaseException:
            self.close()
            raise
        self._start_seconds = time.monotonic() - started
        self.parameters = Parameters(**description["parameters"])
        self.options: list[str] = description["options"]

    def run(self, calls: Sequence[Call], stop_at_timeout: bool) -> list[Outcome | None]:
        """Give each call's outcome. After a failure, those that had not begun have None."""
        is_async = self.parameters.is_async
        size = ASYNC_CALLS if is_async else 1
        limit = self._seconds + _ASYNC_GRACE_SECONDS * is_async
        waiting = deque(range(0, len(calls), size))
        outcomes: list[Outcome | None] = [None] * len(calls)

        def drain(worker: _Worker) -> None:
            with suppress(IndexError):  # nothing is waiting
                while True:
                    first = waiting.popleft()
                    own = worker.call(calls[first : first + size], limit)
                    outcomes[first : first + len(own)] = own
                    if any("failure" in o or (stop_at_timeout and "timed_out" in o) for o in own):
                        waiting.clear()

        pending = {self._threads.submit(drain, each) for each in self._workers[: self._running]}
        try:
            while pending:
                ended, pending = wait(pending, self._start_seconds, FIRST_EXCEPTION)
                for each in ended:
                    each.result()
                pending |= {self._threads.submit(drain, each) for each in self._more(len(waiting))}
        finally:
            waiting.clear()
        return outcomes

    def _more(self, waiting: int) -> list[_Worker]:
        """Take more workers into use, as long as they would leave half of the free memory."""
        count = min(waiting, self._running, self._most - self._running)
        if count:
            size = max(1, self._workers[0].resident_bytes)
            count = min(count, memory.available() // (2 * size))
        self._running += count
        return self._workers[self._running - count : self._running]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
