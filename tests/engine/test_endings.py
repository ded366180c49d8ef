"""A prompt that extends a finished sample resumes from exactly where that sample ended."""

import pytest

from lowroll import Engine
from lowroll.engine import core_of
from lowroll.rollout import Sampling

import families
import tiny
from checks import same_rollouts

# The first turns end after 15, 16 and 41 computed tokens: before, at and past a page's end.
PROMPTS = [[(7 * i + n) % 250 for i in range(n)] for n in (11, 12, 37)]
SETTINGS = {"max_tokens": 5, "ignore_eos": True}
REPLY = [9, 8, 7]


def next_prompts(rollouts):
    return [rollout.prompt_ids + rollout.token_ids + REPLY for rollout in rollouts]


def computed_by(engine, prompts, **settings):
    """Sample, and return the rollouts with the number of tokens that were computed for them."""
    before = engine.stats.computed_tokens
    rollouts = engine.generate(prompts, **SETTINGS | settings)
    return rollouts, engine.stats.computed_tokens - before


@pytest.mark.filterwarnings("ignore:No scales are stored")
@pytest.mark.parametrize("name", families.params())
def test_a_later_turn_computes_only_its_own_tokens_and_has_the_bits_of_a_cold_run(name):
    kv_format = ("bf16", "fp8")[families.NAMES.index(name) % 2]
    engine = Engine(families.model(name), kv_format=kv_format)
    rollouts = engine.generate(PROMPTS, n=2, **SETTINGS)
    for _ in range(2):
        prompts = next_prompts(rollouts)
        rollouts, computed = computed_by(engine, prompts)
        assert computed == len(prompts) * (len(REPLY) + SETTINGS["max_tokens"])
    core_of(engine).scheduler.clear()
    assert same_rollouts(rollouts, engine.generate(prompts, **SETTINGS))


@pytest.fixture(scope="module")
def recurrent():
    return Engine(families.model("lfm2_moe"), max_sequences=4)


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_samples_with_the_same_tokens_can_each_be_continued(recurrent, max_tokens):
    first = recurrent.generate(PROMPTS[2:], n=4, temperature=0, max_tokens=max_tokens)
    for prompt in next_prompts(first):
        assert computed_by(recurrent, [prompt], max_tokens=1)[1] == len(REPLY) + 1


def test_a_slow_episode_outlasts_any_number_that_have_ended(recurrent):
    core = core_of(recurrent)
    assert core.max_open_episodes(50) == 4
    slow = recurrent.generate(PROMPTS[:1], **SETTINGS)
    for token in range(12):
        core.run(request := core.processor.generation_request([[token]], 1, Sampling(max_tokens=2)))
        core.drop_ending(request.samples[0])
    assert computed_by(recurrent, next_prompts(slow), max_tokens=1)[1] == len(REPLY) + 1


def test_an_ending_does_not_outlive_its_weights(recurrent):
    prompts = next_prompts(recurrent.generate(PROMPTS[:1], **SETTINGS))
    recurrent.sync(families.model("lfm2_moe", seed=1))
    assert computed_by(recurrent, prompts, max_tokens=1)[1] == len(prompts[0])


@pytest.mark.parametrize("name", ["lfm2_moe", "qwen3_5_moe"])
def test_a_recurrent_model_computes_a_common_beginning_only_twice(name):
    engine = Engine(families.model(name), max_sequences=3)
    prompts = [PROMPTS[2][:32] + [token] * 3 for token in range(8)]
    rollouts, computed = computed_by(engine, prompts)
    assert computed == 2 * 32 + len(prompts) * (3 + SETTINGS["max_tokens"] - 1)
    core_of(engine).scheduler.clear()
    cold = engine.generate(prompts[-1:], first_prompt_index=7, **SETTINGS)
    assert same_rollouts(rollouts[-1:], cold)


def test_endings_take_few_states_until_a_prompt_extends_one():
    engine = Engine(families.model("lfm2_moe"))
    states = core_of(engine).scheduler.state_pool

    def sample_in_turn(tokens):
        return [engine.generate([[token]], max_tokens=1)[0] for token in tokens]

    first, *_ = sample_in_turn(range(12))
    assert len(states.cached_keys) == 8
    engine.generate(next_prompts([first]), max_tokens=1)
    sample_in_turn(range(12, 24))
    assert len(states.cached_keys) == 8 + 1 + 12


def test_only_the_same_salt_shares_the_cache():
    engine = Engine(tiny.model("llama"))
    core = core_of(engine)
    cached = []
    for salt in (None, "a", "b", "a", None):
        before = engine.stats.cached_tokens
        core.run(core.processor.generation_request(PROMPTS[2:], 1, Sampling(), cache_salt=salt))
        cached.append(engine.stats.cached_tokens - before)
    assert cached == [0, 0, 0, 32, 32]
