"""A test that training raises the held-out reward, with shuffled rewards as its control."""

import random
import runpy
from pathlib import Path

import pytest
import torch

from lowroll.train import grpo, run_folder

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.exhaustive


def test_held_out_reward_rises_under_grpo_and_not_with_shuffled_rewards(command, monkeypatch):
    torch.set_num_threads(1)
    runpy.run_path(str(EXAMPLES / "tiny_adder.py"))["teach"]("models/adder")

    def gain(out):
        result = command("train", EXAMPLES / "tiny_adder.toml", "eval.every=60", "--out", out)
        assert result.returncode == 0, result.stderr
        first, *_, last = run_folder.read_metrics(Path(out))
        name = "val-core/arithmetic/reward/mean@8"
        assert 0.2 < first[name] < 0.7
        return last[name] - first[name]

    assert gain("true") > 0.1  # the standard error of 640 samples is 0.02
    advantages = grpo.advantages
    shuffler = random.Random(0)

    def shuffled_advantages(rewards, by_std):
        order = shuffler.sample(range(len(rewards)), len(rewards))
        return advantages(rewards[order], by_std)

    monkeypatch.setattr(grpo, "advantages", shuffled_advantages)
    assert gain("shuffled") < 0.02
