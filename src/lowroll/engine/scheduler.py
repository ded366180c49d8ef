"""Continuous batching: which tokens each step computes, and in which pages."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from lowroll.engine.cache import KVCache, pages_for
from lowroll.engine.pages import PagePool, page_key
from lowroll.engine.sequence import Chunk, Sequence
from lowroll.kernels import PAGE_SIZE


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


class Scheduler:
    """Serves sequences in their order of arrival.

    When the cache is full the youngest gives up its pages. No sequence is longer than the whole
    cache, so the oldest can always go on.

    Recurrent states are held like pages, and copied when a fork first writes to one. They exist
    only for a sequence's latest token, so such models have no prefix cache.
    """

    def __init__(self, memory: KVCache, max_tokens: int, max_sequences: int) -> None:
        self.memory, self.max_tokens = memory, max_tokens
        self.pool, self.states = PagePool(memory.page_count), PagePool(memory.state_count)
        # One state is left for the forks that wait for their turn.
        self.max_sequences = min(max_sequences, (memory.state_count or max_sequences + 1) - 1)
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
        self.states.clear()

    def start_over(self) -> None:
        """Forget all that was computed. Running sequences will be computed again."""
        while self.running:
            self._preempt(self.running.pop())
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
            fork.state, fork.computed = self.states.share(sequence.state), sequence.computed
        if forks:
            after = self.running.index(sequence) + 1
            self.running[after:after] = forks
        return forks

    def finish(self, sequence: Sequence) -> None:
        """Also one that is waiting, or a fork that has not begun."""
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
                break
        self._release(sequence)

    def _admit(self) -> bool:
        """Start the next waiting sequence on its longest cached prefix, if the rest will fit."""
        if not self.waiting or self.states.free == 0 < self.states.count:
            return False
        sequence, cached = self.waiting[0], []
        for index in range(sequence.logits_from // PAGE_SIZE):
            if (page := self.pool.find(self._key(sequence, index))) is None:
                break
            cached.append(page)
        sequence.pages, sequence.computed = self.pool.share(cached), len(cached) * PAGE_SIZE
        if pages_for(len(sequence.ids)) - len(cached) > self.pool.free:
            self._release(sequence)
            return False
        sequence.state = [self.states.take()] if self.states.count else []
        self.stats.cached_tokens += sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _reserve(self, sequence: Sequence, positions: range) -> bool:
        pages, pool = sequence.pages, self.pool
        shares_last = positions.start % PAGE_SIZE > 0 and pool.is_shared(pages[-1])
        growth = pages_for(positions.stop) - len(pages)
        shares_state = any(map(self.states.is_shared, sequence.state))
        if growth + shares_last > pool.free or shares_state > self.states.free:
            return False
        if shares_last:
            pages[-1] = pool.copy(pages[-1], self.memory.copy_page)
        if shares_state:
            sequence.state = [self.states.copy(sequence.state[0], self.memory.copy_state)]
        pages.extend(pool.take() for _ in range(growth))
        # A layer writes the whole step's keys before it attends to any, so a page that this step
        # fills can already serve another sequence in the same step.
        filled = range(positions.start // PAGE_SIZE, positions.stop // PAGE_SIZE)
        for index in () if sequence.state else filled:
            pool.remember(self._key(sequence, index), pages[index])
        sequence.computed = positions.stop
        return True

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.keys
        while (known := len(keys)) <= index:
            tokens = sequence.ids[known * PAGE_SIZE : (known + 1) * PAGE_SIZE]
            keys.append(page_key(keys[-1] if keys else b"", tokens))
        return keys[index]

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.stats.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self.states.release(sequence.state)
        sequence.pages, sequence.state, sequence.computed = [], [], 0
