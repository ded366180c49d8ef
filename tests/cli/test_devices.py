"""`--device` in every command: `auto`, the note on an idle GPU, and a GPU that is full."""

import json
from pathlib import Path

import pytest
import torch

import lowroll
from lowroll.analysis.audit import commands
from lowroll.analysis.audit.results import AuditSettings
from lowroll.analysis.evaluation import local_model
from lowroll.planning import Precision
from lowroll.train.config_loader import load_config
from lowroll.utils import devices

NOTE = "leaving the GPU idle"
# Each is refused once it has its device, so no model runs.
COMMANDS = {
    "audit": "audit gone",
    "audit --rollouts": "audit gone --rollouts rollouts.json",
    "convert": "convert gone out",
    "eval": "eval gone --data .",
    "generate": "generate gone hi",
    "plan": "plan gone --max-kl 1 --out plan.json",
    "serve": "serve gone --port 0",
    "train": "train model=./gone task.name=arithmetic",
}
each_command = pytest.mark.parametrize("name", COMMANDS)


@pytest.fixture
def see_gpus(monkeypatch):
    """A function that sets how many GPUs lowroll finds."""

    def see(count):
        monkeypatch.setattr(devices, "has_gpu", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)

    return see


@pytest.fixture
def errors_of(command):
    """A function that runs one of COMMANDS with more options, for its lines of standard error."""
    problem = json.dumps({"question": "1 + 1?", "answer": "#### 2"}) + "\n"
    for split in ("train", "test"):
        Path(f"{split}.jsonl").write_text(problem * 8)

    def run(name, *options):
        words = ["./gone" if word == "gone" else word for word in COMMANDS[name].split()]
        result = command(*words, *options)
        assert (result.returncode, result.stdout) == (2, "")
        return result.stderr.splitlines()

    return run


@each_command
def test_only_a_default_device_beside_a_gpu_gets_the_note(errors_of, see_gpus, name):
    def notes(*options):
        return sum(NOTE in line for line in errors_of(name, *options))

    see_gpus(0)
    assert notes() == 0
    see_gpus(1)
    assert [notes(), notes("--device", "cpu"), notes("--device", "auto")] == [1, 0, 0]


def test_commands_that_run_no_model_get_no_note(command, saved, see_gpus):
    see_gpus(1)
    for name in ("plan", "backends"):
        result = command(name, saved("llama"))
        assert (result.returncode, result.stderr) == (0, "")


def test_a_device_in_a_runs_settings_is_no_default(errors_of, see_gpus):
    see_gpus(1)
    assert not any(NOTE in line for line in errors_of("train", "device=cpu"))


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "train"])
def test_a_bad_device_is_refused_before_the_model_is_read(errors_of, see_gpus, name):
    see_gpus(0)
    for device, message in (
        ("gpu", "Unknown device 'gpu'; choose cpu, cuda, cuda:N or auto."),
        ("cuda", "Cannot use cuda"),
        ("meta", "no kernels for meta"),
    ):
        (line,) = errors_of(name, "--device", device)
        assert message in line


@pytest.mark.parametrize(("gpus", "name", "backend"), [(0, "cpu", "cpu"), (2, "cuda", "triton")])
def test_auto_is_a_gpu_if_there_is_one(command, saved, see_gpus, gpus, name, backend):
    see_gpus(gpus)
    model = str(saved("llama"))
    assert devices.resolve_device("auto") == devices.resolve_device(name)
    settings = "model=m", "task.name=gsm8k", "device=auto"
    assert load_config(None, settings).device == name
    listing = command("backends", model, "--device", "auto", "--json")
    assert json.loads(listing.stdout)["auto"] == backend
    auto, named = (local_model(model, None, Precision(), None, d, None) for d in ("auto", name))
    assert auto.fingerprint == named.fingerprint


def test_functions_take_auto(saved, see_gpus, tmp_path):
    see_gpus(0)
    converted = lowroll.convert(saved("llama"), tmp_path / "out", "bf16", device="auto")
    assert lowroll.Engine(converted.path, device="auto").device == torch.device("cpu")


def test_an_audits_commands_stay_on_its_device():
    fields = {"model": "m", "formats": (), "activations": None, "kv_format": "bf16", "keep": ()}
    fields |= {"n": 1, "max_tokens": 64, "temperature": 1, "seed": 0}
    for device, is_named in (("cpu", False), ("cuda:1", True)):
        settings = AuditSettings(**fields, device=device)
        assert (f" device={device}" in commands.train_command(settings, "fp8", "tis")) == is_named
        search = commands.search_command(settings, "fp8", 0.01, "plan.json")
        assert (f" --device {device}" in search) == is_named


@pytest.fixture
def generate_raising(command, saved, monkeypatch):
    """A function that runs `lowroll generate` on an engine that raises an error as it loads."""

    def run(error):
        def fail(*_, **__):
            raise error

        monkeypatch.setattr(lowroll.Engine, "__init__", fail)
        return command("generate", saved("llama"), "hi")

    return run


def test_a_full_gpu_ends_with_status_2_and_the_sizes(generate_raising):
    sizes = (
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.18 GiB "
        "of which 1.25 GiB is free"
    )
    at_start = "CUDA error: out of memory"
    for error, cause in (
        (torch.OutOfMemoryError(f"{sizes}. Of the allocated memory 77.1 GiB is"), sizes),
        (RuntimeError(f"{at_start}\nCUDA kernel errors might be reported later."), at_start),
    ):
        result = generate_raising(error)
        assert result.returncode == 2
        assert f"Error: Not enough memory on the GPU ({cause}). Choose" in result.stderr


def test_other_runtime_errors_keep_their_traceback(generate_raising):
    with pytest.raises(RuntimeError, match="illegal memory access"):
        generate_raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
