"""Tests of `lowroll train` on a tiny MoE."""

import errno
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from lowroll import Engine
from lowroll.tasks import arithmetic
from lowroll.train import checkpoints, config_loader, plots, run_folder, saving, trainer
from lowroll.train.ranks import Ranks
from lowroll.utils import memory, runs

import families
import tiny
from training import REWARDS, checkpoint_tensors, distance, first_gradient, untimed


def test_a_run_leaves_metrics_a_plot_and_a_model_that_transformers_loads(train, command, saved):
    rows = train("tensorboard=true", "checkpoint.every=1")
    assert [row[run_folder.STEP] for row in rows] == [0, 1, 2]
    assert 0 < rows[1]["rollout_corr/k3_kl"] < 0.1
    assert rows[1]["rollout_corr/rollout_is_max"] > 1
    assert "val-core/prompts/reward/mean@1" in rows[0].keys() & rows[2].keys()
    assert "Step 2: reward" in train.stderr
    assert [path.name for path in Path("out/checkpoints").iterdir()] == ["step-000002"]
    trained, report = AutoModelForCausalLM.from_pretrained(
        "out/checkpoints/step-000002", output_loading_info=True
    )
    assert not any(report.values())
    first = AutoModelForCausalLM.from_pretrained(saved("granitemoe"))
    assert all(
        not torch.equal(p, first.get_parameter(n))
        for n, p in trained.named_parameters()
        if p.ndim > 1
    )
    assert Engine("out/checkpoints/step-000002").generate("Say", max_tokens=2)
    assert Path("out/plot.png").read_bytes().startswith(b"\x89PNG")
    assert b"rollout_corr/k3_kl" in next(Path("out/tensorboard").iterdir()).read_bytes()
    again = json.loads(command("train", "run.toml", "--out", "out", "--json").stdout)
    assert again["metrics"] == rows[-1]


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "grpo.mini_batches=2",
            "rollout.format=fp8_tensor",
            "rollout.top_p=0.9",
            "grpo.kl_coef=0.1",
        ],
        [
            "rollout.kv_format=fp8",
            "lora.rank=2",
            "lora.targets=['q_proj', 'experts']",
            "grpo.kl_coef=0.1",
        ],
    ],
    ids=["full", "lora"],
)
def test_exact_mode_has_no_mismatch_and_resumes_to_the_same_weights(train, overrides):
    overrides = ["mismatch.handling=exact", *overrides]
    rows = train("steps=3", "eval.every=1", *overrides)
    assert [row["training/rollout_probs_diff_max"] for row in rows[1:]] == [0, 0, 0]
    assert rows[3]["actor/kl_loss"] > 0
    train("steps=1", "eval.every=1", *overrides, out="twice")
    assert untimed(train("steps=3", "eval.every=1", *overrides, out="twice")) == untimed(rows)
    assert_close(checkpoint_tensors("twice"), checkpoint_tensors("out"), rtol=0, atol=0)


def test_a_lora_checkpoint_holds_the_merged_model_and_the_adapter(train, saved):
    import peft

    train("lora.rank=2", "optimizer.lr=1e-2", "optimizer.dtype=float32")
    merged = AutoModelForCausalLM.from_pretrained("out/checkpoints/step-000002")
    base = tiny.model("granitemoe")
    ids = torch.tensor([[1, 2, 3]])
    before = base(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, "out/checkpoints/step-000002/adapter")
    assert_close(merged(ids).logits, adapted(ids).logits)
    assert (merged(ids).logits - before).abs().max() > 0.01


def test_micro_batches_and_checkpointing_leave_the_gradient_as_it_is(train):
    mode = [
        "mismatch.handling=['tis', 'rejection', 'replay']",
        "mismatch.rollout_rs_threshold=4e-4",
        "mismatch.rollout_is_batch_normalize=true",
    ]
    whole, row = first_gradient(train, *mode, "optimizer.activation_checkpointing=false")
    split, _ = first_gradient(train, *mode, "optimizer.micro_batch_tokens=25")
    assert 0 < row["rollout_corr/rollout_rs_masked_fraction"] < 1
    assert distance(split, whole) < 1e-4


def test_on_policy_the_modes_agree_where_their_formulas_do(train):
    coarse = [
        "rollout.format=nvfp4",
        "rollout.keep=down_proj",
        "optimizer.grad_clip=1e9",
        "mismatch.rollout_is_threshold=1e9",
    ]
    tis, _ = first_gradient(train, *coarse)
    plain, _ = first_gradient(train, *coarse, "mismatch.handling=none")
    bypass = [*coarse, "mismatch.bypass=true"]
    reinforce, _ = first_gradient(train, *bypass, "mismatch.loss_type=reinforce")
    clipped, row = first_gradient(train, *bypass)
    assert distance(reinforce, tis) < 1e-4
    assert distance(plain, tis) > 0.02
    assert row["actor/pg_clipfrac"] > 0
    assert distance(clipped, tis) > 0.02


def test_groups_without_signal_are_replaced_while_tries_last(train):
    rows = train(
        "task.reward=rewards:constant", "grpo.filter_groups=true", "grpo.max_num_gen_batches=3"
    )
    assert (rows[1]["train/num_gen_batches"], rows[1]["actor/grad_norm"]) == (3, 0)


def test_a_large_mismatch_is_warned_of_once(train, monkeypatch):
    score = trainer.score_candidates
    monkeypatch.setattr(
        trainer, "score_candidates", lambda *a, **k: [row - 0.5 for row in score(*a, **k)]
    )
    train()
    assert train.stderr.count("rollout_corr/kl is 0.") == 1


def test_after_any_failure_the_last_checkpoint_is_whole_and_the_run_goes_on(train, monkeypatch):
    expected = train(out="whole")
    train("steps=1")
    before = checkpoint_tensors("out")
    score = trainer.score_candidates

    def full_disk(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def poisoned(*arguments, **options):
        rows = score(*arguments, **options)
        if rows[0].requires_grad:
            rows[0].register_hook(lambda gradient: gradient * torch.inf)
        return rows

    rewards = Path("rewards.py")
    for name, message in [
        ("raises", "raised ZeroDivisionError at rewards.py, line 9, for the prompt 'Say"),
        ("nan", "finite number, not nan"),
    ]:
        rewards.write_text(f"{REWARDS}\nvowels = {name}")
        assert message in train(fails=True)
    rewards.write_text(REWARDS)
    for module, name, fault, message in [
        (checkpoints, "save_file", full_disk, "disk is too full"),
        (trainer, "score_candidates", poisoned, "is not finite, so no weight was changed"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, fault)
            assert message in train(fails=True)
    assert [path.name for path in Path("out/checkpoints").iterdir()] == ["step-000001"]
    assert_close(checkpoint_tensors("out"), before, rtol=0, atol=0)
    assert untimed(train())[-1] == untimed(expected)[-1]
    assert_close(checkpoint_tensors("out"), checkpoint_tensors("whole"), rtol=0, atol=0)

    assert "with seed = 0, not 1" in train("seed=1", fails=True)
    assert "finished run with rollout.n = 4" in train("rollout.n=2", fails=True)
    shutil.copy("run.toml", "out/checkpoints/step-000002/trainer/state.safetensors")
    assert "is damaged: state.safetensors" in train("steps=3", fails=True)


@pytest.mark.exhaustive
def test_a_run_killed_and_resumed_ends_with_the_same_weights(train):
    overrides = ["steps=8", "checkpoint.every=2", "rollout.prompts=12", "grpo.mini_batches=2"]
    command = [sys.executable, "-m", "lowroll", "train", "run.toml", "--out", "out", *overrides]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=environment) as process:
        while len(run_folder.read_metrics(Path("out"))) < 5 and process.poll() is None:
            time.sleep(0.005)  # until step 4 is recorded, and its checkpoint is being written
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert runs.latest(Path("out")).name < "step-000008"
    assert untimed(train(*overrides)) == untimed(train(*overrides, out="whole"))
    assert_close(checkpoint_tensors("out"), checkpoint_tensors("whole"), rtol=0, atol=0)


def test_plots_average_seeds_and_name_what_differs(train, command):
    for out, overrides in {"a": [], "b": ["seed=1"], "c": ["rollout.format=bf16"]}.items():
        train("steps=1", *overrides, out=out)
    with Path("a/metrics.jsonl").open("a") as file:
        file.write('{"training/global_st')
    groups = plots.group_runs([Path(name) for name in "abc"])
    assert {label: len(runs) for label, runs in groups.items()} == {"fp8_block": 2, "bf16": 1}
    Path("loading").mkdir()
    Path("loading/.lock").touch()
    result = command("plot", "a", "b", "c", "loading", "--out", "all.svg")
    assert (result.returncode, "no step has finished yet: loading" in result.stderr) == (0, True)
    assert "No step has finished yet in loading" in command("plot", "loading").stderr
    assert "fp8_block (2 runs)" in Path("all.svg").read_text()
    assert "is not a run" in command("plot", ".").stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["rollout.max_token=3"],
            "Unknown setting 'rollout.max_token'. Did you mean 'rollout.max_tokens'",
        ),
        (["lr=1"], "Did you mean 'optimizer.lr'"),
        (["steps=many"], "steps should be a valid integer, not 'many'"),
        (["steps=true"], "steps should be a valid integer"),
        (["optimizer.lr=nan"], "optimizer.lr should be a finite number"),
        (["rollout=3"], "rollout should be a section"),
        (["rollout.n=1"], "rollout.n should be greater than or equal to 2"),
        (["steps"], "An override is KEY=VALUE"),
        (["--format", "fp9"], "Unknown format 'fp9'"),
        (["mismatch.handling=exakt"], "Did you mean 'exact'"),
        (["mismatch.handling=['exact', 'tis']"], "replay and score_centering combine"),
        (["mismatch.rollout_is_threshold=5_1"], "in rising order"),
        (["grpo.mini_batches=5"], "more than rollout.prompts"),
        (["task.name=gsm8k"], "either task.name"),
        (["task.reward=rewards.py:lone"], "function of (prompt, text, answer)"),
        (["task.reward=absent:f"], "No module named 'absent'"),
        (["task.answer_column=golf"], "Did you mean 'gold'"),
        (["rollout.max_tokens=600"], "prompts.csv, line 2: Prompt 1 of 14 is too long"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(train, overrides, message):
    assert message in train(*overrides, fails=True)
    assert not Path("out").exists()


def test_what_lora_lacks_is_said_before_any_weight_is_loaded(train, monkeypatch):
    monkeypatch.setattr("lowroll.train.models.Engine", None)
    assert "lora.targets pattern" in train("lora.rank=2", "lora.targets=['nowhere']", fails=True)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "`lora` extra" in train("lora.rank=2", fails=True)
    assert not Path("out").exists()


def test_a_model_that_will_not_fit_and_a_folder_in_use_are_refused(train, monkeypatch):
    assert "holds other files" in train(out=".", fails=True)
    with run_folder.open_run_folder(config_loader.load_config(Path("run.toml"), ["out=out"])):
        assert "Another run is writing" in train(fails=True)
    monkeypatch.setattr(memory, "available", lambda: 2**20)
    assert "Train adapters instead (lora.rank=16 lora.merge=false)" in train(fails=True)


def test_a_configuration_reads_the_same_however_it_was_saved(tmp_path):
    text = 'model = "m"\n[task]\nname = "arithmetic"\n'
    path = tmp_path / "a.toml"
    path.write_text(text)
    expected = config_loader.load_config(path)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding=encoding, newline="\r\n")
        assert config_loader.load_config(path) == expected


def test_arithmetic_holds_out_a_fifth_and_takes_the_first_number():
    train, held_out = arithmetic.problems(19)
    assert (len(set(train)), len(set(held_out) - set(train))) == (320, 80)
    assert all(sum(map(int, prompt[:-1].split("+"))) == int(answer) for prompt, answer in train)
    texts = ["12", " 12\n3+4=7", "120", "1", "so 12"]
    assert [arithmetic.is_right(text, "12") for text in texts] == [True, True, False, False, False]


def test_the_plain_loop_runs_and_its_exact_form_has_no_mismatch(saved, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/plain_loop.py"))
    for flags, is_zero in (([], False), (["--exact"], True)):
        with mock.patch.object(sys, "argv", flags):
            example["main"](str(saved("granitemoe")), "1")
        assert capsys.readouterr().out.endswith("KL 0\n") == is_zero


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "nemotron_h"])
def test_a_policy_saved_in_many_files_loads_as_it_was(family, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 20_000)
    policy = families.model(family)
    saving.save_policy(policy, tmp_path, Ranks())
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), policy.state_dict(), rtol=0, atol=0)
