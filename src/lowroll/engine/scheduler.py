"""Continuous batching: which tokens each step computes, and in which pages."""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from lowroll.engine.cache import KVCache, pages_for
from lowroll.engine.prefix_cache import PrefixCache, share_branch_point
from lowroll.engine.sequence import Chunk, Sequence
from lowroll.kernels import PAGE_SIZE

_MAX_SCORED_TOKENS = 512
_PRIORITY = attrgetter("priority")


def max_logits(max_batch_tokens: int, max_sequences: int) -> int:
    """Return the most rows of logits in a step. Scoring a long prompt would need one a token."""
    return min(max_batch_tokens, max(max_sequences, _MAX_SCORED_TOKENS))


@dataclass
class Stats:
    """The scheduler's running totals.

    Attributes:
        computed_tokens: tokens that went through the model.
        cached_tokens: tokens that the prefix cache served instead.
        preemptions: times that a sequence gave up its pages, to be computed again later.
    """

    computed_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """A first-come, first-served scheduler with chunked prefill and prefix caching.

    When the cache is full the youngest sequence is preempted, and later recomputed. No sequence is
    longer than the whole cache, so the oldest can always go on.

    Recurrent states are pooled like pages, and copied when a fork first writes to one.
    """

    def __init__(self, kv_cache: KVCache, max_batch_tokens: int, max_sequences: int) -> None:
        self.kv_cache = kv_cache
        self.prefix_cache = PrefixCache(kv_cache.num_pages, kv_cache.num_states)
        self.pool, self.state_pool = self.prefix_cache.pages, self.prefix_cache.states
        self.max_batch_tokens = max_batch_tokens
        self.max_sequences = max_sequences
        if kv_cache.num_states:  # one state is left for unscheduled forks, or the branch point
            self.max_sequences = min(max_sequences, kv_cache.num_states - 1)
        self.stats = Stats()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def max_open_episodes(self, tokens_each: int) -> int:
        """Count the sequences of this length that the cache can keep, running or finished."""
        by_pages = max(1, self.pool.num_pages // pages_for(max(1, tokens_each)))
        return min(by_pages, self.max_sequences) if self.state_pool.num_pages else by_pages

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Queue sequences behind those that are waiting with the same or a lower `priority`."""
        for sequence in sequences:
            insort_right(self.waiting, sequence, key=_PRIORITY)

    def clear(self) -> None:
        """Drop every sequence and every cached prefix."""
        self.waiting.clear()
        self.running.clear()
        self.prefix_cache.reset()

    def preempt_all(self) -> None:
        """Preempt every running sequence and reset the prefix cache, so that all is recomputed."""
        while self.running:
            self._preempt(self.running.pop())
        self.prefix_cache.reset()

    def schedule(self) -> list[Chunk]:
        """Choose the next step's chunks, which the caller must then run; none when all are done."""
        chunks: list[Chunk] = []
        token_budget = self.max_batch_tokens
        logits_budget = max_logits(self.max_batch_tokens, self.max_sequences)
        preempted = False
        while token_budget and logits_budget and len(chunks) < self.max_sequences:
            # Running sequences come first. No other is admitted in a step that has preempted one.
            if len(chunks) == len(self.running) and (preempted or not self._admit()):
                break
            sequence = self.running[len(chunks)]
            start = sequence.num_computed_tokens
            if 0 < start == sequence.branch_point:
                self.prefix_cache.keep_branch_point(sequence)
            stop = sequence.branch_point or len(sequence.ids)
            logits_stop = max(start, sequence.logits_from) + logits_budget
            positions = range(start, min(stop, start + token_budget, logits_stop))
            if self._allocate_slots(sequence, positions):
                chunks.append(Chunk(sequence, positions))
                token_budget -= len(positions)
                logits_budget -= len(chunks[-1].logits_positions)
            else:
                self._preempt(self.running.pop())
                preempted = True
        self.stats.computed_tokens += self.max_batch_tokens - token_budget
        return chunks

    def fork(self, sequence: Sequence) -> list[Sequence]:
        """Start the sequences that waited for this one's prompt, on the same pages."""
        forks, sequence.forks = sequence.forks, []
        for fork in forks:
            fork.block_table = self.pool.share(sequence.block_table)
            fork.state_rows = self.state_pool.share(sequence.state_rows)
            fork.page_hashes = list(sequence.page_hashes)
            fork.num_computed_tokens = sequence.num_computed_tokens
        if forks:
            after = self.running.index(sequence) + 1
            self.running[after:after] = forks
        return forks

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence, and leave its tokens to the prefix cache.

        It may be waiting, or a fork that has not begun.
        """
        if sequence in self.running:
            self.running.remove(sequence)
            self.prefix_cache.keep_ending(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._release(sequence)

    def _admit(self) -> bool:
        """Start the next waiting sequence on its longest cached prefix, if the rest will fit."""
        is_recurrent = self.state_pool.num_pages > 0
        if not self.waiting or (is_recurrent and self.state_pool.num_free == 0):
            return False
        sequence = self.waiting[0]
        self.prefix_cache.attach(sequence)
        lacks_pages = pages_for(len(sequence.ids)) - len(sequence.block_table) > self.pool.num_free
        if lacks_pages or self._awaits_state(sequence):
            self._release(sequence)
            return False
        self.prefix_cache.take_ending(sequence)
        if is_recurrent and not sequence.state_rows:
            sequence.state_rows = [self.state_pool.allocate()]
        self.stats.cached_tokens += sequence.num_computed_tokens
        self.running.append(self.waiting.popleft())
        return True

    def _awaits_state(self, sequence: Sequence) -> bool:
        """Tell whether a running sequence is about to leave the state that this one needs."""
        others = self.running if sequence.branch_point else ()
        return any(share_branch_point(sequence, other) for other in others)

    def _allocate_slots(self, sequence: Sequence, positions: range) -> bool:
        """Give a sequence pages of its own for these positions, or say that there is no room."""
        block_table, state_rows = sequence.block_table, sequence.state_rows
        last = len(block_table) - 1
        continues_page = positions.start % PAGE_SIZE > 0
        copies_page = continues_page and self.pool.is_shared(block_table[last])
        copies_state = any(map(self.state_pool.is_shared, state_rows))
        num_new_pages = pages_for(positions.stop) - len(block_table)
        lacks_pages = num_new_pages + copies_page > self.pool.num_free
        if lacks_pages or copies_state > self.state_pool.num_free:
            return False
        block_table.extend(self.pool.allocate() for _ in range(num_new_pages))
        if continues_page:
            block_table[last] = self.pool.copy_on_write(block_table[last], self.kv_cache.copy_page)
        if state_rows:
            state_rows[0] = self.state_pool.copy_on_write(state_rows[0], self.kv_cache.copy_state)
        # A layer writes the whole step's keys before it attends to any, so a page that this step
        # fills can already serve another sequence in the same step.
        self.prefix_cache.cache_full_pages(sequence, positions)
        sequence.num_computed_tokens = positions.stop
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Free a sequence's pages, and put it first among its priority to be recomputed."""
        self._release(sequence)
        insort_left(self.waiting, sequence, key=_PRIORITY)
        self.stats.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        self.state_pool.release(sequence.state_rows)
        sequence.block_table, sequence.state_rows = [], []
        sequence.num_computed_tokens = 0
