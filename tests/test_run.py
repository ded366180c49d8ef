"""The build of torch that run.py installs, with stand-ins for nvidia-smi and pip."""

import importlib.util
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gets a CUDA build")

CPU, CUDA_12, CUDA_13 = "torch==2.13.0+cpu", "torch==2.13.0+cu126", "torch===2.13.0"


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """A function that starts run.py where nvidia-smi is this script. It lists the torches taken."""
    spec = importlib.util.spec_from_file_location("run", Path(__file__).parents[1] / "run.py")
    run = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(run)
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.setattr(run.venv, "create", lambda folder, **_: folder.mkdir(exist_ok=True))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def start(nvidia_smi):
        program = tmp_path / "nvidia-smi"
        program.unlink(missing_ok=True)
        if nvidia_smi:
            program.write_text(f"#!/bin/sh\n{nvidia_smi}\n")
            program.chmod(0o755)
        asked = []
        monkeypatch.setattr(run, "install", lambda python, first, *_, **__: asked.append(first))
        run.prepared_python()
        return [name for name in asked if name.startswith("torch")]

    return start


@pytest.mark.parametrize(
    ("nvidia_smi", "torch"),
    [
        (None, CPU),
        ("echo NVIDIA-SMI has failed.; exit 9", CPU),
        ("echo No devices were found", CPU),
        ("echo 535.104.05", CUDA_12),
        ("echo 580.65.06; echo 580.65.06", CUDA_13),
    ],
)
def test_the_build_suits_the_driver_and_is_installed_once(installs, nvidia_smi, torch):
    assert installs(nvidia_smi) == [torch]
    assert installs(nvidia_smi) == []


def test_a_cuda_build_replaces_the_cpus_and_then_stays(installs):
    assert installs(None) == [CPU]
    assert installs("echo 580.65.06") == [CUDA_13]
    assert installs(None) == []


def test_a_hidden_gpu_gets_no_cuda_build(installs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert installs("echo 580.65.06") == [CPU]
