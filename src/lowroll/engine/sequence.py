"""A sequence on its way through the engine."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    """The scheduler's view of a sequence.

    Attributes:
        ids: every token so far.
        logits_from: the first position whose logits are still wanted. No cache can stand in for it.
        forks: sequences with the same prompt, which wait to share this one's prefill.
        computed: how many tokens have their keys and values in the cache.
        pages: the cache pages that hold them.
        state: its row of the recurrent states, once it runs in a model that has them.
        keys: the prefix cache's key for each full page.
    """

    ids: list[int]
    logits_from: int
    forks: list["Sequence"] = field(default_factory=list)
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    positions: range

    @property
    def wanted(self) -> range:
        """Those of them whose logits are needed."""
        return range(max(self.positions.start, self.sequence.logits_from), self.positions.stop)
