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
from dataclasses import dataclass
from typing import Any

import psutil

from lowroll.errors import LowrollError
from lowroll.rewards.forms import FORMS_HINT, Call, Outcome, RewardSignature
from lowroll.utils import memory

# One worker has this many calls of an async function in flight.
_MAX_ASYNC_CALLS = 64
# The worker itself cancels a slow async call, so that killing it does not lose the others.
_ASYNC_GRACE_SECONDS = 2
_EXIT_SECONDS = 2


class WorkerPool:
    """The workers that run one function's calls, each call within a time limit.

    It starts with one worker. Whenever calls have waited for as long as a worker takes to start,
    it doubles their number, up to `size` and while memory lasts. So a quick function costs one
    process, and a reward model is not loaded eight times for nothing.

    Attributes:
        signature: the function's, without the parameters that the options fill.
        options: the names of the options that it took.
    """

    def __init__(self, name: str, options: Mapping[str, Any], size: int, timeout: float) -> None:
        self._timeout = timeout
        self._workers = [_WorkerHandle(name, dict(options), timeout) for _ in range(size)]
        self._num_active = 1
        self._threads = ThreadPoolExecutor(size, "lowroll-reward")
        started = time.monotonic()
        try:
            description = self._workers[0].start()
        except BaseException:
            self.close()
            raise
        self._start_seconds = time.monotonic() - started
        self.signature = RewardSignature(**description["signature"])
        self.options: list[str] = description["options"]

    def run(self, calls: Sequence[Call], stop_at_timeout: bool) -> list[Outcome | None]:
        """Return each call's outcome. After a failure, those that had not begun have None."""
        chunk_size = _MAX_ASYNC_CALLS if self.signature.is_async else 1
        timeout = self._timeout + (_ASYNC_GRACE_SECONDS if self.signature.is_async else 0)
        waiting = deque(range(0, len(calls), chunk_size))
        outcomes: list[Outcome | None] = [None] * len(calls)

        def drain(worker: _WorkerHandle) -> None:
            with suppress(IndexError):  # Nothing is waiting any more.
                while True:
                    start = waiting.popleft()
                    chunk = worker.call(calls[start : start + chunk_size], timeout)
                    outcomes[start : start + len(chunk)] = chunk
                    if any("failure" in o or (stop_at_timeout and "timed_out" in o) for o in chunk):
                        waiting.clear()

        pending = {self._threads.submit(drain, w) for w in self._workers[: self._num_active]}
        try:
            while pending:
                done, pending = wait(pending, self._start_seconds, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                pending |= {self._threads.submit(drain, w) for w in self._grow(len(waiting))}
        finally:
            waiting.clear()
        return outcomes

    def _grow(self, num_waiting: int) -> list["_WorkerHandle"]:
        """Take more workers into use, as long as they would leave half of the free memory."""
        idle = self._workers[self._num_active :]
        count = min(num_waiting, self._num_active, len(idle))
        if count:
            worker_bytes = max(1, self._workers[0].resident_bytes)
            count = min(count, memory.available() // (2 * worker_bytes))
        self._num_active += count
        return idle[:count]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()


@dataclass
class _WorkerHandle:
    """The trainer's end of one worker. After its process has died, the next call starts another."""

    name: str
    options: dict[str, Any]
    timeout: float
    _process: subprocess.Popen[bytes] | None = None
    _is_busy: bool = False
    _is_closed: bool = False

    @property
    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss if self._process else 0
        return 0

    def start(self) -> dict[str, Any]:
        """Start a process, have it load the function, and return the function's description."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lowroll.rewards.worker", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the trainer, which then closes its workers.
        )
        reply = self._request((sys.path, self.name, self.options, self.timeout))
        if reply is None or "failure" in reply:
            cause = reply["failure"] if reply else f"importing it {self._describe_exit()}"
            raise LowrollError(f"Cannot use {self.name!r} as the reward ({cause}). {FORMS_HINT}")
        return reply

    def call(self, calls: Sequence[Call], kill_after: float) -> list[Outcome]:
        """Run the calls, killing the process if they take more than `kill_after` seconds."""
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self.start()
        timer = threading.Timer(kill_after, self._kill)
        started = time.monotonic()
        timer.start()
        try:
            reply = self._request(list(calls))
        finally:
            timer.cancel()
            timer.join()
        if reply is not None:
            return reply
        if time.monotonic() - started >= kill_after:
            return [{"timed_out": True}] * len(calls)
        return [{"failure": self._describe_exit(), "detail": "A reward must return its score."}]

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _request(self, message: Any) -> Any:
        """Send a message and return the reply, or None if the process ended without one."""
        self._is_busy = True
        process = self._process
        if process and process.stdin and process.stdout and not self._is_closed:
            with suppress(OSError, ValueError):
                pickle.dump(message, process.stdin)
                process.stdin.flush()
                reply = json.loads(process.stdout.readline())
                self._is_busy = False
                return reply
        return None

    def _describe_exit(self) -> str:
        """Say how the process ended. Its pipes close before its status is set."""
        assert self._process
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

    def _stop(self) -> None:
        """End the process and close its pipes. An idle one has a moment for its exit handlers."""
        if process := self._process:
            with suppress(OSError), process:
                if not self._is_busy and process.stdin:
                    with suppress(OSError, subprocess.TimeoutExpired):
                        process.stdin.close()
                        process.wait(_EXIT_SECONDS)
                self._kill()
