"""Episodes on real engines: their bits, their cost, and their independence."""

import copy
import itertools
import threading

import lora
import pytest
import torch
from dialogues import Echo, chats, same_episodes

import lowroll
from lowroll import Engine, LowrollError, make_exact, run_episodes
from lowroll.engine import core_of
from lowroll.episodes import admission
from lowroll.rollout import turn_spans

import families
import tiny
from checks import assert_exact
from serving import served

CHATS = chats("Why?", "Is the sky blue today?", "Count.")
USUAL = {"n": 2, "max_turns": 3, "max_tokens": 7, "temperature": 0.9, "top_k": 40, "seed": 5}


def build(hf_model, **options):
    return Engine(hf_model, "fp8", tokenizer=tiny.tokenizer(), **options)


def play(engine, environment=Echo, prompts=CHATS, **options):
    return run_episodes(engine, prompts, environment, **USUAL | options)


def distinct_tokens(episodes):
    """Count the nodes of the prefix tree of all that the model read."""
    root, count = {}, 0
    for episode in episodes:
        node = root
        for token in episode.fed_ids:
            count += token not in node
            node = node.setdefault(token, {})
    return count


@pytest.fixture(scope="module")
def hf_model():
    return tiny.model("granitemoe")


@pytest.fixture(scope="module")
def engine(hf_model):
    return build(hf_model)


@pytest.fixture(scope="module")
def episodes(engine):
    return play(engine)


@pytest.mark.parametrize(
    "family",
    ["granitemoe", "qwen3_5_moe", pytest.param("nemotron_h", marks=pytest.mark.exhaustive)],
)
def test_episodes_are_exact_and_no_turn_is_computed_again(family):
    hf_model = families.model(family)
    engine = build(hf_model, max_sequences=4)
    prompts = chats(*(f"{i}: " + "word " * i for i in range(5)))
    episodes = play(engine, prompts=prompts, max_turns=4, min_tokens=2)
    assert all(len(turn_spans(episode)) == 4 for episode in episodes)
    # Prompts share the first few tokens of their template, which fill no page.
    groups = [episodes[i : i + 2] for i in range(0, len(episodes), 2)]
    assert engine.stats.computed_tokens <= 1.01 * sum(map(distinct_tokens, groups))
    assert engine.stats.computed_tokens <= 1.1 * distinct_tokens(episodes)
    assert_exact(make_exact(hf_model, engine), episodes)
    for episode, (_, experts) in zip(episodes, engine.evaluate(episodes), strict=True):
        assert torch.equal(episode.experts, experts)

    policy = lora.trained(engine)
    engine.sync(policy)
    assert_exact(policy, play(engine))


@pytest.mark.parametrize(("n", "num_prompts"), [(2, 8), (12, 1)])
def test_a_recurrent_model_shares_a_system_prompt_and_takes_a_large_group_in_turn(n, num_prompts):
    hf_model = families.model("lfm2_moe")
    system = {"role": "system", "content": "Be brief. " * 10}
    options = {"prompts": [[system, *chat] for chat in chats(*"abcdefgh"[:num_prompts])], "n": n}
    small = build(hf_model, max_sequences=4)
    episodes = play(small, max_turns=5, **options)
    assert small.stats.computed_tokens <= 1.1 * distinct_tokens(episodes)
    assert same_episodes(episodes, play(build(hf_model), max_turns=5, **options))
    assert_exact(make_exact(hf_model, small), episodes)


@pytest.mark.parametrize("max_tokens", [7, 40])
def test_episodes_that_overflow_the_cache_take_it_in_turn(hf_model, engine, max_tokens):
    """Short turns leave most tokens to the environment, so the first estimate is far too low."""
    options = {"prompts": chats(*"abcdefgh"), "max_turns": 4, "max_tokens": max_tokens}
    small = build(hf_model, kv_cache_tokens=512)
    episodes = play(small, **options)
    assert distinct_tokens(episodes) > 3 * 512
    assert small.stats.computed_tokens <= 1.1 * distinct_tokens(episodes)
    assert same_episodes(episodes, play(engine, **options))


def test_the_first_turn_is_generates(engine, episodes):
    settings = {key: value for key, value in USUAL.items() if key != "max_turns"}
    for episode, single in zip(episodes, engine.generate(CHATS, **settings), strict=True):
        first = turn_spans(episode)[0]
        assert episode.prompt_ids == single.prompt_ids
        assert episode.token_ids[: first.stop] == single.token_ids
        assert torch.equal(episode.logprobs[: first.stop], single.logprobs)
        assert episode.sampling == single.sampling


def test_no_two_turns_share_their_random_numbers():
    hf_model = tiny.model("llama")
    hf_model.lm_head.weight.data.zero_()  # so a token depends on its random number alone
    options = {"top_k": 0, "ignore_eos": True, "prompts": chats("a", "a")}
    engine = Engine(hf_model, tokenizer=tiny.tokenizer())
    episodes = [*play(engine, **options), *play(engine, **options, seed=6)]
    turns = [tuple(e.token_ids[s.start : s.stop]) for e in episodes for s in turn_spans(e)]
    assert len(set(turns)) == len(turns) == 24


def test_a_part_of_the_prompts_gives_its_part_of_the_episodes(engine, episodes):
    assert same_episodes(play(engine, prompts=CHATS[1:], first_prompt_index=1), episodes[2:])


def test_top_logprobs_follow_the_tokens(engine):
    for episode in play(engine, top_logprobs=3, temperature=0):
        mask = episode.mask
        assert torch.equal(episode.top_token_ids[mask, 0], torch.tensor(episode.token_ids)[mask])
        assert torch.equal(episode.top_logprobs[mask, 0], episode.logprobs[mask])
        assert episode.top_logprobs[~mask].isneginf().all()


@pytest.mark.parametrize(("max_sequences", "is_in_step"), [(128, True), (1, True), (128, False)])
def test_a_slow_environment_holds_up_no_other_and_changes_nothing(
    hf_model, episodes, max_sequences, is_in_step, monkeypatch
):
    monkeypatch.setattr(admission, "_PATIENCE_SECONDS", 0.05)
    engine = build(hf_model, max_sequences=max_sequences, kv_cache_tokens=128 * max_sequences)
    others_ended, calls = threading.Event(), itertools.count()
    endings = itertools.count(1)

    class Slow(Echo):
        def __init__(self, prompt):
            assert is_in_step or next(calls) != 0 or others_ended.wait(60)

        def step(self, message):
            assert not is_in_step or next(calls) != 0 or others_ended.wait(60)
            return super().step(message)

    def finished(index, rollout):
        if next(endings) == len(episodes) - 1:
            others_ended.set()

    assert same_episodes(play(engine, Slow, finished=finished), episodes)


def test_an_episode_gets_its_seat_though_its_environment_is_never_made(monkeypatch):
    monkeypatch.setattr(admission, "_PATIENCE_SECONDS", 0)
    engine, released = build(families.model("lfm2_moe"), max_sequences=1), threading.Event()
    with pytest.warns(UserWarning, match="2 of 2 episodes .* did not return"):
        play(engine, lambda prompt: released.wait(), CHATS[:1], timeout=0.05)
    released.set()


def test_a_wave_starts_though_the_cache_has_fewer_seats():
    hf_model, options = families.model("lfm2_moe"), {"prompts": CHATS[:1], "n": 5}
    small = build(hf_model, max_sequences=3, kv_cache_tokens=128)
    assert same_episodes(play(small, **options), play(build(hf_model), **options))


def test_steps_run_on_the_calling_thread_and_only_for_a_turn(engine, monkeypatch):
    class Slow(Echo):
        def step(self, message):
            threading.Event().wait(0.05)
            return super().step(message)

    core, threads = core_of(engine), []
    step = core.step
    monkeypatch.setattr(core, "step", lambda: threads.append(threading.get_ident()) or step())
    (episode,) = play(engine, Slow, CHATS[:1], n=1)
    assert threads == [threading.get_ident()] * int(episode.mask.sum())


def test_an_episode_that_fills_the_cache_ends_with_length(hf_model):
    engine = build(hf_model, kv_cache_tokens=96)
    episodes = play(engine, max_turns=9, max_tokens=30, min_tokens=30)
    lengths = [len(episode.prompt_ids) + len(episode.token_ids) for episode in episodes]
    assert {episode.finish_reason for episode in episodes} == {"length"}
    assert max(lengths) == 96
    assert all(episode.messages[-1]["role"] == "assistant" for episode in episodes)


def test_a_sync_between_turns_is_recorded(hf_model, episodes):
    engine = build(hf_model)

    class Syncing(Echo):
        def step(self, message):
            if engine.version == 0:
                engine.sync(tiny.model("granitemoe", seed=1))
            return super().step(message)

    (episode,) = play(engine, Syncing, CHATS[:1], n=1)
    first, second, _ = turn_spans(episode)
    assert (episode.version, episode.later_versions) == (0, ((second.start, 1),))
    known = len(episode.prompt_ids) + first.stop - 1
    assert torch.equal(episode.experts[:known], episodes[0].experts[:known])
    assert len(episode.experts) == len(episode.fed_ids)


def test_a_sync_that_aborts_keeps_what_was_sampled(hf_model):
    engine = build(hf_model, max_sequences=1)
    syncs = []

    def sync_once(tokens):
        if not syncs:  # one episode has ended its first turn, and the other is within it
            syncs.append(engine.sync(copy.deepcopy(hf_model), running="abort"))

    kept, aborted = play(engine, prompts=CHATS[:1], progress=sync_once, ignore_eos=True)
    assert (kept.finish_reason, aborted.finish_reason) == ("max_turns", "abort")
    assert aborted.mask.all()
    assert aborted.experts is None


def test_an_interrupt_cancels_the_turns(engine, episodes):
    def interrupt(tokens):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play(engine, max_tokens=400, top_k=0, n=8, progress=interrupt)
    core = core_of(engine)
    assert not core.is_idle
    core.step()
    assert core.is_idle
    assert same_episodes(play(engine), episodes)


def test_an_engines_refusal_is_raised(engine):
    engine.sleep()
    try:
        with pytest.raises(LowrollError, match="asleep"):
            play(engine)
    finally:
        engine.wake()


@pytest.mark.slow
def test_a_server_and_a_pool_give_the_engines_episodes(hf_model, engine, episodes, saved):
    with served(engine, name=str(saved("granitemoe"))) as url, lowroll.connect(url) as remote:
        assert same_episodes(play(remote), episodes)
        options = {"max_turns": 30, "max_tokens": 200, "min_tokens": 200, "top_logprobs": 2, "n": 1}
        full = play(remote, prompts=CHATS[:1], **options)
        assert len(full[0].fed_ids) + 1 == 512
        assert same_episodes(full, play(engine, prompts=CHATS[:1], **options))
    with (
        served(engine, name="my model") as first,
        served(build(hf_model), name="my model") as second,
        lowroll.connect([first, second]) as pool,
    ):
        assert same_episodes(play(pool, tokenizer=engine.tokenizer), episodes)
        with pytest.raises(LowrollError, match="Pass tokenizer="):
            play(pool)
