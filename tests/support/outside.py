"""Reaching what lies outside the repository: a test skips without it, except in CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from peers import TRITON, Environment, peer_folder

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NO_PEERS = "the peers are not installed; `python tests/support/peers.py` installs them"
PEER_PROGRAMS = Path(__file__).parent / "peer_programs"


def absent(reason):
    """Skip a test whose outside material is missing. In CI nothing may be."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def installed(requirements):
    """The folder that holds these peers."""
    if not (packages := peer_folder(*requirements)).is_dir():
        absent(_NO_PEERS)
    return packages


def python_of(environment):
    return environment.python or absent(_NO_PEERS)


def run_beside(peers, *arguments, **environment):
    """Run Python, offline, in these peers' environment or with them on its path, for its output."""
    is_apart = isinstance(peers, Environment)
    folders = [
        None if is_apart else installed(peers),
        Path(__file__).parent,
        os.environ.get("PYTHONPATH"),
    ]
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
    environment |= {"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    python = python_of(peers) if is_apart else sys.executable
    result = subprocess.run(
        [python, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def interpret(marks):
    """Run the GPU tests that have these marks in Triton's interpreter, for pytest's report."""
    tests = Path(__file__).parents[1] / "gpu"
    command = "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", tests, "-m", marks
    return run_beside(TRITON, *command, TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
