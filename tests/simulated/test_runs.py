"""An audit and training on the simulated device, for every family."""

import json
import math
from pathlib import Path

import pytest

from lowroll.analysis.audit import ReportFolder
from lowroll.train import plots

import families
import tiny

pytestmark = pytest.mark.exhaustive

SMALL_STEPS = (
    *("rollout.prompts=1", "rollout.max_tokens=3", "eval.every=0"),
    *("task.reward=rewards.py:checksum", "task.reward_workers=1"),
)


@pytest.fixture(scope="module", params=families.SETTINGS)
def model(request, tmp_path_factory):
    return tiny.save(families.model(request.param), tmp_path_factory.mktemp(request.param))


@pytest.fixture(autouse=True)
def _draw_no_plots(monkeypatch):
    """Spare the time of the plots, which tests/gpu/test_commands.py draws."""
    monkeypatch.setattr(ReportFolder, "write", lambda *_: None)
    monkeypatch.setattr(plots, "plot", lambda *_: None)


def test_an_audit_of_a_family(command, model, device):
    Path("short.txt").write_text("a\nb\n")
    sampling = "--prompts", "short.txt", "--raw", "--max-tokens", 3
    result = command("audit", model, *sampling, "--device", device, "--json")
    assert result.returncode == 0, result.stderr
    for variant in json.loads(result.stdout)["variants"]:
        assert 0 < variant["full_kl"]["value"] < 1
        assert variant["changed_expert_sets"]["value"] < 1


def test_a_training_step_of_a_family(train, model, device):
    (step,) = train(f"model={model}", *SMALL_STEPS, "steps=1", "--device", device)
    assert 0 < step["actor/grad_norm"] < math.inf
    assert 0 < step["rollout_corr/k3_kl"] < 1


@pytest.mark.parametrize(
    "settings",
    [
        ("mismatch.handling=['replay', 'rejection']", "grpo.kl_coef=0.1"),
        ("mismatch.handling=exact", "lora.rank=2"),
    ],
    ids=["replay", "adapters"],
)
def test_a_run_resumes_as_it_would_have_gone_on(train, device, settings):
    settings = *settings, *SMALL_STEPS, "--device", device
    train(*settings, "steps=1", out="resumed")
    resumed, whole = (train(*settings, out=out)[-1] for out in ("resumed", "whole"))
    assert resumed["actor/grad_norm"] == whole["actor/grad_norm"] > 0
