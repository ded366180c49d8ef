"""Dividing work: into batches that fit a budget of tokens, and evenly among workers."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def token_batches(
    items: Iterable[Item], length: Callable[[Item], int], budget: int, *, padded: bool
) -> Iterator[list[Item]]:
    """Group items in order into batches of at most `budget` tokens.

    In a `padded` batch every item counts as the longest. An item past the budget goes alone.
    """
    batch: list[Item] = []
    longest = total = 0
    for item in items:
        tokens = length(item)
        size = max(longest, tokens) * (len(batch) + 1) if padded else total + tokens
        if batch and size > budget:
            yield batch
            batch = []
            longest = total = 0
        batch.append(item)
        longest = max(longest, tokens)
        total += tokens
    if batch:
        yield batch


def split_evenly(count: int, parts: int) -> list[range]:
    """Split `range(count)` into consecutive ranges whose lengths differ by at most one."""
    return [range(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
