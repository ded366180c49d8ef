"""What `lowroll train` saves is what it trained, is complete, and is known to be whole."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lowroll import Engine, LowrollError
from lowroll.conversion.check import check
from lowroll.policy import trainer_model
from lowroll.train import models

import folders
import tiny
from checks import same_rollouts
from folders import sample

LAST = Path("out/checkpoints/step-000001")
PREDICTION = "mtp.layers.0.fc.weight"


@pytest.fixture
def train(command, monkeypatch):
    """A function that trains the tiny MoE in `model` into `out`, and returns the result."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    tiny.save(tiny.model("qwen3_moe", **tiny.GROUPED), Path("model"))
    Path("rewards.py").write_text(
        "def odd(prompt, text, answer):\n    return sum(text.encode()) % 2"
    )
    Path("prompts.txt").write_text("a\nb\n")
    Path("run.toml").write_text("""
        model = "model"
        steps = 1
        task = {prompts = "prompts.txt", reward = "rewards.py:odd", raw = true}
        rollout = {prompts = 2, n = 6, max_tokens = 5}
        optimizer = {lr = 1e-3}
    """)

    def run(*overrides, status=0):
        result = command("train", "run.toml", *overrides, "--out", "out")
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.mark.parametrize(
    ("dtype", "targets"), [("bfloat16", []), ("float32", ["self_attn", "experts"])]
)
def test_the_adapter_loads_the_bits_that_were_trained(train, monkeypatch, dtype, targets):
    engines = []
    build = models.build_engine
    monkeypatch.setattr(
        models, "build_engine", lambda *a, **k: engines.append(build(*a, **k)) or engines[0]
    )
    lora = "lora.rank=2", f"lora.targets={targets}"
    train(*lora, "mismatch.handling=exact", "rollout.format=nvfp4", f"optimizer.dtype={dtype}")
    trained = sample(engines[0])
    assert not same_rollouts(sample(Engine("model", "nvfp4")), trained)
    assert same_rollouts(sample(Engine(LAST, "nvfp4")), trained) == (dtype == "float32")

    shutil.copytree(LAST / "adapter", "alone")
    assert same_rollouts(sample(Engine("model", "nvfp4", adapter="alone")), trained)
    converted = folders.convert("model", "converted", "nvfp4", adapter=LAST)
    assert same_rollouts(sample(Engine(converted)), trained)

    with pytest.raises(LowrollError, match="merged in already"):
        Engine(LAST, adapter="alone")
    other = tiny.save(tiny.model("qwen3_moe", seed=1, **tiny.GROUPED), Path("other"))
    with pytest.raises(LowrollError, match="trained on other weights than those of other"):
        Engine(other, adapter=LAST)
    (LAST / "adapter/base_model.json").unlink()  # as in a checkpoint of version 1
    assert same_rollouts(sample(Engine("model", "nvfp4", adapter=LAST)), trained)


def test_a_merged_checkpoint_says_what_it_loses(train, monkeypatch):
    # Without BF16 matmuls, the trainer holds the model in fp32.
    monkeypatch.setattr(trainer_model, "has_bf16_matmul", lambda device: False)
    lora = "lora.rank=2", "lora.targets=['self_attn', 'experts']"
    stderr = " ".join(train(*lora, "optimizer.lr=1e-6").stderr.split())
    assert float(re.search(r"to BF16 loses (\S+)% .*--adapter", stderr)[1]) > 90


def test_a_trained_checkpoint_is_as_complete_as_a_converted_one(train):
    source = Path("model")
    extra = torch.randn(8, 8).bfloat16()
    folders.edit_weights(source, lambda tensors: tensors.update({PREDICTION: extra}))
    folders.edit_json(source / "config.json", lambda config: config.update(mtp_num_hidden_layers=1))
    (source / "preprocessor_config.json").write_text("{}")
    converted = folders.convert(source, "converted", "bf16")
    train()
    train("steps=2")
    last = LAST.with_name("step-000002")
    assert folders.tensors(last).keys() == folders.tensors(converted).keys()
    assert torch.equal(folders.tensors(last)[PREDICTION], extra)
    assert {p.name for p in last.iterdir()} >= {p.name for p in converted.iterdir()}
    assert [note.kind for note in check(last).notes] == ["extra-layer"]

    folders.edit_weights(converted, lambda tensors: tensors.pop(PREDICTION))
    report = check(converted, against=source)
    assert [note.kind for note in report.notes] == ["absent-prediction-layer"]
    assert [(f.kind, [*f.names]) for f in report.findings] == [
        ("dropped-prediction-layer", [PREDICTION])
    ]


def zero_a_quarter(data):
    quarter = len(data) // 4
    return data[: 2 * quarter] + bytes(quarter) + data[3 * quarter :]


def truncate(data):
    return data[: len(data) * 3 // 4]


@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
def test_a_damaged_file_is_named_before_anything_is_loaded(train, monkeypatch, rank):
    train(settings := f"lora.rank={rank}")
    monkeypatch.setattr(models, "build_engine", lambda *a, **k: pytest.fail("It began to load."))
    files = sorted(LAST.rglob("*.safetensors"))
    assert len(files) == 2 + bool(rank)

    def assert_named(corrupt):
        for path in files:
            path.write_bytes(corrupt(whole := path.read_bytes()))
            assert path.name in train(settings, "steps=2", status=2).stderr
            path.write_bytes(whole)

    assert_named(zero_a_quarter)
    assert_named(truncate)
    state = json.loads((path := LAST / "trainer/state.json").read_text())
    assert (state["format_version"], len(state.pop("files"))) == (2, len(files))
    path.write_text(json.dumps(state | {"format_version": 1}))
    assert_named(truncate)


@pytest.mark.exhaustive
def test_two_ranks_save_an_adapter_and_both_refuse_a_damaged_file(train):
    def on_two_ranks(*overrides):
        torchrun = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        run = "-m", "lowroll", "train", "run.toml", "--out", "out", "lora.rank=2", *overrides
        environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return subprocess.run(
            [
                sys.executable,
                "-m",
                *torchrun,
                "--nproc-per-node=2",
                *run,
                "optimizer.dtype=float32",
            ],
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    extra = {PREDICTION: torch.ones(2, 2)}
    folders.edit_weights(Path("model"), lambda tensors: tensors.update(extra))
    result = on_two_ranks()
    assert result.returncode == 0, result.stderr
    assert PREDICTION in folders.tensors(LAST)
    merged = sample(Engine(LAST, "fp8"))
    assert same_rollouts(sample(Engine("model", "fp8", adapter=LAST)), merged)
    assert not same_rollouts(sample(Engine("model", "fp8")), merged)

    path = LAST / "trainer/rank-1.safetensors"
    path.write_bytes(zero_a_quarter(path.read_bytes()))
    result = on_two_ranks("steps=2")
    assert result.returncode
    assert "rank-1.safetensors fails its checksum" in " ".join(result.stderr.split())
