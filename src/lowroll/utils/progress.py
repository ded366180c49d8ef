"""How library code reports progress. Only the command draws it."""

from collections.abc import Callable
from typing import Protocol

Advance = Callable[[int], object]
"""A callback that is told how much of one stage of work has just been done."""


class Progress(Protocol):
    """A follower of work in several stages. Its `advance` is an `Advance` for the present one."""

    def begin(self, stage: str, total: int | None = None) -> None:
        """End the present stage and start another, which is complete at `total`."""

    def advance(self, amount: int = 1) -> None:
        """Count work done in the present stage."""


def ignore_progress(amount: int) -> None:
    """Stand in for an `Advance` where nobody is watching."""
