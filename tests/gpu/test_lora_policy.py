"""Unmerged adapters on the Triton backend, from an engine's graphs to a policy's gradients."""

import itertools

import lora
import pytest
import torch

from lowroll import Engine, lora_policy, score
from lowroll.engine import core_of
from lowroll.kernels import triton

import families
from checks import assert_exact, assert_gradients_match, gradients, same_bits, same_rollouts

ON_A_GPU = torch.cuda.is_available()
PROMPTS = [[3, 10, 17, 24] * 9, [5, 6]] if ON_A_GPU else [[5, 6]]
STEPS = 3 if ON_A_GPU else 1
FORMATS = ("nvfp4", "fp8_block", "bf16", "int8", "mxfp4", "int4", "int8_channel")
MODELS = list(zip(families.NAMES, itertools.cycle(FORMATS)))

pytestmark = [] if ON_A_GPU else pytest.mark.long


def sample(engine, **settings):
    return engine.generate(PROMPTS, max_tokens=12 if ON_A_GPU else 2, ignore_eos=True, **settings)


def engine_of(name, format, device):
    return Engine(families.model(name), format, device=device, backend="triton")


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_no_bit_differs_over_some_steps_and_gradients_are_like_torchs(
    device, name, format, monkeypatch
):
    engine = engine_of(name, format, device)
    policy = lora.trained(engine)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    engine.sync(policy)
    rollouts = sample(engine)
    for step in range(STEPS):
        gradients(policy, rollouts)
        optimizer.step()
        engine.sync(policy)
        before, rollouts = rollouts, sample(engine, seed=step, temperature=0.7, top_k=40)
        assert_exact(policy, rollouts)
    if ON_A_GPU:
        assert not same_bits(score(policy, before)[0].detach().cpu(), before[0].logprobs)
        found = gradients(policy, rollouts)
        monkeypatch.delattr(triton, "backward")
        expected = gradients(lora_policy(engine), rollouts)
        assert_gradients_match(found, expected, 0.04)


@pytest.mark.skipif(not ON_A_GPU, reason="it needs CUDA graphs")
def test_graphs_follow_adapters_that_come_change_and_go(device):
    engine, eager, plain = (engine_of("qwen3_moe", "nvfp4", device) for _ in range(3))
    core_of(eager).runner.graphs = None
    base = sample(engine)
    engine.sync(lora.trained(plain, size=0))
    assert same_rollouts(sample(engine), base)

    results = [base]
    policy = lora.trained(plain)
    for each in (
        policy,
        lora.trained(plain, 1),
        lora.trained(plain, rank=20, targets=None),
        policy,
    ):
        for target in (engine, eager):
            target.sync(each)
        torch.empty(2**20, device=device).fill_(torch.nan)  # reuse what has been freed
        results.append(sample(engine))
        assert same_rollouts(results[-1], sample(eager))
        assert not same_rollouts(results[-1], results[-2])
    engine.sleep()
    engine.wake()
    assert same_rollouts(sample(engine), results[-1])

    gradients(policy, results[-1])
    torch.optim.AdamW(policy.parameters(), lr=1e-6).step()
    captured = dict(core_of(engine).runner.graphs._graphs)
    engine.sync(policy)
    assert not same_rollouts(sample(engine), results[-1])
    assert all(core_of(engine).runner.graphs._graphs[key] is x for key, x in captured.items())

    with policy.disable_adapter():
        engine.sync(policy)
    assert same_rollouts(sample(engine), base)
