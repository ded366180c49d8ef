"""Syncs of adapters alone: within one process, over HTTP, through a folder and to pools."""

import io
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import lora
import pytest
import torch

import lowroll
from lowroll import Engine, LowrollError
from lowroll.engine import core_of
from lowroll.errors import Unreachable
from lowroll.sync import frames
from lowroll.sync.adapter_frames import OutgoingAdapters
from lowroll.weights import named_tensors
from lowroll.weights.lora import Lora

import serving
import tiny
from checks import assert_exact, same_rollouts

QUERY = "model.layers.1.self_attn.q_proj.weight"
DOWN = "model.layers.0.mlp.experts.down_proj"


def build(seed=0):
    return Engine(tiny.model("qwen3_moe", seed), "fp8", kv_cache_tokens=1024)


def sample(engine):
    """Sample from a prompt that fills two pages, so that a second call finds them cached."""
    return engine.generate([list(range(40))], n=2, max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def trainer():
    """Return the engine that policies are made on, which is never synced."""
    return build()


@pytest.fixture(scope="module")
def policies(trainer):
    return [lora.trained(trainer, seed) for seed in range(2)]


@pytest.fixture
def engine():
    return build()


@pytest.fixture(params=["process", "http", "folder"])
def reach(request, tmp_path):
    """Return a context manager that yields something whose `sync` reaches an engine."""

    @contextmanager
    def reached(engine):
        if request.param == "process":
            yield engine
        elif request.param == "http":
            with serving.served(engine) as url:
                yield lowroll.connect(url)
        else:
            with engine.watch(tmp_path / "updates"):
                yield lowroll.connect(tmp_path / "updates")

    return reached


def edited(policy, name, **changes):
    """Return a policy's adapters, with each of the `changes` applied to a field of one of them."""
    own = policy.lora
    new = {key: change(getattr(own.factors[name], key)) for key, change in changes.items()}
    return replace(own, factors=own.factors | {name: replace(own.factors[name], **new)})


def test_adapters_of_any_rank_land_exactly_and_bad_ones_leave_the_old_serving(
    engine, trainer, policies, reach
):
    bare = sample(engine)
    good = policies[0]
    factors = good.lora.factors
    refused = {
        "another model: the one that it was trained on has other": lora.trained(build(seed=1)),
        f"another model: its factors for {DOWN} are": edited(good, DOWN, a=lambda a: a[1:]),
        f"another model: its factors for {QUERY} are": edited(good, QUERY, b=lambda b: b[:, 1:]),
        "factors for lm_head.weight, and this": Lora({"lm_head.weight": factors[QUERY]}),
        f"nan in lora_B of {DOWN}": edited(good, DOWN, b=lambda b: b * torch.nan),
        f"{QUERY} has the scale inf": edited(good, QUERY, scale=lambda _: torch.inf),
        f"adapter of {QUERY}, not torch.int64": edited(good, QUERY, a=torch.Tensor.long),
    }
    with reach(engine) as target:
        narrow = lora.trained(trainer, rank=3, targets="q_proj")
        for version, policy in enumerate([narrow, *policies], start=1):
            assert target.sync(policy) == version
            assert_exact(policy, served := sample(engine))
            assert served[0].version == version
        for message, bad in refused.items():
            with pytest.raises(LowrollError, match=message):
                target.sync(bad)
            assert same_rollouts(sample(engine), served)
        assert not same_rollouts(served, bare)
        assert target.sync(Lora({})) == 4
        assert same_rollouts(sample(engine), bare)


def test_whole_models_deltas_and_adapters_may_follow_each_other(engine, policies, reach):
    model = tiny.model("qwen3_moe", seed=1)
    on_top = lora.trained(build(seed=1))
    with reach(engine) as target:
        target.sync(policies[0])
        target.sync(model)
        assert same_rollouts(sample(engine), sample(build(seed=1)))
        with pytest.raises(LowrollError, match="another model"):
            target.sync(policies[0])
        target.sync(on_top)
        assert_exact(on_top, sample(engine))
        model.get_parameter(QUERY).data[:3].neg_()
        assert target.sync(model) == 4
        assert target is engine or target.last_update.delta
    assert same_rollouts(sample(engine), sample(Engine(model, "fp8", kv_cache_tokens=1024)))


def test_a_server_is_sent_only_the_adapters_and_serves_the_bits_of_the_policy(engine, policies):
    with serving.served(engine) as url:
        remote = lowroll.connect(url)
        remote.sync(tiny.model("qwen3_moe"))
        fingerprints = [remote.about.fingerprint]
        for policy in (*policies, policies[0]):
            remote.sync(policy)
            assert_exact(policy, sample(remote))
            fingerprints.append(remote.about.fingerprint)
        engine.sync(policies[1])
        fingerprints.append(remote.about.fingerprint)
    assert [fingerprints.index(each) for each in fingerprints] == [0, 1, 2, 1, 4]
    nbytes = sum(parameter.nbytes for parameter in policy.parameters())
    assert nbytes < remote.last_update.nbytes < nbytes + 300 * (len(policy.lora.factors) + 2)


def test_an_engine_that_starts_anew_takes_no_adapters_for_weights_that_it_missed(tmp_path):
    model = tiny.model("qwen3_moe")
    model.get_parameter(QUERY).data[:3].neg_()  # which no fingerprint shows
    policy = lora.trained(Engine(model, "fp8", kv_cache_tokens=1024))
    with build().watch(tmp_path / "updates"):
        (remote := lowroll.connect(tmp_path / "updates")).sync(model)
    with (late := build()).watch(tmp_path / "updates"):
        with pytest.raises(LowrollError, match="no longer holds the weights"):
            remote.sync(policy)
        assert (remote.sync(model), remote.sync(policy)) == (1, 2)
    assert_exact(policy, sample(late))


def test_a_pool_leaves_out_a_server_that_missed_the_weights_under_the_adapters(policies):
    engines = [build(), build()]
    with ExitStack() as stack:
        pool = lowroll.connect([stack.enter_context(serving.served(each)) for each in engines])
        prompts = [[1, 2, 3], [4, 5]]
        assert pool.sync(policies[0]) == 1
        assert_exact(policies[0], pool.generate(prompts, max_tokens=3))
        assert all(engine.stats.computed_tokens for engine in engines)
        with (
            mock.patch.object(pool._members[1], "sync", side_effect=Unreachable("Down.")),
            pytest.warns(UserWarning, match="left out"),
        ):
            pool.sync(tiny.model("qwen3_moe"))
        pool.sync(policies[1])
        assert [engine.version for engine in engines] == [3, 1]
        assert_exact(policies[1], pool.generate(prompts, max_tokens=3))
        pool.sync(tiny.model("qwen3_moe"))
        pool.sync(policies[1])
        assert [engine.version for engine in engines] == [5, 3]


def test_after_a_lost_answer_the_sender_finds_out_whether_the_adapters_are_held(engine, policies):
    model = tiny.model("qwen3_moe")
    with serving.served(engine) as url:
        (remote := lowroll.connect(url)).sync(model)
        fetch = remote._http.fetch

        def lose(path, method="GET", **options):
            if method == "GET":
                return fetch(path)
            fetch(path, method, **options) if arrives else list(options["content"])
            raise Unreachable("Lost.")

        with mock.patch.object(remote._http, "fetch", lose):
            arrives = True
            assert remote.sync(policies[0]) == 2
            arrives = False
            for policy in (policies[1], model):  # The model's digest is still the server's.
                with pytest.raises(Unreachable):
                    remote.sync(policy)
    assert engine.version == 2


@pytest.mark.parametrize("running", ["wait", "abort", "keep"])
def test_running_requests_are_treated_as_in_any_sync(engine, policies, running):
    settings = {"prompts": [list(range(40))], "max_tokens": 8, "ignore_eos": True}
    engine.sync(policies[0])
    (old,) = engine.generate(**settings)
    steps = iter(range(1, 99))

    def progress(_):
        if next(steps) == 3:
            engine.sync(policies[1], running=running)

    (rollout,) = engine.generate(**settings, progress=progress)
    num_old = 8 if running == "wait" else 3
    with torch.no_grad():
        new = lowroll.score(policies[1], [rollout])[0]
    assert torch.equal(rollout.logprobs, torch.cat([old.logprobs[:num_old], new[num_old:]]))
    assert len(rollout.token_ids) == (3 if running == "abort" else 8)
    assert (rollout.version, rollout.later_versions) == (1, ((3, 2),) if running == "keep" else ())


def test_threads_that_generate_beside_syncs_each_see_one_whole_version(engine, policies):
    engine.sync(policies[1])
    with ThreadPoolExecutor(2) as threads:
        jobs = [threads.submit(sample, engine) for _ in range(12)]
        while not jobs[-1].done():
            engine.sync(policies[(engine.version + 1) % 2])
    for job in jobs:
        assert_exact(policies[job.result()[0].version % 2], job.result())


def test_a_sleeping_engine_takes_adapters(engine, policies):
    engine.sync(policies[0])
    engine.sleep()
    assert engine.sync(policies[1]) == 2
    engine.wake()
    assert_exact(policies[1], sample(engine))


def test_a_policy_in_ddp_is_taken_as_adapters_and_never_as_a_whole_model(engine, trainer):
    policy = lora.trained(trainer)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(policy)
        engine.sync(wrapped)
        with pytest.raises(LowrollError, match="holds only adapters, and this needs a whole"):
            list(named_tensors(wrapped))
    finally:
        torch.distributed.destroy_process_group()
    assert_exact(policy, sample(engine))


def stream_of(adapters):
    return b"".join(OutgoingAdapters({"base": None, "running": "wait"}, adapters).buckets())


def test_no_damaged_stream_lands(engine, trainer, policies):
    engine.sync(policies[0])
    receive = core_of(engine).receiver.receive
    stream = stream_of(policies[1].lora)
    rng = random.Random(0)
    for at in [*range(0, 600, 7), *rng.sample(range(len(stream)), 40), len(stream) - 1]:
        flipped = bytearray(stream)
        flipped[at] ^= rng.randrange(1, 256)
        for damaged, message in ((flipped, "is corrupt"), (stream[:at], "was cut off")):
            with pytest.raises(LowrollError, match=message):
                receive(io.BytesIO(damaged).read)
    assert_exact(policies[0], sample(engine))
    assert receive(io.BytesIO(stream).read) == 2
    assert_exact(policies[1], sample(engine))


@pytest.mark.parametrize(
    ("manifest", "header", "copies", "message"),
    [
        ({"size": 2**50}, {}, 1, "this model's take at most"),
        ({"size": 8}, {}, 1, "larger than its manifest says"),
        ({"fingerprints": None}, {}, 1, "no valid fingerprints"),
        ({}, {"shapes": [[1, -4, 8], [1, 4, 8]]}, 1, "no valid name, scale, shapes"),
        ({}, {"scale": 3.0}, 1, "not those that the sender sealed"),
        ({}, {}, 0, "not those that the sender sealed"),
        ({}, {}, 2, "given twice"),
    ],
)
def test_the_receiver_trusts_no_sender(trainer, policies, manifest, header, copies, message):
    update = OutgoingAdapters({"running": "wait"}, Lora({QUERY: policies[0].lora.factors[QUERY]}))
    magic, first, second, a, b, last = update._frames()
    first, second = (
        frames.encode_header(**json.loads(old[12:]) | new)
        for old, new in ((first, manifest), (second, header))
    )
    stream = b"".join([magic, first, *[second, a, b] * copies, last])
    with pytest.raises(LowrollError, match=message):
        core_of(trainer).receiver.receive(io.BytesIO(stream).read)
