"""The scheduler against a toy model whose cache holds each token's whole history."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from lowroll.engine.scheduler import Scheduler, pages_for
from lowroll.engine.sequence import Sequence
from lowroll.kernels import PAGE_SIZE

# Runs of two tokens, so that prompts often share prefixes.
PROMPT = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 20)), min_size=1, max_size=4).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


@settings(max_examples=200)
@given(
    prompts=st.lists(PROMPT, min_size=1, max_size=6),
    n=st.integers(1, 4),
    new=st.integers(1, 35),
    spare_pages=st.integers(0, 12),
    max_batch_tokens=st.integers(1, 100),
    max_sequences=st.integers(1, 9),
    num_states=st.sampled_from([0, 0, 2, 3, 10]),
)
def test_every_sequence_finishes_and_reads_only_its_own_history(
    prompts, n, new, spare_pages, max_batch_tokens, max_sequences, num_states
):
    pages = pages_for(max(map(len, prompts)) + new) + spare_pages
    cache = [[None] * PAGE_SIZE for _ in range(pages)]

    def copy_page(source, target):
        cache[target] = list(cache[source])

    states = [None] * num_states
    kv_cache = SimpleNamespace(num_pages=pages, num_states=num_states, copy_page=copy_page)
    kv_cache.copy_state = lambda source, target: states.__setitem__(target, states[source])
    scheduler = Scheduler(kv_cache, max_batch_tokens, max_sequences)
    final_lengths = {}
    for prompt in prompts:
        leader, *forks = group = [Sequence(list(prompt), len(prompt) - 1) for _ in range(n)]
        leader.forks = forks
        final_lengths |= dict.fromkeys(group, len(prompt) + new)
        scheduler.add([leader])
    next_tokens = {sequence: index % 3 for index, sequence in enumerate(final_lengths)}

    while chunks := scheduler.schedule():
        assert len(chunks) <= max_sequences
        assert sum(len(chunk.positions) for chunk in chunks) <= max_batch_tokens
        for chunk in chunks:
            sequence = chunk.sequence
            start = chunk.positions.start
            assert len(sequence.state_rows) == bool(num_states)
            for row in sequence.state_rows:
                assert start == 0 or states[row] == sequence.ids[:start]
                states[row] = sequence.ids[: chunk.positions.stop]
            for p in chunk.positions:
                cache[sequence.block_table[p // PAGE_SIZE]][p % PAGE_SIZE] = sequence.ids[: p + 1]
        for chunk in chunks:
            sequence = chunk.sequence
            for p in range(chunk.positions.stop):
                page = cache[sequence.block_table[p // PAGE_SIZE]]
                assert page[p % PAGE_SIZE] == sequence.ids[: p + 1]
        ready = [chunk.sequence for chunk in chunks if chunk.logits_positions]
        for sequence in [each for one in ready for each in (one, *scheduler.fork(one))]:
            sequence.logits_from = len(sequence.ids)
            sequence.ids.append(next_tokens[sequence])
            if len(sequence.ids) == final_lengths[sequence]:
                scheduler.finish(sequence)

    assert all(len(sequence.ids) == end for sequence, end in final_lengths.items())
    assert (scheduler.pool.num_free, scheduler.state_pool.num_free) == (pages, num_states)
