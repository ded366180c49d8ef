"""Pausing and resuming the engine, with the modes that vLLM defines."""

import pytest

from lowroll import Engine, LowrollError
from lowroll.engine import core_of
from lowroll.rollout import Sampling

import tiny
from checks import same_rollouts

SAMPLING = Sampling(max_tokens=8, ignore_eos=True)


@pytest.fixture
def engine():
    return Engine(tiny.model("granitemoe"))


def submit(core, prompt, steps=0):
    core.submit(request := core.processor.generation_request([prompt], 1, SAMPLING))
    for _ in range(steps):
        core.step()
    return request


def finish(core):
    while not core.is_idle:
        core.step()


@pytest.mark.parametrize(
    ("mode", "clear_cache", "length", "reason"),
    [
        ("wait", True, 8, "length"),
        ("abort", True, 3, "abort"),
        ("keep", True, 3, None),
        ("keep", False, 3, None),
    ],
)
def test_a_pause_holds_samples_back_until_it_ends(engine, mode, clear_cache, length, reason):
    core = core_of(engine)
    expected = [engine.generate([prompt], **SAMPLING.document())[0] for prompt in ([1, 2], [3])]
    (earlier,) = submit(core, [1, 2], steps=3).samples
    core.pause(mode, clear_cache)
    (later,) = submit(core, [3]).samples
    assert not core.step()
    assert core.is_paused
    assert core.is_idle
    assert (len(earlier.logprobs), len(later.logprobs)) == (length, 0)
    assert (earlier.rollout and earlier.rollout.finish_reason) == reason

    core.resume()
    finish(core)
    assert same_rollouts([later.result], expected[1:])
    assert mode == "abort" or same_rollouts([earlier.result], expected[:1])
    assert engine.stats.preemptions == (mode == "keep" and clear_cache)


def test_an_abort_in_the_prefill_gives_empty_rollouts():
    core = core_of(Engine(tiny.model("granitemoe"), max_batch_tokens=4))
    request = core.processor.generation_request([[1] * 9], 2, Sampling(top_logprobs=3))
    core.submit(request)
    core.step()
    core.pause("abort", clear_cache=False)
    assert [sample.result.top_logprobs.shape for sample in request.samples] == [(0, 3)] * 2


def test_an_update_lands_in_a_pause_though_it_would_wait_for_frozen_samples(engine):
    core = core_of(engine)
    (frozen,) = submit(core, [1, 2], steps=3).samples
    core.pause("keep", clear_cache=False)
    (held,) = submit(core, [3]).samples
    assert engine.sync(tiny.model("granitemoe", 1), running="wait") == 1
    assert (len(frozen.logprobs), len(held.logprobs)) == (3, 0)
    core.resume()
    finish(core)
    assert (frozen.result.version, frozen.result.later_versions) == (0, ((3, 1),))
    assert same_rollouts([held.result], engine.generate([[3]], **SAMPLING.document()))


def test_a_request_that_is_cancelled_in_a_pause_ends_in_it(engine):
    core = core_of(engine)
    frozen = submit(core, [1, 2], steps=1)
    core.pause("keep")
    held = submit(core, [3], steps=1)
    with pytest.raises(LowrollError, match="Resume first"):
        engine.sleep()
    frozen.cancelled = held.cancelled = True
    finish(core)
    assert frozen.done.is_set()
    assert held.done.is_set()
    assert core.is_paused
