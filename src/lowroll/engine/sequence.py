"""A sequence as the scheduler sees it, and the chunk of it that one step computes."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    """A sequence's tokens, and what it holds of the KV cache.

    Attributes:
        ids: every token so far.
        logits_from: the first position whose logits are still needed. No cache can stand in for it.
        forks: sequences with the same prompt, which wait to share this one's prefill.
        priority: as in vLLM, a lower number leaves the queue sooner.
        cache_salt: it shares cached tokens only with sequences that have the same salt.
        num_computed_tokens: how many tokens have their keys and values in the cache.
        block_table: the pages that hold those tokens, in order.
        state_rows: its row of the recurrent states, once it runs in a model that has them. It is
            a list of at most one, so that rows are shared and freed as pages are.
        page_hashes: the hash of its salt, and then that of its tokens up to each full page's end.
        branch_point: in a recurrent model, the position at which it is yet to leave its state for
            other prompts that begin alike; or 0.
        ending_length: once it has finished, how many of its tokens it left in the prefix cache.
    """

    ids: list[int]
    logits_from: int
    forks: list["Sequence"] = field(default_factory=list)
    priority: int = 0
    cache_salt: str = ""
    num_computed_tokens: int = 0
    block_table: list[int] = field(default_factory=list)
    state_rows: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    branch_point: int = 0
    ending_length: int = 0


@dataclass(frozen=True)
class Chunk:
    """The positions of one sequence that a step computes: many in prefill, and one in decode."""

    sequence: Sequence
    positions: range

    @property
    def logits_positions(self) -> range:
        """The positions whose logits are needed."""
        return range(max(self.positions.start, self.sequence.logits_from), self.positions.stop)
