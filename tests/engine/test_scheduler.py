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
    max_tokens=st.integers(1, 100),
    max_sequences=st.integers(1, 9),
    state_count=st.sampled_from([0, 0, 2, 3, 10]),
)
def test_every_sequence_finishes_and_reads_only_its_own_history(
    prompts, n, new, spare_pages, max_tokens, max_sequences, state_count
):
    pages = pages_for(max(map(len, prompts)) + new) + spare_pages
    cache = [[None] * PAGE_SIZE for _ in range(pages)]

    def copy_page(source, target):
        cache[target] = list(cache[source])

    states = [None] * state_count
    memory = SimpleNamespace(page_count=pages, state_count=state_count, copy_page=copy_page)
    memory.copy_state = lambda source, target: states.__setitem__(target, states[source])
    scheduler, ends = Scheduler(memory, max_tokens, max_sequences), {}
    for prompt in prompts:
        leader, *forks = group = [Sequence(list(prompt), len(prompt) - 1) for _ in range(n)]
        leader.forks = forks
        ends |= dict.fromkeys(group, len(prompt) + new)
        scheduler.add([leader])
    voices = {sequence: index % 3 for index, sequence in enumerate(ends)}

    while chunks := scheduler.schedule():
        assert len(chunks) <= max_sequences
        assert sum(len(chunk.positions) for chunk in chunks) <= max_tokens
        for chunk in chunks:
            sequence, start = chunk.sequence, chunk.positions.start
            assert len(sequence.state) == bool(state_count)
            for row in sequence.state:
                assert start == 0 or states[row] == sequence.ids[:start]
                states[row] = sequence.ids[: chunk.positions.stop]
            for p in chunk.positions:
                cache[sequence.pages[p // PAGE_SIZE]][p % PAGE_SIZE] = sequence.ids[: p + 1]
        for chunk in chunks:
            sequence = chunk.sequence
            for p in range(chunk.positions.stop):
                assert cache[sequence.pages[p // PAGE_SIZE]][p % PAGE_SIZE] == sequence.ids[: p + 1]
        ready = [chunk.sequence for chunk in chunks if chunk.wanted]
        for sequence in [each for one in ready for each in (one, *scheduler.fork(one))]:
            sequence.logits_from = len(sequence.ids)
            sequence.ids.append(voices[sequence])
            if len(sequence.ids) == ends[sequence]:
                scheduler.finish(sequence)

    assert all(len(sequence.ids) == end for sequence, end in ends.items())
    assert (scheduler.pool.free, scheduler.states.free) == (pages, state_count)
