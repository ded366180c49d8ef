"""Continuous batching: which tokens each step computes, and in which pages."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lowroll.engine.pages import PagePool, page_key
from lowroll.engine.sequence import Chunk, Sequence
from lowroll.kernels import PAGE


@dataclass
class Stats:
    """Running totals.

    Attributes:
        computed_tokens: tokens that went through the model.
        cached_tokens: tokens that the prefix cache served instead.
        preemptions: times that a sequence gave up its pages, to be computed again later.
    """

    computed_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Scheduler:
    """Serves sequences in their order of arrival.

    When the cache is full the youngest gives up its pages. No sequence is longer than the whole
    cache, so the oldest can always go on.
    """

    def __init__(
        self, pages: int, max_tokens: int, max_sequences: int, copy_page: Callable[[int, int], None]
    ) -> None:
        self.max_tokens, self.max_sequences, self.copy_page = max_tokens, max_sequences, copy_page
        self.pool = PagePool(pages)
        self.stats = Stats()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.waiting.extend(sequences)

    def clear(self) -> None:
        """Drop every sequence and every cached prefix."""
        self.waiting.clear()
        self.running.clear()
        self.pool.clear()

    def schedule(self) -> list[Chunk]:
        """The next step, which the caller must then run; empty when all are finished."""
        chunks: list[Chunk] = []
        budget, preemptions = self.max_tokens, self.stats.preemptions
        while budget and len(chunks) < self.max_sequences:
            if len(chunks) == len(self.running) and (
                self.stats.preemptions > preemptions or not self._admit()
            ):
                break
            sequence = self.running[len(chunks)]
            positions = range(sequence.computed, min(len(sequence.ids), sequence.computed + budget))
            if self._reserve(sequence, positions):
                chunks.append(Chunk(sequence, positions))
                budget -= len(positions)
            else:
                self._preempt(self.running.pop())
        self.stats.computed_tokens += self.max_tokens - budget
        return chunks

    def fork(self, sequence: Sequence) -> list[Sequence]:
        """Start the sequences that waited for this one's prompt, on the same pages."""
        forks, sequence.forks = sequence.forks, []
        for fork in forks:
            fork.pages, fork.keys = self.pool.share(sequence.pages), list(sequence.keys)
            fork.computed = sequence.computed
        if forks:
            after = self.running.index(sequence) + 1
            self.running[after:after] = forks
        return forks

    def finish(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._release(sequence)

    def _admit(self) -> bool:
        """Start the next waiting sequence on its longest cached prefix, if the rest will fit."""
        if not self.waiting:
            return False
        sequence, cached = self.waiting[0], []
        for index in range(sequence.logits_from // PAGE):
            if (page := self.pool.find(self._key(sequence, index))) is None:
                break
            cached.append(page)
        sequence.pages, sequence.computed = self.pool.share(cached), len(cached) * PAGE
        if pages_for(len(sequence.ids)) - len(cached) > self.pool.free:
            self._release(sequence)
            return False
        self.stats.cached_tokens += sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _reserve(self, sequence: Sequence, positions: range) -> bool:
        pages, pool = sequence.pages, self.pool
        shares_last = positions.start % PAGE > 0 and pool.is_shared(pages[-1])
        growth = pages_for(positions.stop) - len(pages)
        if growth + shares_last > pool.free:
            return False
        if shares_last:
            shared, pages[-1] = pages[-1], pool.take()
            self.copy_page(shared, pages[-1])
            pool.release([shared])
        pages.extend(pool.take() for _ in range(growth))
        # A layer writes the whole step's keys before it attends to any, so a page that this step
        # fills can already serve another sequence in the same step.
        for index in range(positions.start // PAGE, positions.stop // PAGE):
            pool.remember(self._key(sequence, index), pages[index])
        sequence.computed = positions.stop
        return True

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.keys
        while (known := len(keys)) <= index:
            tokens = sequence.ids[known * PAGE : (known + 1) * PAGE]
            keys.append(page_key(keys[-1] if keys else b"", tokens))
        return keys[index]

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.stats.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
