"""The engine, syncs, scoring and exact mode on the simulated device, against the same on the CPU.

Its kernels are the reference backend's, so every bit must agree.
"""

import copy

import pytest
import torch

import lowroll
from lowroll import Engine, make_exact, score
from lowroll.engine import core_of

import families
from checks import assert_exact, assert_gradients_match, gradients, same_bits, same_rollouts
from simulated_device import SimulatedTensor
from turns import joined_turns

PROMPTS = [[3, 10, 17, 24, 31, 38, 45, 52], [5, 6]]
SAMPLING = {"n": 3, "max_tokens": 3, "temperature": 0.8, "top_p": 0.9, "ignore_eos": True}
FORMATS = ("fp8_block", "nvfp4", "bf16", "int8", "int4", "int8_channel")
QUICK = "granitemoe"
# The formats take turns, since none of the paths of one is particular to a family.
each_family = pytest.mark.parametrize(
    ("name", "format"),
    [
        pytest.param(name, FORMATS[i % 6], marks=[] if name == QUICK else pytest.mark.exhaustive)
        for i, name in enumerate(families.SETTINGS)
    ],
)


def engines(hf_model, format, device, **options):
    """Build an engine on the device, and its twin on the CPU."""
    options["kv_cache_tokens"] = 256
    twin = Engine(hf_model, format, backend="reference", **options)
    return Engine(hf_model, format, device=device, **options), twin


def assert_same_samples(engine, twin, **changes):
    """Compare what two engines sample, and return it."""
    rollouts, expected = (each.generate(PROMPTS, **SAMPLING | changes) for each in (engine, twin))
    assert same_rollouts(rollouts, expected)
    return rollouts


def assert_same_gradients(policy, on_host, rollouts, device, **options):
    found = gradients(policy, rollouts, **options)
    assert {gradient.device for gradient in found.values()} == {device}
    found = {name: gradient.cpu() for name, gradient in found.items()}
    assert_gradients_match(found, gradients(on_host, rollouts, **options), 1e-4)


@each_family
def test_a_family_samples_syncs_and_trains_as_on_the_cpu(device, name, format):
    engine, twin = engines(families.model(name), format, device)
    assert (engine.device, engine.backend) == (device, "triton")
    before = assert_same_samples(engine, twin)
    captured = dict(core_of(engine).runner.graphs._graphs)

    on_host = families.model(name, seed=1)
    policy = copy.deepcopy(on_host).to(device)
    engine.sync(policy)
    twin.sync(on_host)
    rollouts = assert_same_samples(engine, twin)
    assert not same_rollouts(rollouts, before)
    assert captured
    assert all(core_of(engine).runner.graphs._graphs[key] is captured[key] for key in captured)

    rollouts = rollouts[2:4]
    for ours, theirs in zip(engine.evaluate(rollouts), twin.evaluate(rollouts), strict=True):
        assert all(map(same_bits, ours, theirs))
    for replay in (False, True):
        assert_same_gradients(policy, on_host, rollouts, device, replay=replay)

    make_exact(policy, engine)
    assert_exact(policy, rollouts)
    assert_same_gradients(policy, make_exact(on_host, twin), rollouts, device)


@pytest.mark.exhaustive
def test_the_padding_of_graphs_spoils_no_kept_ending(device):
    engine, twin = engines(families.model("lfm2_moe"), "bf16", device)
    first = engine.generate(PROMPTS, **SAMPLING | {"min_tokens": 2, "top_logprobs": 2})
    prompts = [[*rollout.prompt_ids, *rollout.token_ids, 7] for rollout in first[1:4]]
    settings = SAMPLING | {"n": 1, "min_tokens": 2, "stop_token_ids": range(100)}
    assert same_rollouts(engine.generate(prompts, **settings), twin.generate(prompts, **settings))
    assert engine.stats.cached_tokens == sum(len(prompt) - 2 for prompt in prompts)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "format"), [("deepseek_v3", "nvfp4"), ("olmoe", "fp8_tensor")])
def test_graphs_follow_a_new_calibration(device, name, format):
    hf_model = families.model(name)
    options = {"activations": "static", "kv_format": "fp8", "calibration": PROMPTS[1:]}
    engine, twin = engines(hf_model, format, device, **options)
    before = assert_same_samples(engine, twin)
    assert engine.calibrate(PROMPTS) == twin.calibrate(PROMPTS)
    rollouts = assert_same_samples(engine, twin)
    assert not same_rollouts(rollouts, before)
    assert_same_samples(engine, twin, temperature=0)

    policy = make_exact(copy.deepcopy(hf_model).to(device), engine)
    assert_exact(policy, rollouts)
    assert_same_gradients(policy, make_exact(hf_model, twin), rollouts, device)


@pytest.mark.exhaustive
def test_a_remote_sync_quantizes_on_the_policys_device(device, tmp_path, monkeypatch):
    monkeypatch.setattr(SimulatedTensor, "is_cuda", True)  # which is how a sender knows a GPU
    engine, twin = engines(families.model("gpt_oss"), "nvfp4", device)
    kernels = lowroll.kernels.load_backend("triton")
    quantize, quantized = kernels.quantize, []
    monkeypatch.setattr(kernels, "quantize", lambda *a: quantized.append(a) or quantize(*a))
    with engine.watch(tmp_path):
        remote = lowroll.connect(tmp_path)
        for seed in (1, 2):  # the second is a delta
            on_host = families.model("gpt_oss", seed)
            quantized.clear()
            remote.sync(copy.deepcopy(on_host).to(device))
            assert quantized
            twin.sync(on_host)
            assert_same_samples(engine, twin)


def test_an_episode_is_scored_as_on_the_host(device):
    on_host = families.model(QUICK)
    engine = Engine(on_host, "fp8_block", device=device, kv_cache_tokens=256)
    settings = {"max_tokens": 2, "min_tokens": 1, "stop_token_ids": range(50), "top_p": 0.9}
    episode, _ = joined_turns(engine, PROMPTS[1], [[7, 8, 9]], **settings)
    policy = copy.deepcopy(on_host).to(device)
    assert_same_gradients(policy, on_host, [episode], device)
    assert_exact(make_exact(policy, engine), [episode])


def test_a_policy_on_the_host_syncs_but_is_not_exact(device):
    engine, twin = engines(families.model(QUICK), "fp8_channel", device)
    on_host = families.model(QUICK, seed=1)
    for each in (engine, twin):
        each.sync(on_host)
    rollouts = assert_same_samples(engine, twin, n=1, max_tokens=2)
    with pytest.raises(lowroll.LowrollError, match=str(device)), torch.no_grad():
        score(make_exact(on_host, engine), rollouts)
