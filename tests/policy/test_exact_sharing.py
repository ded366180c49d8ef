"""An exact policy reads its engine's packed weights, and has its own only while those differ."""

import copy
import gc
import threading
import weakref
from collections import Counter

import peft
import pytest
import torch
from lora import trained

from lowroll import Engine, LowrollError, make_exact, score
from lowroll.engine import core_of
from lowroll.model import ModelWeights
from lowroll.policy.exact import packed
from lowroll.policy.trainer_model import checkpoint_activations

import families
import tiny
from checks import assert_exact, gradients, same_bits, same_rollouts


def sample(engine):
    return engine.generate([[5, 6, 7], [8, 9]], max_tokens=3, ignore_eos=True)


def move(policy):
    policy.model.layers[-1].self_attn.o_proj.weight.data.neg_()


class Work(Counter):
    """Counts whole models that were `staged` or `compared`, and watches the packed memory."""

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()
        self.allocated = 0

    @property
    def held(self):
        return sum(weight.nbytes for weight in self.alive)


@pytest.fixture
def work(monkeypatch):
    work = Work()

    def count(owner, name, key):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: work.update([key]) or function(*a))

    def empty(*arguments, allocate=ModelWeights._empty):
        parts = allocate(*arguments)
        work.alive.update(parts)
        work.allocated += sum(part.nbytes for part in parts)
        return parts

    count(ModelWeights, "_stage", "staged")
    count(packed, "quantize_weights", "compared")
    monkeypatch.setattr(ModelWeights, "_empty", empty)
    return work


@pytest.mark.parametrize("source", ["module", "folder"])
def test_training_takes_no_more_packed_memory_than_syncs_do(work, saved, source):
    policy = tiny.model("granitemoe")
    engine = Engine(policy if source == "module" else saved("granitemoe"), "fp8")
    one_copy = work.allocated
    make_exact(policy, engine)
    gradients(policy, sample(engine))
    assert (work.allocated, work) == (one_copy, {"staged": 1, "compared": 1})

    for _ in range(2):  # a step of one mini-batch is quantized once, by its sync
        move(policy)
        work.clear()
        engine.sync(policy)
        rollouts = sample(engine)
        assert_exact(policy, rollouts)
        stale = torch.cat(score(policy, rollouts))
        assert work == {"staged": 1}

    for _ in range(2):  # a later mini-batch borrows the copy that the syncs use
        served = sample(engine)
        move(policy)
        ahead = score(policy, served)
        assert same_rollouts(sample(engine), served)
        assert not same_bits(ahead[0].detach(), served[0].logprobs)
        engine.sync(policy)
        assert all(map(same_bits, score(policy, served), ahead))
        assert_exact(policy, sample(engine))
    assert work.allocated == 2 * one_copy
    engine.trim()
    assert stale.requires_grad  # a graph that is still alive holds no packed weight
    assert work.held == one_copy


@pytest.mark.long
@pytest.mark.parametrize("name", families.NAMES)
def test_every_family_shares_a_folders_weights_until_one_value_differs(name, work, tmp_path):
    policy = families.model(name)
    engine = Engine(tiny.save(policy, tmp_path), "fp8_block")
    make_exact(policy, engine)
    assert work["staged"] == 1
    assert_exact(policy, sample(engine))
    matrices = [p for n, p in policy.named_parameters() if ".layers." in n and p.ndim > 1]
    matrices[-1].data.view(-1)[-1] += 1
    score(policy, sample(engine))
    assert work["staged"] == 2


def test_a_copy_is_given_up_once_any_sync_has_brought_the_same_weights(work):
    policy = tiny.model("granitemoe")
    engine = Engine(policy, "fp8")
    one_copy, rollouts = work.held, sample(engine)
    engine.sync(tiny.model("granitemoe", seed=1))
    engine.trim()
    assert_exact(make_exact(policy, engine), rollouts)
    assert work.held == 2 * one_copy
    engine.sync(policy.state_dict())
    assert_exact(policy, rollouts)
    engine.trim()
    assert work.held == one_copy


def test_a_frozen_copy_shares_until_the_engine_moves_on_and_outlives_it(work):
    policy = tiny.model("granitemoe")
    engine = Engine(policy, "fp8")
    before = sample(engine)
    frozen = copy.deepcopy(make_exact(policy, engine))
    assert_exact(frozen, before)
    assert work["staged"] == 1
    for _ in range(2):
        policy.model.norm.weight.data.mul_(2)
        engine.sync(policy)
        assert_exact(frozen, before)
    assert work["staged"] == 1 + 2 + 1
    after, core = sample(engine), weakref.ref(core_of(engine))
    del engine
    gc.collect()
    assert core() is None
    assert_exact(policy, after)


def test_the_engines_adapters_and_sleep_change_nothing_for_the_policy(work):
    policy = tiny.model("granitemoe")
    engine = Engine(policy, "fp8")
    base = sample(engine)
    make_exact(policy, engine)
    engine.sync(trained(engine))
    assert not same_rollouts(sample(engine), base)
    assert_exact(policy, base)
    engine.sleep()
    assert_exact(policy, base)
    assert work["staged"] == 1


def test_a_reference_pass_of_peft_leaves_the_engine_as_it_is(work):
    hf_model = tiny.model("granitemoe")
    engine = Engine(hf_model, "fp8")
    base = sample(engine)
    config = peft.LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False)
    policy = make_exact(peft.get_peft_model(hf_model, config), engine)
    engine.sync(policy)
    rollouts = sample(engine)
    with policy.disable_adapter():
        assert_exact(policy, base)
    assert same_rollouts(sample(engine), rollouts)
    assert_exact(policy, rollouts)
    assert work["staged"] == 4  # the load, the policy ahead of it, the sync and the reference


def test_a_sync_before_the_backward_pass_gives_the_same_gradients_or_an_error():
    policy, other = tiny.model("granitemoe"), tiny.model("granitemoe", seed=1)
    checkpoint_activations(policy)
    engine = Engine(policy, "fp8")
    rollouts = sample(engine)
    make_exact(policy, engine)

    def gradient(*synced, moves=False):
        total = torch.cat(score(policy, rollouts)).sum()
        if moves:
            move(policy)
        for each in synced:
            engine.sync(each)
        return torch.autograd.grad(total, list(policy.parameters()))

    expected = gradient()
    for synced in ([other, other], [policy], [policy]):
        assert all(map(same_bits, gradient(*synced), expected))
    with pytest.raises(LowrollError, match="between this forward pass and its backward"):
        gradient(policy, moves=True)


def test_another_threads_sync_is_not_waited_for_and_waits_for_a_pass(monkeypatch):
    policy, other = tiny.model("granitemoe"), tiny.model("granitemoe", seed=1)
    engine = Engine(policy, "fp8")
    rollouts = sample(engine)
    make_exact(policy, engine)
    begun, may_end = threading.Event(), threading.Event()

    def tensors():
        begun.set()
        assert may_end.wait(60)
        yield from other.state_dict().items()

    thread = threading.Thread(target=engine.sync, args=[tensors()])
    thread.start()
    assert begun.wait(60)
    assert_exact(policy, rollouts)
    may_end.set()
    thread.join()

    engine.sync(policy)
    thread = threading.Thread(target=engine.sync, args=[other])
    model, versions = policy.forward.refresh(), []

    def decode(*arguments, run=model.decode):
        thread.start()
        thread.join(0.3)
        versions.append(engine.version)
        return run(*arguments)

    monkeypatch.setattr(model, "decode", decode)
    assert_exact(policy, rollouts)
    thread.join()
    assert (versions, engine.version) == ([2], 3)
