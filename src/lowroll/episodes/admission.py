"""Which episodes may sample now, so that the engine's cache can keep their earlier turns.

If more took turns than it can keep, each would evict the others and all would be computed again at
every turn. So only the oldest have a seat, and the rest wait, unopened or between two turns.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import fmean

from lowroll.episodes.limits import Limits
from lowroll.episodes.tasks import Worker

# An episode that has waited this long for its environment gives up its seat until that answers.
_PATIENCE_SECONDS = 1.0
_LEAST_TURNS_EXPECTED = 4


@dataclass
class _Open:
    """An open episode, with its share of its prompt's tokens, and those that it adds a turn."""

    worker: Worker
    prompt_share: int
    per_turn: float


class Admission:
    """Keeps the open episodes, oldest first, and counts the seats from how long they grow.

    Args:
        capacity: counts the episodes of a given length that the engine can keep.
        max_tokens: the most tokens in a turn.
        limits: the call's limits.
    """

    def __init__(self, capacity: Callable[[int], int], max_tokens: int, limits: Limits) -> None:
        self._capacity = capacity
        self._max_tokens = max_tokens
        self._limits = limits
        self._open: dict[int, _Open] = {}
        self._unseated: dict[int, tuple[Future[None], int]] = {}
        self._num_ended = self._most_added = self._most_turns = 0

    def has_room(self, n: int) -> bool:
        """Tell whether `n` more episodes may open. They always may if none is open."""
        if self._open and len(self._open) + n > self._limits.max_concurrent:
            return False
        num_active = len(self._active())
        return num_active == 0 or num_active + n <= self._num_seats()

    def open(self, index: int, prompt_share: int) -> Worker:
        """Open an episode that has this many tokens of a shared prompt, and give it a worker."""
        worker = Worker(self._limits.timeout)
        self._open[index] = _Open(worker, prompt_share, per_turn=self._max_tokens)
        return worker

    def record(self, index: int, turns: int, added: int) -> None:
        """Note how many tokens an episode has added to its prompt, in so many turns."""
        self._open[index].per_turn = added / turns
        self._most_added = max(self._most_added, added)
        self._most_turns = max(self._most_turns, turns)

    def seat(self, index: int, together: int = 1) -> Future[None]:
        """Return a future that is done once an episode may take its next turn.

        It may be the last of several that start `together`, which need not wait for each other.
        """
        future: Future[None] = Future()
        self._unseated[index] = future, together
        self.fill_seats()
        return future

    def fill_seats(self) -> None:
        """Wake the waiting episodes that are now among the oldest."""
        if self._unseated:
            num_seats = self._num_seats()
            for rank, index in enumerate(self._active()):
                if index in self._unseated and rank < max(num_seats, self._unseated[index][1]):
                    self._unseated.pop(index)[0].set_result(None)

    def end(self, index: int) -> None:
        """Close an episode."""
        self._open.pop(index).worker.close()
        self._num_ended += 1

    def close(self) -> None:
        """Close the episodes that are still open."""
        for index in list(self._open):
            self.end(index)

    def _active(self) -> list[int]:
        """List the open episodes, oldest first, except those that only a slow call holds up."""
        return [
            index
            for index, each in self._open.items()
            if index in self._unseated or each.worker.busy_seconds < _PATIENCE_SECONDS
        ]

    def _num_seats(self) -> int:
        """Count the seats, for episodes as long as the longest so far.

        Until most have ended, that may be far from the end, so the open ones are projected to twice
        as many turns. To assume all of `max_turns` would starve the batch.
        """
        added: float = self._most_added
        if self._num_ended < len(self._open):
            turns = min(self._limits.max_turns, max(_LEAST_TURNS_EXPECTED, 2 * self._most_turns))
            added = max(added, turns * fmean(each.per_turn for each in self._open.values()))
        tokens_each = round(added + fmean(each.prompt_share for each in self._open.values()))
        return max(1, self._capacity(tokens_each))
