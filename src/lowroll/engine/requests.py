"""The requests that an `EngineCore` serves."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from lowroll.engine.sampler import SampleState


@dataclass(eq=False, kw_only=True)
class EngineRequest:
    """The base of requests. Any thread may set `cancelled`, or wait for `done` and read `error`.

    `notify` is called by whichever thread runs the step, whenever the request has new output.
    """

    notify: Callable[[], object] = lambda: None
    cancelled: bool = False
    done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None

    def end(self, error: BaseException | None = None) -> None:
        """Mark the request as done, or as failed, and wake whoever waits for it."""
        self.error = error
        self.done.set()
        self.notify()


@dataclass(eq=False, kw_only=True)
class SampleRequest(EngineRequest):
    """A request to generate or to score samples.

    Attributes:
        samples: all of them, a prompt's first one before its forks.
        finished: those that have ended, in that order.
        num_tokens_done: its progress, out of the sum of their `max_tokens`. A sample that ends
            early counts in full.
    """

    samples: list[SampleState]
    finished: list[SampleState] = field(default_factory=list)
    num_tokens_done: int = 0


@dataclass(eq=False, kw_only=True)
class ControlRequest(EngineRequest):
    """A change to the engine, made between two steps.

    Attributes:
        action: makes the change, such as a swap of weights.
        running: what becomes of running requests: `wait`, `abort` or `keep`. A paused engine could
            wait for ever, so there `wait` keeps them.
        clears_cache: whether all that is cached is dropped first, and so is computed again.
    """

    action: Callable[[], object]
    running: str = "wait"
    clears_cache: bool = True
