"""Unmerged adapters on disk: ours in PEFT, and PEFT's as people publish them."""

import copy
import warnings

import lora
import peft
import pytest

from lowroll import Engine, score

import families
import simulation
from checks import same_rollouts
from folders import sample


def assert_agrees(peft_model, rollouts, tolerance=1e-3):
    for theirs, rollout in zip(score(peft_model, rollouts), rollouts, strict=True):
        assert (theirs - rollout.logprobs).abs().max() < tolerance


@pytest.mark.parametrize("family", families.params())
def test_a_saved_adapter_gives_the_trained_bits_and_loads_in_peft(family, tmp_path):
    hf_model = families.model(family)
    engine = Engine(hf_model, "nvfp4", kv_format="fp32")
    # PEFT takes no adapter on the `out_proj` of Nemotron's Mamba layers.
    targets = [name for name in lora.everything(engine) if "mixer.out_proj" not in name]
    policy = lora.trained(engine, targets=targets)
    engine.sync(policy)
    rollouts = sample(engine)
    policy.save_pretrained(tmp_path)
    loaded = Engine(hf_model, "nvfp4", kv_format="fp32", adapter=tmp_path)
    assert same_rollouts(sample(loaded), rollouts)

    rounded = simulation.with_nvfp4_weights(copy.deepcopy(hf_model), engine.plan.entries)
    with warnings.catch_warnings(action="error"):  # PEFT only warns of missing keys
        assert_agrees(peft.PeftModel.from_pretrained(rounded, tmp_path), rollouts)
