"""The GPU path on the simulated device, which needs a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import families

TESTS = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def count_passes(*arguments):
    """Run pytest on the simulated device. Nothing may fail or be skipped."""
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments
    environment = {"SIMULATED_DEVICE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    assert "SKIPPED" not in result.stdout
    return int(re.search(r"(\d+) passed", result.stdout)[1])


def test_the_simulator_and_one_family():
    assert count_passes(TESTS / "simulated") > 20


@pytest.mark.exhaustive
def test_every_family():
    passes = count_passes(TESTS / "simulated", "-m", "exhaustive and not long")
    assert passes > len(families.SETTINGS) + len(families.QUICK)


@pytest.mark.long
def test_audits_and_training_steps_of_the_other_families():
    passes = count_passes(TESTS / "simulated", "-m", "long")
    assert passes == 2 * len(families.SETTINGS) - len(families.QUICK)


@pytest.mark.exhaustive
def test_the_commands_and_graphs_that_a_gpu_is_tested_with():
    assert count_passes(TESTS / "gpu/test_commands.py", TESTS / "gpu/test_lora_graphs.py") > 10
