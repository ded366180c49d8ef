"""The scheduler against a toy model whose cache holds each token's whole history."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from lowroll.engine.scheduler import Scheduler, pages_for
from lowroll.engine.sequence import Sequence
from lowroll.kernels import PAGE_SIZE

# Runs of two tokens, so that prompts often share prefixes.
PROMPT = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 20)), min_size=1, max_size=4).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


class ToyCache:
    """A cache whose slots and states hold the salt and the tokens that they were computed from."""

    def __init__(self, num_pages, num_states):
        self.num_pages, self.num_states = num_pages, num_states
        self.pages = [[None] * PAGE_SIZE for _ in range(num_pages)]
        self.states = [None] * num_states

    def copy_page(self, source, target):
        self.pages[target] = list(self.pages[source])

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def run(self, chunks):
        """Write a step, and assert that each sequence reads only its own history."""
        for chunk in chunks:
            sequence, start = chunk.sequence, chunk.positions.start
            history = [sequence.cache_salt, *sequence.ids]
            assert len(sequence.state_rows) == bool(self.num_states)
            for row in sequence.state_rows:
                assert start == 0 or self.states[row] == history[: start + 1]
                self.states[row] = history[: chunk.positions.stop + 1]
            for p in chunk.positions:
                self.pages[sequence.block_table[p // PAGE_SIZE]][p % PAGE_SIZE] = history[: p + 2]
        for chunk in chunks:
            history = [chunk.sequence.cache_salt, *chunk.sequence.ids]
            for p in range(chunk.positions.stop):
                page = self.pages[chunk.sequence.block_table[p // PAGE_SIZE]]
                assert page[p % PAGE_SIZE] == history[: p + 2]


@dataclass
class Episode:
    """An episode that repeats one token, and whose tool answers after some steps."""

    token: int
    turns_left: int
    delay: int
    end: int  # of the present turn


def play(scheduler, prompts, n, new, turns, reply, delays, max_open=None, salts=("",)):
    """Run episodes to their ends. Return how many tokens they compute if none is computed twice."""
    cache = scheduler.kv_cache
    unopened = list(enumerate(prompts))
    episodes, in_tools = {}, []
    needed = now = 0
    while unopened or episodes:
        while unopened and len(episodes) + n <= (max_open or len(prompts) * n):
            index, prompt = unopened.pop(0)
            salt = salts[index % len(salts)]
            group = [Sequence(list(prompt), len(prompt) - 1, cache_salt=salt) for _ in range(n)]
            group[0].forks = group[1:]
            for i, sequence in enumerate(group, start=index):
                episodes[sequence] = Episode(
                    i % 3, turns, delays[i % len(delays)], len(prompt) + new
                )
            needed += len(prompt) + n * (turns * (new + reply) - reply - 1)
            scheduler.add(group[:1])
        scheduler.add(sequence for due, sequence in in_tools if due == now)
        now += 1

        chunks = scheduler.schedule()
        assert chunks or not (scheduler.waiting or scheduler.running)
        assert len(chunks) <= scheduler.max_sequences
        assert sum(len(chunk.positions) for chunk in chunks) <= scheduler.max_batch_tokens
        cache.run(chunks)
        ready = [chunk.sequence for chunk in chunks if chunk.logits_positions]
        for sequence in [each for one in ready for each in (one, *scheduler.fork(one))]:
            sequence.logits_from = len(sequence.ids)
            sequence.ids.append(episodes[sequence].token)
            if len(sequence.ids) == episodes[sequence].end:
                scheduler.finish(sequence)
                episode = episodes.pop(sequence)
                episode.turns_left -= 1
                if not episode.turns_left:
                    scheduler.prefix_cache.drop_ending(sequence)
                    continue
                ids = sequence.ids + [3] * reply
                following = Sequence(ids, len(ids) - 1, priority=-1, cache_salt=sequence.cache_salt)
                episode.end = len(ids) + new
                episodes[following] = episode
                in_tools.append((now + episode.delay, following))

    assert scheduler.pool.num_free == cache.num_pages
    assert scheduler.state_pool.num_free == cache.num_states
    return needed


EPISODES = {
    "prompts": st.lists(PROMPT, min_size=1, max_size=6),
    "n": st.integers(1, 4),
    "new": st.integers(1, 20),
    "turns": st.integers(1, 3),
    "reply": st.integers(0, 17),
    "delays": st.lists(st.sampled_from([0, 1, 5, 90]), min_size=1, max_size=4),
}


def longest(prompts, new, turns, reply, **_):
    return max(map(len, prompts)) + turns * (new + reply)


@settings(max_examples=200)
@given(
    spare_pages=st.integers(0, 12),
    max_batch_tokens=st.integers(1, 100),
    max_sequences=st.integers(1, 9),
    num_states=st.sampled_from([0, 0, 2, 3, 10]),
    max_evictable=st.sampled_from([1, 10]),
    salts=st.sampled_from([[""], ["", "a"]]),
    **EPISODES,
)
def test_every_sequence_finishes_and_reads_only_its_own_history(
    spare_pages, max_batch_tokens, max_sequences, num_states, max_evictable, salts, **episodes
):
    cache = ToyCache(pages_for(longest(**episodes)) + spare_pages, num_states)
    scheduler = Scheduler(cache, max_batch_tokens, max_sequences)
    assert scheduler.max_sequences <= max_sequences
    scheduler.state_pool.max_evictable = max_evictable
    play(scheduler, salts=salts, **episodes)


@settings(max_examples=150)
@given(
    room=st.integers(4, 7),
    max_batch_tokens=st.integers(8, 100),
    is_recurrent=st.booleans(),
    **EPISODES,
)
def test_no_token_is_computed_twice_while_few_enough_episodes_are_open(
    room, max_batch_tokens, is_recurrent, **episodes
):
    # Prompts that begin alike could resume from each other's endings, and so use them up.
    episodes["prompts"] = [[4 + i, *prompt] for i, prompt in enumerate(episodes["prompts"])]
    tokens = longest(**episodes)
    cache = ToyCache(room * pages_for(tokens), is_recurrent * (room + 1))
    scheduler = Scheduler(cache, max_batch_tokens, room)
    assert scheduler.max_open_episodes(tokens) == room
    needed = play(scheduler, max_open=room, **episodes)
    assert scheduler.stats.computed_tokens <= needed


def test_a_lower_priority_number_leaves_the_queue_first():
    scheduler = Scheduler(ToyCache(8, 0), max_batch_tokens=8, max_sequences=4)
    sequences = [Sequence([i], 0, priority=priority) for i, priority in enumerate([0, 1, -1, 0])]
    scheduler.add(sequences)
    assert [chunk.sequence.ids[0] for chunk in scheduler.schedule()] == [2, 0, 3, 1]
