"""Real TRL and real verl, each in its own environment."""

import json
import math
import sys
from contextlib import chdir
from pathlib import Path

import pyarrow
import pytest
import tool_user
from pyarrow import parquet
from safetensors.torch import load_file

import folders
from checks import assert_same_tensors
from outside import GRANITE, PEER_PROGRAMS, python_of, run_beside
from peers import TRL, VERL
from training import read_lines

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def trl_runs(saved, tmp_path_factory):
    """The logs of TRL's runs, the messages of its refusals, and the folder that it ran in."""
    folder = tmp_path_factory.mktemp("trl")
    quantized = folders.convert(saved("qwen3_moe"), folder / "quantized", "fp8_block")
    calling = tool_user.save(folder / "tool_user", max_position_embeddings=128)
    with chdir(folder):
        models = saved("qwen3_moe"), quantized, calling
        output = run_beside(TRL, PEER_PROGRAMS / "trl_steps.py", *models)
    return *json.loads(output.rpartition("RESULT ")[2]), folder


def test_trl_trains_and_the_rollouts_logprobs_reach_its_gradient(trl_runs):
    logs, _, _ = trl_runs
    norms = {name: rows[0]["grad_norm"] for name, rows in logs.items()}
    assert norms["shifted, plain"] == norms["plain"] != norms["tis"]
    assert norms["shifted"] == pytest.approx(norms["tis"] / math.e, rel=0.02)
    assert norms["exact"] == pytest.approx(norms["plain"], rel=0.2)
    assert norms["exact, LoRA"] > 0
    for tis, exact in zip(logs["tis"] * 2, logs["exact"] + logs["exact, LoRA"], strict=True):
        assert tis["version"] == 2
        assert 0 < tis["rollout_corr/k3_kl"] < 0.05
        assert exact["rollout_corr/kl"] == exact["rollout_corr/k3_kl"] == 0


def test_trl_trains_a_lora_policy_and_resumes_it_to_the_same_bits(trl_runs):
    logs, refusals, folder = trl_runs
    first, second = logs["packed"]
    assert first["rollout_corr/kl"] == second["rollout_corr/kl"] == 0
    assert first["kl"] == 0 < second["kl"]  # from the same weights without the adapters
    names = ("whole/checkpoint-1", "whole/checkpoint-2", "resumed/checkpoint-2")
    early, whole, resumed = (folders.tensors(folder / name) for name in names)
    assert all(".lora_" in name for name in whole)
    assert_same_tensors(resumed, whole)
    assert not any(early[name].equal(whole[name]) for name in whole if "q_proj" in name)
    assert logs["packed, another engine"][0]["rollout_corr/rollout_is_max"] > 1
    for message, cause in zip(refusals, ("Give engine=", "peft_config", "entropies"), strict=True):
        assert cause in message


def test_trls_own_tools_and_environments_train_without_a_mismatch(trl_runs):
    logs, _, _ = trl_runs
    for row in logs["tools"] + logs["environment"]:
        assert row["tools/call_frequency"] > 1
        assert row["tools/failure_frequency"] == 0
        assert row["rollout_corr/kl"] == row["rollout_corr/k3_kl"] == 0
        assert 0 < row["grad_norm"] < math.inf
    assert all(row["rewards/Counter/mean"] > 0 for row in logs["environment"])


def test_verl_loads_the_plugin_and_its_engine_carries_our_checkpoint(saved, command, tmp_path):
    served = folders.convert(saved("qwen3_moe"), tmp_path / "served", "fp8")
    assert command("layout", served, "--out", "layout.json").returncode == 0
    run_beside(VERL, PEER_PROGRAMS / "verl_engine.py", saved("qwen3_moe"), "layout.json", "got")
    assert_same_tensors(load_file("got"), folders.tensors(served))


@pytest.fixture
def importable(monkeypatch):
    """Let a reward's workers import a peer's package, as if it were installed beside lowroll."""

    def add(environment):
        (packages,) = python_of(environment).parents[1].glob("lib/*/site-packages")
        monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])

    return add


def test_trls_own_rewards_train_unchanged(train, importable):
    importable(TRL)
    names = ["think_format_reward", "get_soft_overlong_punishment"]
    Path("chats.jsonl").write_text('{"prompt": [{"role": "user", "content": "Why?"}], "gold": 1}')
    rows = train(
        *("steps=1", "eval.every=0", "task.prompts=chats.jsonl", "task.reward_weights=[1, 4]"),
        f"task.reward={[f'trl.rewards:{name}' for name in names]}",
        "task.reward_kwargs={max_completion_len = 6, soft_punish_cache = 4}",
    )
    samples = read_lines("out/samples/step-000001.jsonl")
    assert {s["score"] for s in samples if s["finish_reason"] == "length"} == {-3}
    assert rows[-1]["reward_extra/think_format_reward/mean"] == 0


def test_granite_trains_on_gsm8k_as_verl_prepares_and_scores_it(command, importable, shared):
    """Take the problems with the shortest solutions, so that the samples are short too."""
    importable(VERL)
    problems = sorted(read_lines(shared / "data/gsm8k/train.jsonl"), key=lambda p: len(p["answer"]))
    request = ' Let\'s think step by step and output the final answer after "####".'
    system = {"role": "system", "content": "Be brief."}  # Granite's own holds today's date
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [system, {"role": "user", "content": problem["question"] + request}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": problem["answer"].split("#### ")[1]},
            "extra_info": {"split": "train", "index": index, **problem},
        }
        for index, problem in enumerate(problems[:8])
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "train.parquet")
    result = command(
        *("train", f"model={GRANITE}", "steps=2", "lora.rank=8", "task.prompts=train.parquet"),
        "task.reward=verl.utils.reward_score.gsm8k:compute_score",
        *("rollout.prompts=4", "rollout.n=4", "rollout.max_tokens=96"),
        "task.reward_kwargs.method=flexible",  # Granite seldom writes `#### N` as verl asks
    )
    assert result.returncode == 0, result.stderr
    for row in read_lines("runs/train/metrics.jsonl"):
        assert row["critic/score/mean"] == row["critic/score/openai/gsm8k/mean"] > 0
        assert row["actor/grad_norm"] > 0
    assert row["training/global_step"] == 2
