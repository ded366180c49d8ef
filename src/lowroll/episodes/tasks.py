"""Running many episodes on the calling thread, and the user's code on others.

A task is a generator that yields each future that it waits for. asyncio cannot serve here: the
engine's steps must stay on the calling thread, where a notebook already runs an event loop.
"""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from lowroll.errors import LowrollError, short_message

POLL_SECONDS = 0.02

T = TypeVar("T")
Task = Generator[Future[Any], None, T]


def wait(future: Future[T]) -> Task[T]:
    """Suspend a task until a future is done, and return its result."""
    if not future.done():
        yield future
    return future.result()


def done(result: T) -> Future[T]:
    """Wrap a result that is already there."""
    future: Future[T] = Future()
    future.set_result(result)
    return future


class Call(Future[Any]):
    """The result of the user's code, or a `LowrollError` if `what` raised or is overdue."""

    def __init__(self, what: str, timeout: float) -> None:
        super().__init__()
        self._what = what
        self._timeout = timeout
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time since the call began."""
        return time.monotonic() - self._start

    def check_deadline(self) -> None:
        """Fail the call if its time is up. Whatever it returns later is dropped."""
        if self.seconds > self._timeout:
            self._fail(f"did not return within {self._timeout:g} s")

    def settle(self, result: Any, error: BaseException | None) -> None:
        """Record what the code returned or raised, unless nobody waits for it any longer."""
        self.check_deadline()  # which the waiting thread may have been too busy to do
        if error is None:
            with suppress(InvalidStateError):
                self.set_result(result)
        else:
            name, message = type(error).__name__, short_message(error).rstrip(".")
            self._fail(f"raised {name}" if message == name else f"raised {name}: {message}", error)

    def _fail(self, problem: str, cause: BaseException | None = None) -> None:
        failure = LowrollError(f"{self._what} {problem}.")
        failure.__cause__ = cause
        with suppress(InvalidStateError):
            self.set_exception(failure)


class Worker:
    """A daemon thread that runs one episode's calls in turn, so they may share thread-bound state.

    A thread cannot be stopped. One that hangs is left behind, and the next call gets another.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Call] | None] | None = None
        self._returned = threading.Event()
        self._call: Call | None = None

    @property
    def busy_seconds(self) -> float:
        """How long the present call has taken, or 0 if there is none."""
        return self._call.seconds if self._call and not self._call.done() else 0

    def call(self, what: str, function: Callable[[], Any]) -> Call:
        """Start a plain or an async function. The previous call must be done or overdue."""
        if self._jobs is None or not self._returned.is_set():
            self.close()
            self._jobs, self._returned = SimpleQueue(), threading.Event()
            arguments = self._jobs, self._returned
            threading.Thread(target=_work, args=arguments, name="lowroll-call", daemon=True).start()
        self._returned.clear()
        self._call = Call(what, self._timeout)
        self._jobs.put((function, self._call))
        return self._call

    def close(self) -> None:
        """Give up any call, and let the thread end once that has returned."""
        if self._call:
            self._call.cancel()
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None


def _work(jobs: SimpleQueue[Any], returned: threading.Event) -> None:
    for function, call in iter(jobs.get, None):
        outcome = _run(function, call)
        returned.set()
        call.settle(*outcome)


def _run(function: Callable[[], Any], call: Call) -> tuple[Any, BaseException | None]:
    """Return a function's result or its error. Async code is cancelled if the call is given up."""
    try:
        if not inspect.isawaitable(result := function()):
            return result, None
        with _loop_lock:
            loop = _event_loop(os.getpid())
        running = asyncio.run_coroutine_threadsafe(_outcome(result), loop)
        call.add_done_callback(lambda _: running.cancel())
        return running.result()
    except BaseException as error:  # also a tool's `sys.exit`
        return None, error


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:  # SystemExit would stop the loop for everyone
        return None, error


_loop_lock = threading.Lock()


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Start a process's one loop. It outlives a run, as async clients are bound to their loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lowroll-async", daemon=True).start()
    return loop


class TaskGroup:
    """Tasks that take turns on the thread that calls `advance`."""

    def __init__(self) -> None:
        self._waiting: dict[Future[Any], Task[object]] = {}
        self._done: SimpleQueue[Future[Any]] = SimpleQueue()

    def __len__(self) -> int:
        return len(self._waiting)

    def run(self, task: Task[object]) -> None:
        """Run a task until it waits or ends. Its errors are raised here, or from `advance`."""
        if (future := next(task, None)) is not None:
            self._waiting[future] = task
            future.add_done_callback(self._done.put)

    def advance(self, block: bool) -> None:
        """Resume the tasks whose futures are done. With `block`, wait a moment for the first."""
        for future in self._waiting:
            if isinstance(future, Call):
                future.check_deadline()
        with suppress(Empty):
            self._done.put(self._done.get(block, POLL_SECONDS))
        for _ in range(self._done.qsize()):
            self.run(self._waiting.pop(self._done.get()))
