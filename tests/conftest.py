import os

# Invariance is tested on up to three threads, however many cores there are.
os.environ.setdefault("NUMBA_NUM_THREADS", str(max(3, min(8, os.cpu_count() or 1))))
# Tests run side by side, and a thread that spins while it waits would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import ctypes
import gc
import platform
import sys
from pathlib import Path
from subprocess import CompletedProcess

import psutil
import pytest
import torch
from hypothesis import Phase, settings

from lowroll.cli import main

import tiny
from outside import absent
from training import REWARDS

collect_ignore = ["gpu", "simulated"]  # unless they are named

# Shrinking a failure to compile a kernel would try to compile it hundreds of times.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, phases=[Phase.generate]
)
settings.load_profile("seeded")

# These take minutes each. Started last, they would leave the other workers idle.
_LONGEST = ("test_verl_training.py", "test_triton.py", "test_simulated.py", "test_trl_and_verl.py")
_TIDY_ABOVE_BYTES = 3 * 2**30


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in _LONGEST)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Give back what a test of a real model left, or the workers would starve the peers' servers.

    Its models are garbage in cycles, and glibc keeps the memory of those that were freed.
    """
    result = yield
    if psutil.Process().memory_info().rss > _TIDY_ABOVE_BYTES:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
    return result


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test vectors and data, which stays out of the repository."""
    folder = Path(os.environ.get("LOWROLL_SHARED") or Path(__file__).parents[2] / "shared")
    if not (folder / "vectors").is_dir():
        absent(f"{folder} holds no test vectors; LOWROLL_SHARED names another folder")
    return folder


@pytest.fixture(scope="session")
def simulated():
    """The simulated device if SIMULATED_DEVICE is 1, and otherwise None."""
    if os.environ.get("SIMULATED_DEVICE") != "1":
        return None
    import simulated_device

    simulated_device.install()
    return simulated_device.DEVICE


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A function that gives a shared, read-only folder with a tiny model and its tokenizer."""
    folders = {}

    def folder_of(model_type):
        if model_type not in folders:
            folders[model_type] = tiny.save(tiny.model(model_type), tmp_path_factory.mktemp("tiny"))
        return folders[model_type]

    return folder_of


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """A function that runs `lowroll` in this process, in an empty folder, as a shell would."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["lowroll", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return CompletedProcess(arguments, ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def train(command, saved, tmp_path):
    """A function that trains a few steps into `out`, and returns the metrics or the error."""
    from lowroll.train import run_folder

    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "prompts.csv").write_text(
        "prompt,gold\n" + "".join(f"Say {n},{n}\n" for n in range(7))
    )
    (tmp_path / "run.toml").write_text(f"""
        model = '{saved("granitemoe")}'
        steps = 2
        task.prompts = "prompts.csv"
        task.eval_prompts = "prompts.csv"
        task.answer_column = "gold"
        task.reward = "rewards.py:vowels"
        task.raw = true
        rollout = {{prompts = 4, n = 4, max_tokens = 5}}
        optimizer = {{lr = 1e-3}}
    """)

    def run(*overrides, out="out", fails=False):
        result = command("train", "run.toml", *overrides, "--out", out)
        assert result.returncode == 2 * fails, result.stderr
        run.stderr = result.stderr
        return result.stderr if fails else run_folder.read_metrics(Path(out))

    return run


@pytest.fixture(autouse=True)
def _same_start():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
