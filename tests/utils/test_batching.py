"""Dividing work by tokens, and among workers."""

from itertools import chain, pairwise

from hypothesis import given
from hypothesis import strategies as st

from lowroll.utils.batching import split_evenly, token_batches


@given(st.lists(st.integers(1, 40)), st.integers(1, 100), st.booleans())
def test_batches_keep_the_order_and_are_as_full_as_the_budget_allows(lengths, budget, padded):
    def size(batch):
        return max(batch) * len(batch) if padded else sum(batch)

    batches = list(token_batches(lengths, int, budget, padded=padded))
    assert [*chain(*batches)] == lengths
    assert all(size(batch) <= budget or len(batch) == 1 for batch in batches)
    assert all(size([*batch, following[0]]) > budget for batch, following in pairwise(batches))


@given(st.integers(0, 100), st.integers(1, 12))
def test_an_even_split_covers_every_index_once(count, parts):
    ranges = split_evenly(count, parts)
    assert len(ranges) == parts
    assert [*chain(*ranges)] == list(range(count))
    assert max(map(len, ranges)) - min(map(len, ranges)) <= 1
