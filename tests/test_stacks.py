"""Real TRL and real verl, each in its own environment."""

import json
import math
from pathlib import Path

import pytest
from safetensors.torch import load_file

import folders
from peers import TRL, VERL
from support import run_beside
from test_layout import assert_same

pytestmark = pytest.mark.peer

PROGRAMS = Path(__file__).parent / "peer_programs"


def test_trl_trains_and_the_rollouts_logprobs_reach_its_gradient(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run_beside(TRL, PROGRAMS / "trl_steps.py", saved("qwen3_moe"))
    logs = json.loads(output.rpartition("RESULT ")[2])
    norms = {name: rows[0]["grad_norm"] for name, rows in logs.items()}
    assert norms["shifted, plain"] == norms["plain"] != norms["tis"]
    assert norms["shifted"] == pytest.approx(norms["tis"] / math.e, rel=0.02)
    assert norms["exact"] == pytest.approx(norms["plain"], rel=0.2)
    assert norms["exact, LoRA"] > 0
    for tis, exact in zip(logs["tis"] * 2, logs["exact"] + logs["exact, LoRA"], strict=True):
        assert tis["version"] == 2
        assert 0 < tis["rollout_corr/k3_kl"] < 0.05
        assert exact["rollout_corr/kl"] == exact["rollout_corr/k3_kl"] == 0


def test_verl_loads_the_plugin_and_its_engine_carries_our_checkpoint(saved, command, tmp_path):
    served = folders.convert(saved("qwen3_moe"), tmp_path / "served", "fp8")
    assert command("layout", served, "--out", "layout.json").returncode == 0
    run_beside(VERL, PROGRAMS / "verl_engine.py", saved("qwen3_moe"), "layout.json", "got")
    assert_same(load_file("got"), folders.tensors(served))
