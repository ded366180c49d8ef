"""Sleeping, waking and running out of memory, on the CPU. tests/gpu/test_memory.py has the rest."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lowroll import Engine, LowrollError, make_exact
from lowroll.engine import core_of
from lowroll.engine.runner import ModelRunner
from lowroll.model import ModelWeights
from lowroll.rollout import Sampling
from lowroll.utils import memory

import tiny
from checks import assert_exact, same_rollouts
from folders import sample


@pytest.fixture
def engine():
    return Engine(tiny.model("granitemoe"), "fp8")


def test_sleep_frees_the_cache_and_wake_brings_back_the_same_engine():
    policy = tiny.model("granitemoe")
    options = {"activations": "static", "kv_format": "fp8", "calibration": [list(range(30))]}
    engine = Engine(policy, "fp8_tensor", **options)
    engine.sync(policy)
    before = sample(engine)
    computed = engine.stats.computed_tokens
    pages = [weakref.ref(each) for each in core_of(engine).scheduler.kv_cache.pages.values()]
    make_exact(policy, engine)

    engine.sleep()
    engine.sleep()
    assert [each() for each in pages] == [None, None]
    for refused in (sample, lambda e: e.evaluate(before), lambda e: e.calibrate([[1, 2]])):
        with pytest.raises(LowrollError, match=r"asleep\. Call engine\.wake\(\)"):
            refused(engine)
    assert_exact(policy, before)

    engine.wake()
    cache = core_of(engine).scheduler.kv_cache
    engine.wake()
    assert core_of(engine).scheduler.kv_cache is cache
    assert (engine.version, engine.stats.computed_tokens) == (1, computed)
    assert same_rollouts(sample(engine), before)


def test_a_sleeping_engine_takes_a_sync_whole_or_not_at_all(engine):
    trained, broken = tiny.model("granitemoe", 1), tiny.model("granitemoe", 2).state_dict()
    broken.pop("model.norm.weight")
    engine.sleep()
    assert engine.sync(trained) == 1
    with pytest.raises(LowrollError, match="missing"):
        engine.sync(broken)
    engine.wake()
    assert same_rollouts(sample(engine), sample(Engine(trained, "fp8")))


def test_sleep_lets_earlier_requests_finish_and_refuses_later_ones(engine):
    core = core_of(engine)
    expected = engine.generate([[1, 2]], max_tokens=5)
    sampling = expected[0].sampling
    earlier, later = (core.processor.generation_request([[1, 2]], 1, sampling) for _ in range(2))
    core.submit(earlier)
    core.step()
    with ThreadPoolExecutor(1) as pool:
        with core._step_lock:
            sleeping = pool.submit(engine.sleep)
            while not core._input_queue:
                time.sleep(0.001)
            core.submit(later)
        sleeping.result()
    assert same_rollouts([earlier.samples[0].result], expected)
    assert "asleep" in str(later.error)


def test_sleep_waits_for_a_sync_that_is_being_staged(engine):
    staging, resume = threading.Event(), threading.Event()

    def slowly():
        staging.set()
        resume.wait()
        yield from tiny.model("granitemoe", 1).state_dict().items()

    with ThreadPoolExecutor(2) as pool:
        syncing = pool.submit(engine.sync, slowly())
        staging.wait()
        sleeping = pool.submit(engine.sleep)
        try:
            with pytest.raises(TimeoutError):
                sleeping.result(0.1)
        finally:
            resume.set()
        assert (syncing.result(), sleeping.result()) == (1, None)
    assert core_of(engine).is_asleep


def test_a_wake_that_does_not_fit_leaves_the_engine_asleep_and_whole(engine, monkeypatch):
    before = sample(engine)
    engine.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available", lambda: 2**20)
        with pytest.raises(LowrollError, match=r"Not enough memory.*still asleep"):
            engine.wake()
    with pytest.raises(LowrollError, match="is asleep"):
        sample(engine)
    engine.wake()
    assert same_rollouts(sample(engine), before)


def test_a_request_that_the_cache_no_longer_holds_is_refused(monkeypatch):
    engine = Engine(tiny.model("granitemoe", max_position_embeddings=8192), "fp8")
    core = core_of(engine)
    request = core.processor.generation_request([[1]], 1, Sampling(max_tokens=8000))
    engine.sleep()
    monkeypatch.setattr(memory, "available", lambda: 2**28 + 2**22)
    engine.wake()
    with pytest.raises(LowrollError, match="the KV cache holds 4,096"):
        core.run(request)


@pytest.mark.parametrize(
    ("owner", "method", "call", "message"),
    [
        (ModelRunner, "run", sample, "running a step. Lower max_batch_tokens"),
        (ModelWeights, "stage", lambda e: e.sync({}), "staging the new weights.*kv_cache_tokens"),
        (ModelWeights, "restore", lambda e: (e.sleep(), e.wake()), "waking.*still asleep"),
        (ModelWeights, "stage", lambda _: Engine(tiny.model("granitemoe")), "loading the model"),
    ],
    ids=["step", "sync", "wake", "load"],
)
def test_running_out_is_a_refusal_that_holds_no_memory(engine, owner, method, call, message):
    def run_out(*_):
        tensor = torch.empty(1)
        allocated.append(weakref.ref(tensor))
        raise torch.OutOfMemoryError("CUDA out of memory.")

    allocated = []
    before = sample(engine)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, run_out)
        with pytest.raises(LowrollError, match=f"ran out of memory while {message}") as caught:
            call(engine)
    assert caught.value.__cause__.__traceback__
    assert [each() for each in allocated] == [None]
    engine.wake()
    assert same_rollouts(sample(engine), before)
