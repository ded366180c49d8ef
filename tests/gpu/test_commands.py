"""Whole commands with `--device`, on a GPU or on the simulated device.

They share one tiny model and few formats, so that few kernels have to be compiled.
"""

import json
import math
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

import lowroll
from lowroll.kernels import load_backend

import folders
import tiny

LONG = () if torch.cuda.is_available() else pytest.mark.long

pytestmark = pytest.mark.filterwarnings("ignore:Do not load this checkpoint")


@pytest.fixture(autouse=True)
def _know_the_version(tmp_path_factory, monkeypatch):
    """Give lowroll the metadata that its files are stamped with, if it runs from a bare clone."""
    if not any(distributions(name="lowroll")):
        project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
        (folder := tmp_path_factory.mktemp("installed") / "lowroll.dist-info").mkdir()
        metadata = f"Name: lowroll\nVersion: {project['project']['version']}\n"
        (folder / "METADATA").write_text(metadata)
        monkeypatch.syspath_prepend(folder.parent)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tiny.model("granitemoe", **tiny.BLOCKS), tmp_path_factory.mktemp("blocks"))


@pytest.fixture
def prompts(tmp_path):
    """The options that sample a few tokens for each of a few short prompts."""
    (path := tmp_path / "short.txt").write_text("".join(f"Say {n}\n" for n in range(8)))
    return "--prompts", path, "--raw", "--max-tokens", 8


@pytest.fixture
def run_on_device(command, device, monkeypatch):
    """A function that runs a command for its JSON, and checks that the device's kernels ran."""
    kernels = load_backend("triton")
    quantize, devices = kernels.quantize, []

    def watched(tensor, *args, **kwargs):
        devices.append(tensor.device)
        return quantize(tensor, *args, **kwargs)

    monkeypatch.setattr(kernels, "quantize", watched)

    def run(*arguments):
        devices.clear()
        name = "cuda" if device.type == "cuda" else device
        result = command(*arguments, "--device", name, "--json")
        assert result.returncode == 0, result.stderr
        assert set(devices) == {device}
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize(
    "format", ["fp8_block", "fp8_tensor", "nvfp4", "nvfp4_mse", "mxfp4", "int4"]
)
def test_a_conversion_has_the_cpus_bytes(run_on_device, model, format, monkeypatch):
    run_on_device("convert", model, "found", "--format", format)
    # The CPU's kernels have the reference's bytes, and would take a while to compile.
    monkeypatch.setattr(load_backend("cpu"), "quantize", load_backend("reference").quantize)
    monkeypatch.setattr(load_backend("cpu"), "amax", load_backend("reference").amax)
    expected = lowroll.convert(model, "expected", format)
    assert folders.contents(Path("found")) == folders.contents(expected.path)

    run_on_device("convert", "found", "found-again", "--format", "fp8_channel")
    expected = lowroll.convert("found", "expected-again", "fp8_channel")
    assert folders.contents(Path("found-again")) == folders.contents(expected.path)


def test_an_audit_finds_more_mismatch_in_fp8_than_in_bf16(run_on_device, model, prompts, device):
    audit = run_on_device("audit", model, *prompts, "--out", "audit")
    bf16, *quantized = (variant["full_kl"]["value"] for variant in audit["variants"])
    assert 0 < bf16 < min(quantized) <= max(quantized) < 0.1
    assert audit["environment"]["trainer_dtype"] == "bfloat16"
    assert f" device={audit['settings']['device']}" in audit["recommendation"]["commands"][-1]
    if device.type == "cuda":
        assert audit["environment"]["gpu"] in Path("audit/report.html").read_text()


def test_an_audit_explains_the_mismatch(run_on_device, model, prompts):
    audit = run_on_device("audit", model, *prompts, "--explain", "--out", "audit")
    (explanation,) = audit["explanations"]
    assert explanation["sources"]["weights"] > 0
    measured = [group for group in explanation["groups"] if group["ablated"]]
    assert measured
    assert all(0.1 < group["kl"] / group["ablated"] < 10 for group in measured)


def test_an_audit_names_the_fault_in_rollouts(run_on_device, model):
    sampling = "-n", 8, "--max-tokens", 16, "--ignore-eos", "--temperature", 0.5
    generated = run_on_device("generate", model, "hi", "--format", "fp8", *sampling)
    Path("rollouts.json").write_text(json.dumps(generated))
    audit = "audit", model, "--rollouts", "rollouts.json"
    assert run_on_device(*audit)["causes"] == []
    (cause,) = run_on_device(*audit, "--temperature", 1)["causes"]
    assert cause["name"] == "temperature"


def test_a_search_spends_its_bytes_on_less_mismatch(run_on_device, model, prompts):
    found = run_on_device("plan", model, *prompts, "--max-bytes", "+50%", "--out", "plan.json")
    chosen, default = (found["measured"][name] for name in ("chosen", "default"))
    assert default["nbytes"] < chosen["nbytes"] <= 1.5 * default["nbytes"]
    assert 0 < chosen["kl"]["value"] < default["kl"]["value"]


@pytest.mark.parametrize("handling", ["tis", "exact"])
def test_three_training_steps(train, model, device, handling):
    name = "cuda" if device.type == "cuda" else device
    settings = f"model={model}", "steps=3", f"mismatch.handling={handling}", "eval.limit=2"
    steps = train(*settings, "task.reward=rewards.py:checksum", "--device", name)[-3:]
    assert [step["training/global_step"] for step in steps] == [1, 2, 3]
    for step in steps:
        assert 0 < step["actor/grad_norm"] < math.inf
        mismatch = step["rollout_corr/k3_kl"]
        assert mismatch == 0 if handling == "exact" else 0 < mismatch < 0.1
    saved = Path("out/checkpoints/step-000003/model.safetensors")
    assert saved.read_bytes() != (model / saved.name).read_bytes()


@pytest.mark.parametrize("rank", [pytest.param(2, marks=LONG)])
def test_three_steps_on_unmerged_adapters(train, model, device, rank):
    name = "cuda" if device.type == "cuda" else device
    settings = f"model={model}", "steps=3", f"lora.rank={rank}", "lora.merge=false", "eval.every=0"
    steps = train(*settings, "task.reward=rewards.py:checksum", "--device", name)[-3:]
    assert [step["rollout_corr/k3_kl"] for step in steps] == [0, 0, 0]
    assert all(0 < step["actor/grad_norm"] < math.inf for step in steps)
