"""The prefix cache: which computed tokens a new sequence can start from.

Full pages are cached under a hash of their tokens and of all that came before. A finished sequence
also leaves its *ending*: its partly filled last page and, in a recurrent model, its state. A prompt
that extends those tokens, as an episode's next turn does, resumes from exactly there.

A recurrent state exists only for a sequence's latest token, so such a model can start only where a
state was kept: at an ending, or at the *branch point*, where prompts that begin alike part. The
second of those prompts finds the first one's pages without a state, and leaves its own there.
"""

import hashlib
from array import array
from typing import NamedTuple

from lowroll.engine.pages import PagePool
from lowroll.engine.sequence import Sequence
from lowroll.kernels import PAGE_SIZE


class Prefix(NamedTuple):
    """The key of a page or a state: how many tokens end in it, and the hash of them all."""

    length: int
    digest: bytes


class PrefixCache:
    """The pools of pages and of states, and what of them is cached under which tokens."""

    def __init__(self, num_pages: int, num_states: int) -> None:
        self.pages = PagePool[Prefix](num_pages)
        self.states = PagePool[Prefix](num_states)
        # Only the latest is kept, in the one state that a full batch leaves over.
        self._branch_point: Prefix | None = None

    def reset(self) -> None:
        """Free every page and state, and forget every prefix."""
        self.pages.reset()
        self.states.reset()
        self._branch_point = None

    def expect_continuations(self) -> None:
        """Let endings take every state that is free."""
        self.states.max_evictable = self.states.num_pages

    def attach(self, sequence: Sequence) -> None:
        """Give a sequence that holds nothing its longest cached prefix."""
        pages = []
        for length in range(PAGE_SIZE, sequence.logits_from + 1, PAGE_SIZE):
            if (page := self.pages.cached_page(_prefix(sequence, length))) is None:
                break
            pages.append(page)
        length = len(pages) * PAGE_SIZE
        in_next_page = range(min(sequence.logits_from, length + PAGE_SIZE - 1), length, -1)
        endings = (n for n in in_next_page if _prefix(sequence, n) in self.pages.cached_keys)
        length = next(endings, length)
        if self.states.num_pages:
            length = self._attach_state(sequence, length)
        pages = pages[: length // PAGE_SIZE]
        if length % PAGE_SIZE:
            pages += _look_up(self.pages, _prefix(sequence, length))
        sequence.block_table = self.pages.share(pages)
        sequence.num_computed_tokens = length

    def _attach_state(self, sequence: Sequence, cached_length: int) -> int:
        """Give a sequence the latest state within its cached pages, and return its position."""
        lengths = {key.length for key in self.states.cached_keys if key.length <= cached_length}
        length = 0
        for key in (_prefix(sequence, each) for each in sorted(lengths, reverse=True)):
            if key in self.states.cached_keys and key in self.pages.cached_keys:
                sequence.state_rows = self.states.share(_look_up(self.states, key))
                length = key.length
                break
        # An ending's page outlasts its state, and so shows a continuation that came too late.
        if extends_ending := cached_length % PAGE_SIZE > 0:
            self.expect_continuations()
        # A few prompts that have a little more in common must not take the state from all others.
        branches = not extends_ending and cached_length > 2 * length
        sequence.branch_point = cached_length if branches else 0
        return length

    def take_ending(self, sequence: Sequence) -> None:
        """Have a sequence that was attached at an ending use up one claim on it."""
        length = sequence.num_computed_tokens
        is_at_ending = sequence.state_rows or length % PAGE_SIZE
        if is_at_ending and _prefix(sequence, length) != self._branch_point:
            self._unclaim(sequence, length)

    def cache_full_pages(self, sequence: Sequence, positions: range) -> None:
        """Cache the pages that these positions fill."""
        for index in range(positions.start // PAGE_SIZE, positions.stop // PAGE_SIZE):
            key = _prefix(sequence, (index + 1) * PAGE_SIZE)
            self.pages.cache_page(key, sequence.block_table[index])

    def keep_branch_point(self, sequence: Sequence) -> None:
        """Cache the state of a sequence that has reached its branch point, in place of the last."""
        self.states.unclaim(filter(None, [self._branch_point]))
        self._branch_point = _prefix(sequence, sequence.branch_point)
        sequence.state_rows = self.states.claim([self._branch_point], sequence.state_rows)
        sequence.branch_point = 0

    def keep_ending(self, sequence: Sequence) -> None:
        """Cache all that a finished sequence has computed, and claim it for one continuation.

        Samples with the same tokens leave one ending, with a claim for each of them.
        """
        sequence.ending_length = length = sequence.num_computed_tokens
        keys = _page_keys(sequence, length)
        sequence.block_table = self.pages.claim(keys, sequence.block_table)
        if sequence.state_rows:
            sequence.state_rows = self.states.claim(keys[-1:], sequence.state_rows)

    def drop_ending(self, sequence: Sequence) -> None:
        """Give up the claim of a finished sequence that will not be continued."""
        self._unclaim(sequence, sequence.ending_length)
        sequence.ending_length = 0

    def _unclaim(self, sequence: Sequence, length: int) -> None:
        keys = _page_keys(sequence, length)
        self.pages.unclaim(keys)
        self.states.unclaim(keys[-1:])


def share_branch_point(first: Sequence, second: Sequence) -> bool:
    """Tell whether two sequences are both on their way to the same branch point."""
    length = first.branch_point
    return 0 < length == second.branch_point and _prefix(first, length) == _prefix(second, length)


def _look_up(pool: PagePool[Prefix], key: Prefix) -> list[int]:
    """Return the page that holds a prefix, in a list that is empty if none does."""
    return [] if (page := pool.cached_page(key)) is None else [page]


def _page_keys(sequence: Sequence, length: int) -> list[Prefix]:
    """Return the key of each page that a sequence's first `length` tokens take."""
    starts = range(0, length, PAGE_SIZE)
    return [_prefix(sequence, min(length, start + PAGE_SIZE)) for start in starts]


def _prefix(sequence: Sequence, length: int) -> Prefix:
    """Return the key of a sequence's first `length` tokens. Full pages are hashed only once."""
    hashes = sequence.page_hashes
    if not hashes:
        salt = sequence.cache_salt.encode(errors="surrogatepass")
        hashes.append(hashlib.blake2b(salt, digest_size=16, person=b"salt").digest())
    num_full, rest = divmod(length, PAGE_SIZE)
    while (known := len(hashes) - 1) < num_full:
        hashes.append(_hash(hashes[-1], sequence.ids[known * PAGE_SIZE : (known + 1) * PAGE_SIZE]))
    if rest:
        return Prefix(length, _hash(hashes[num_full], sequence.ids[length - rest : length]))
    return Prefix(length, hashes[num_full])


def _hash(parent_hash: bytes, tokens: list[int]) -> bytes:
    """Hash a page's tokens and, through the previous page's hash, all that came before."""
    return hashlib.blake2b(parent_hash + array("q", tokens).tobytes(), digest_size=16).digest()
