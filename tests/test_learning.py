"""That training teaches something, and that it stays exact on a real model."""

import random
import runpy
from pathlib import Path

import pytest
import torch

import lowroll
from lowroll.policy import stock
from lowroll.tasks import BUILT_IN_PROMPTS
from lowroll.train import grpo, records
from lowroll.train.config import OptimizerConfig
from lowroll.train.optimizer import AdamW

from harness import GRANITE
from support import assert_exact, gradients

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.exhaustive


def test_held_out_reward_rises_under_grpo_and_not_with_shuffled_rewards(command, monkeypatch):
    torch.set_num_threads(1)
    runpy.run_path(str(EXAMPLES / "tiny_adder.py"))["teach"]("runs/adder")

    def gain(out):
        result = command("train", EXAMPLES / "tiny_adder.toml", "eval.every=60", "--out", out)
        assert result.returncode == 0, result.stderr
        first, *_, last = records.read_metrics(Path(out))
        name = "val-core/arithmetic/reward/mean@8"
        assert 0.2 < first[name] < 0.7
        return last[name] - first[name]

    assert gain("true") > 0.1  # the standard error of 640 samples is 0.02
    advantages, shuffler = grpo.advantages, random.Random(0)
    monkeypatch.setattr(
        grpo,
        "advantages",
        lambda r, by_std: advantages(r[shuffler.sample(range(len(r)), len(r))], by_std),
    )
    assert gain("shuffled") < 0.02


@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
def test_granite_stays_exact_across_three_optimizer_steps(format):
    """Of the experts, only two layers' are trained, so that this runs beside other tests."""
    policy = stock.load(GRANITE, torch.bfloat16)
    for name, parameter in policy.named_parameters():
        parameter.requires_grad_("experts" not in name or ".0." in name or ".23." in name)
    engine = lowroll.Engine(policy, format)
    lowroll.make_exact(policy, format)
    optimizer = AdamW(
        {n: p for n, p in policy.named_parameters() if p.requires_grad}, OptimizerConfig()
    )
    seen = set()
    for step in range(4):
        rollouts = engine.generate(BUILT_IN_PROMPTS[2:3], n=2, max_tokens=6, top_k=20)
        assert_exact(policy, rollouts)
        seen.add(rollouts[0].logprobs[0].item())
        if step < 3:
            gradients(policy, rollouts)
            optimizer.step(1e-5, divisor=1)
            engine.sync(policy)
    assert len(seen) == 4
