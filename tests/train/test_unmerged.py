"""Tests of `lowroll train` with unmerged adapters, on the engine's own packed weights."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import lowroll
from lowroll.checkpoint import pretrained
from lowroll.engine import core_of
from lowroll.train import config_loader, models, trainer
from lowroll.train import memory as run_memory
from lowroll.train.ranks import Ranks
from lowroll.utils import memory

import folders
from checks import same_rollouts
from serving import served
from training import checkpoint_tensors, untimed

UNMERGED = "lora.rank=2", "lora.merge=false"
GAP = "training/rollout_probs_diff_max"


def stored_settings(run):
    return json.loads(Path(run, "run.json").read_text())["config"]


@pytest.fixture
def engines(monkeypatch):
    """The engines that runs build in this process. No run may load a model, or import peft."""
    built = []

    class Recorded(lowroll.Engine):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            built.append(self)

    monkeypatch.setattr(models, "Engine", Recorded)
    monkeypatch.setattr(models.trainer_model, "load", None)
    monkeypatch.setattr(pretrained, "load", None)
    monkeypatch.setitem(sys.modules, "peft", None)
    return built


def test_a_run_has_no_mismatch_saves_its_adapters_and_resumes_to_the_same_bits(
    train, engines, saved
):
    settings = *UNMERGED, "lora.targets=['q_proj', 'experts']", "rollout.format=fp8_tensor"
    settings += "grpo.kl_coef=0.1", "grpo.mini_batches=2", "eval.every=0"
    rows = train("steps=3", *settings)
    assert [row[GAP] for row in rows] == [0, 0, 0]
    assert rows[2]["actor/kl_loss"] > 0
    assert stored_settings("out")["mismatch"]["handling"] == ["exact"]
    checkpoint = Path("out/checkpoints/step-000003")
    assert sorted(path.name for path in checkpoint.iterdir()) == ["adapter", "trainer"]
    kinds = {key.partition(".")[0] for key in folders.tensors(checkpoint / "trainer")}
    assert kinds == {"mean", "square"}
    (engine,) = engines
    loaded = lowroll.Engine(saved("granitemoe"), "fp8_tensor", adapter=checkpoint)
    assert same_rollouts(loaded.generate("Say", n=2), engine.generate("Say", n=2))

    train("steps=1", *settings, out="twice")
    assert untimed(train("steps=3", *settings, out="twice")) == untimed(rows)
    assert_close(checkpoint_tensors("twice"), checkpoint_tensors("out"), rtol=0, atol=0)

    (checkpoint / "adapter/adapter_config.json").unlink()
    assert "is damaged: Found no adapter_config.json" in train("steps=4", *settings, fails=True)


def test_tis_costs_no_pass_for_old_logprobs(train, monkeypatch):
    scored = []
    score = trainer.score_candidates
    monkeypatch.setattr(
        trainer, "score_candidates", lambda m, r, **k: scored.extend(r) or score(m, r, **k)
    )
    settings = "mismatch.handling=tis", "grpo.mini_batches=2", "steps=1", "eval.every=0"
    (row,) = train(*UNMERGED, *settings)
    assert (len(scored), row["rollout_corr/rollout_is_max"]) == (16, 1)


def test_a_quantized_model_is_trained_as_it_is_stored(train, engines, saved):
    static = {"activations": "static", "calibration": [[1, 2, 3]]}
    model = folders.convert(saved("granitemoe"), Path("quantized"), "fp8_tensor", **static)
    assert "Set lora.rank" in train(f"model={model}", fails=True)
    settings = f"model={model}", "lora.rank=2", "eval.every=0"
    assert "Leave lora.merge out" in train(*settings, "lora.merge=true", fails=True)
    assert not Path("out").exists()
    train(*settings, "steps=1")
    assert [row[GAP] for row in train(*settings)] == [0, 0]
    assert "Resuming after step 1" in train.stderr
    assert "From step" not in train.stderr
    train(*settings, "steps=1", "--format", "int8_channel", out="int8_channel")
    assert [engine.plan.format for engine in engines] == ["fp8_tensor"] * 2 + ["int8_channel"]
    assert engines[0].calibration is None  # so the stored scales are in use
    assert core_of(engines[0]).weights.scales.inputs


@pytest.mark.exhaustive
def test_a_server_gets_the_adapters_alone_and_may_sample_ahead(train, engines, saved):
    settings = *UNMERGED, "rollout.format=int8_channel", "eval.every=0", "steps=3"
    server = lowroll.Engine(saved("granitemoe"), "int8_channel")
    with served(server) as url:
        rows = train(*settings, f"rollout.url={url}", out="served")
        assert [row[GAP] for row in rows] == [0, 0, 0]
        assert (server.version, core_of(server).weights.epoch) == (4, 1)
        assert [engine.version for engine in engines] == [0]
        ahead = train(*settings, f"rollout.url={url}", "rollout.staleness=1", out="ahead")
        assert stored_settings("ahead")["mismatch"]["handling"] == ["tis"]
        assert all(row["train/staleness"] <= 1 for row in ahead)
        assert all(row[GAP] == 0 for row in ahead if not row["train/staleness"])
        train(*UNMERGED, "steps=1", "eval.every=0", f"rollout.url={url}", out="other")
        assert "The server holds int8_channel" in train.stderr
    train(*settings)
    assert_close(checkpoint_tensors("served"), checkpoint_tensors("out"), rtol=0, atol=0)


def test_only_unmerged_runs_store_the_key_and_neither_resumes_as_the_other(train):
    train("lora.rank=2", "lora.merge=true", "steps=1", "eval.every=0")
    assert "merge" not in stored_settings("out")["lora"]
    assert "with lora.merge = True, not False" in train(*UNMERGED, fails=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.rank=0"], "so set lora.rank"),
        (["lora.rank=2000"], "lora.rank must be"),
        (["lora.targets=lm_head"], "lora.targets pattern"),
        (["mismatch.handling=replay"], "replays nothing"),
        (["mismatch.rollout_is_batch_normalize=true"], "no importance weights to normalize"),
    ],
)
def test_settings_that_mean_nothing_are_refused_at_once(train, overrides, message):
    assert message in train(*UNMERGED, *overrides, fails=True)
    assert not Path("out").exists()


def test_a_30b_model_is_let_into_24_gb_unless_its_adapters_are_too_large(shared, monkeypatch):
    model = shared / "configs/Qwen--Qwen3-30B-A3B"
    settings = f"model={model}", "task.name=gsm8k", "rollout.format=nvfp4", "lora.rank=16"
    config = config_loader.load_config(None, [*settings, "lora.merge=false"])
    monkeypatch.setattr(memory, "available_on", lambda device: 24 * 10**9)
    plan = models.checked_plan(config, Ranks())
    monkeypatch.setattr(run_memory, "resolve_device", lambda name: torch.device("meta"))
    task = SimpleNamespace(problems=[SimpleNamespace(ids=[1] * 200)], held_out=[], max_length=None)
    assert run_memory.kv_cache_tokens(config, task, plan, 1) >= 4096
    for changes, remedy in [
        ({"lora.targets": ["experts"]}, "lower lora.rank"),
        ({"lora.merge": True}, "lora.merge=false"),
    ]:
        with pytest.raises(lowroll.LowrollError, match=remedy):
            run_memory.check_memory(config.updated(changes), plan, 1)
