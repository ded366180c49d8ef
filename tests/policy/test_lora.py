"""`lora_policy`: the engine's bits and PEFT's gradients, on the engine's own packed weights."""

import copy

import lora
import pytest
import torch

from lowroll import Engine, score
from lowroll.formats import FORMATS

import families
import simulation
from checks import assert_exact, assert_gradients_match, gradients

PROMPTS = [[(7 * i + 3) % 250 for i in range(37)], [5, 6, 7], [5, 6, 7, 8, 9]]
PRECISIONS = [{"format": format} for format in FORMATS]
PRECISIONS += [{"format": "nvfp4", "activations": "int8", "quantize_head": True}]


def sample(engine, **settings):
    return engine.generate(PROMPTS, n=2, max_tokens=6, ignore_eos=True, **settings)


@pytest.fixture(scope="module", params=families.params())
def hf_model(request):
    return families.model(request.param)


def test_no_bit_differs_over_three_steps(hf_model, request):
    """The families take the precisions in turn."""
    turn = list(families.NAMES).index(request.node.callspec.params["hf_model"])
    engine = Engine(hf_model, **PRECISIONS[turn % len(PRECISIONS)])
    policy = lora.trained(engine, size=0)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    rollouts = sample(engine)
    for step in range(3):
        gradients(policy, rollouts)
        optimizer.step()
        assert not torch.equal(score(policy, rollouts[:1])[0], rollouts[0].logprobs)
        engine.sync(policy)
        rollouts = sample(engine, seed=step, temperature=0.7, top_k=40)
        assert_exact(policy, rollouts)


def test_logprobs_and_gradients_are_those_of_peft_on_the_dequantized_model(hf_model):
    engine = Engine(hf_model, "nvfp4", kv_format="fp32")
    policy = lora.trained(engine)
    engine.sync(policy)
    rollouts = sample(engine, temperature=0.8)
    rounded = simulation.with_nvfp4_weights(copy.deepcopy(hf_model), engine.plan.entries)
    in_peft, peft_gradients = lora.in_peft(rounded, policy)
    gradients(in_peft, rollouts)
    for theirs, rollout in zip(score(in_peft, rollouts), rollouts, strict=True):
        assert (theirs - rollout.logprobs).abs().max() < 1e-3
    # At a first token, the delta rule's norm divides by q·k, and fp32 leaves that few digits.
    tolerance = 3e-3 if hf_model.config.model_type in ("qwen3_5_moe", "qwen3_next") else 3e-4
    assert_gradients_match(gradients(policy, rollouts), peft_gradients(), tolerance)
