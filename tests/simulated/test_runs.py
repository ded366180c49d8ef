"""An audit and training on the simulated device, for every family."""

import gc
import json
import math
import weakref
from pathlib import Path

import pytest

from lowroll.analysis.audit import ReportFolder
from lowroll.analysis.mixed_precision import MixedPrecisionModel
from lowroll.engine.cache import KVCache
from lowroll.errors import LowrollError
from lowroll.train import plots

import families
import tiny

pytestmark = pytest.mark.exhaustive

SMALL_STEPS = (
    *("rollout.prompts=1", "rollout.max_tokens=3", "eval.every=0"),
    *("task.reward=rewards.py:checksum", "task.reward_workers=1"),
)


def each_family(quick):
    """Parametrize a test by `model`. All but these are `long`, as test_flows.py runs each."""
    marks = {name: () if name in quick else pytest.mark.long for name in families.SETTINGS}
    cases = [pytest.param(name, marks=mark) for name, mark in marks.items()]
    return pytest.mark.parametrize("model", cases, indirect=True)


@pytest.fixture
def model(request, tmp_path_factory):
    return tiny.save(families.model(request.param), tmp_path_factory.mktemp(request.param))


@pytest.fixture(autouse=True)
def _draw_no_plots(monkeypatch):
    """Spare the time of the plots, which tests/gpu/test_commands.py draws."""
    monkeypatch.setattr(ReportFolder, "write", lambda *_: None)
    monkeypatch.setattr(plots, "plot", lambda *_: None)


@each_family(families.QUICK[1::2])
def test_an_audit_of_a_family(command, model, device):
    Path("short.txt").write_text("a\nb\n")
    sampling = "--prompts", "short.txt", "--raw", "--max-tokens", 3
    result = command("audit", model, *sampling, "--device", device, "--json")
    assert result.returncode == 0, result.stderr
    for variant in json.loads(result.stdout)["variants"]:
        assert 0 < variant["full_kl"]["value"] < 1
        assert variant["changed_expert_sets"]["value"] < 1


def test_a_search_frees_its_engine_before_it_loads_the_formats(command, saved, device, monkeypatch):
    caches, alive = weakref.WeakSet(), []
    allocate = KVCache.__init__

    def count_caches(*_, **__):
        alive.append(len(caches))
        raise LowrollError("That is far enough.")

    monkeypatch.setattr(KVCache, "__init__", lambda c, *a: caches.add(c) or allocate(c, *a))
    monkeypatch.setattr(MixedPrecisionModel, "__init__", count_caches)
    options = "--limit", 2, "--raw", "--max-tokens", 1, "--max-kl", 1, "--out", "plan.json"
    gc.disable()
    try:
        command("plan", saved("granitemoe"), *options, "--device", device)
    finally:
        gc.enable()
    assert alive == [0]


@each_family(families.QUICK[::2])
def test_a_training_step_of_a_family(train, model, device):
    (step,) = train(f"model={model}", *SMALL_STEPS, "steps=1", "--device", device)
    assert 0 < step["actor/grad_norm"] < math.inf
    assert 0 < step["rollout_corr/k3_kl"] < 1


@pytest.mark.parametrize(
    "settings",
    [
        ("mismatch.handling=['replay', 'rejection']", "grpo.kl_coef=0.1"),
        ("mismatch.handling=['score_centering', 'tis']", "rollout.top_p=0.9"),
        ("mismatch.handling=exact", "lora.rank=2"),
        ("lora.rank=2", "lora.merge=false", "grpo.kl_coef=0.1"),
    ],
    ids=["replay", "centered", "adapters", "unmerged"],
)
def test_a_run_resumes_as_it_would_have_gone_on(train, device, settings):
    settings = *settings, *SMALL_STEPS, "--device", device
    train(*settings, "steps=1", out="resumed")
    resumed, whole = (train(*settings, out=out)[-1] for out in ("resumed", "whole"))
    assert resumed["actor/grad_norm"] == whole["actor/grad_norm"] > 0
