"""What can be asked of the engine's loop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from lowroll.engine.sampler import Sample


@dataclass(eq=False, kw_only=True)
class EngineRequest:
    """Any thread may set `cancelled`, or wait for `done` and then read `error`.

    `notify` is called by whichever thread runs the loop, when there is news.
    """

    notify: Callable[[], object] = lambda: None
    cancelled: bool = False
    done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None

    def end(self, error: BaseException | None = None) -> None:
        self.error = error
        self.done.set()
        self.notify()


@dataclass(eq=False, kw_only=True)
class SampleRequest(EngineRequest):
    """Samples to run together, a prompt's first one before its forks.

    Attributes:
        finished: those that have ended, in that order.
        settled: how many of all their `max_tokens` have been drawn or made needless.
    """

    samples: list[Sample]
    finished: list[Sample] = field(default_factory=list)
    settled: int = 0


@dataclass(eq=False, kw_only=True)
class ControlRequest(EngineRequest):
    """Changes what the model computes, between two steps. No cached prefix outlasts it."""

    action: Callable[[], object]
    running: str = "wait"
