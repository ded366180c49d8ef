"""Unmerged adapters on the Triton backend, for every family."""

import itertools

import lora
import pytest
import torch

from lowroll import Engine, lora_policy, score
from lowroll.kernels import triton

import families
from checks import assert_exact, assert_gradients_match, gradients, same_bits

ON_A_GPU = torch.cuda.is_available()
PROMPTS = [[3, 10, 17, 24] * 9, [5, 6]] if ON_A_GPU else [[5, 6]]
STEPS = 3 if ON_A_GPU else 1
FORMATS = ("nvfp4", "fp8_block", "bf16", "int8", "mxfp4", "int4", "int8_channel")
MODELS = list(zip(families.NAMES, itertools.cycle(FORMATS)))

pytestmark = [] if ON_A_GPU else pytest.mark.long


def sample(engine, **settings):
    return engine.generate(PROMPTS, max_tokens=12 if ON_A_GPU else 2, ignore_eos=True, **settings)


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_no_bit_differs_over_some_steps_and_gradients_are_like_torchs(
    device, name, format, monkeypatch
):
    engine = Engine(families.model(name), format, device=device, backend="triton")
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
    assert not same_bits(score(policy, before)[0].detach().cpu(), before[0].logprobs)
    found = gradients(policy, rollouts)
    monkeypatch.delattr(triton, "backward")
    assert_gradients_match(found, gradients(lora_policy(engine), rollouts), 0.04)
