"""Every benchmark and example runs, at a toy size."""

import multiprocessing
import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import pytest

import chats
import tiny
from outside import installed
from peers import TRITON

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parents[1]
MODEL = "<the toy model>"
# Each script's arguments, and something from the last thing that it prints.
SCRIPTS = {
    "benchmarks/attribution.py": (["--toy"], "mxfp4"),
    "benchmarks/convert.py": (["--toy", "--large"], "lowroll nvfp4"),
    "benchmarks/episodes.py": (["--toy"], "0 to 200 ms"),
    "benchmarks/growth.py": (["--toy"], "640 new tokens"),
    "benchmarks/head.py": (["--toy"], "INT8, untied"),
    "benchmarks/learning.py": (["--toy", "runs"], "four times in five"),
    "benchmarks/limits.py": (["--toy"], "Attention over own tokens"),
    "benchmarks/lora_rollouts.py": (["--toy"], "With the experts"),
    "benchmarks/lora_step.py": (["--toy"], "lowroll nvfp4"),
    "benchmarks/moe.py": (["--toy"], "batched_mm"),
    "benchmarks/plan.py": (["--toy"], "Step-3.7-Flash"),
    "benchmarks/quantize.py": (["--toy"], "nvfp4"),
    "benchmarks/remote_sync.py": (["--toy"], "lowroll, this version"),
    "benchmarks/rollout.py": (["--toy"], "transformers"),
    "benchmarks/serve.py": (["--toy"], "requests succeeded"),
    "benchmarks/start.py": (["--toy"], "Seconds"),
    "benchmarks/sync.py": (["--toy"], "delta"),
    "benchmarks/train.py": (["--toy"], "exact"),
    "examples/calculator.py": ([MODEL, "1", "2"], "Held-out reward after"),
    "examples/measure_mismatch.py": ([MODEL], "weights 1"),
    "examples/plain_loop.py": ([MODEL, "2", "--exact"], "1  reward"),
    "examples/tiny_adder.py": (["adder", "0.001"], ""),
}
# What runs each of the other files.
RUN_BY = {
    "benchmarks/chains.py": "benchmarks/learning.py",
    "benchmarks/chains_model.py": "benchmarks/learning.py",
    "benchmarks/contenders.py": "benchmarks/rollout.py",
    "benchmarks/engines.py": "benchmarks/rollout.py",
    "benchmarks/fidelity.py": "benchmarks/rollout.py",
    "benchmarks/gguf_files.py": "benchmarks/rollout.py, in a real measurement",
    "benchmarks/gpu.py": "a test below",
    "benchmarks/gpu_engine.py": "benchmarks/gpu.py",
    "benchmarks/gpu_figures.py": "benchmarks/gpu.py",
    "benchmarks/gpu_lora.py": "benchmarks/gpu.py",
    "benchmarks/harness.py": "every benchmark",
    "benchmarks/learning.toml": "benchmarks/learning.py",
    "benchmarks/learning_report.py": "benchmarks/learning.py",
    "benchmarks/llama_engines.py": "benchmarks/rollout.py, in a real measurement",
    "benchmarks/qwen_shape.py": "benchmarks/rollout.py",
    "benchmarks/remote_sender.py": "benchmarks/remote_sync.py",
    "benchmarks/timing.py": "benchmarks/rollout.py",
    "benchmarks/toy.py": "every benchmark",
    "benchmarks/workloads.py": "benchmarks/rollout.py",
    "examples/arithmetic.toml": "a test below",
    "examples/gsm8k.toml": "benchmarks/lora_step.py",
    "examples/gsm8k_full.toml": "benchmarks/train.py",
    "examples/tiny_adder.toml": "tests/train/test_learning.py",
}


# Each script runs in a fork of a process that has imported these, which saves most of its time.
FORKS = multiprocessing.get_context("forkserver")
IMPORTED = ["matplotlib.figure", "numba", "transformers.models.granitemoe.modeling_granitemoe"]
AS_MAIN = """
import os, runpy, sys
os.chdir(folder)
os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
os.dup2(1, 2)
os.environ["COLUMNS"] = "200"
sys.argv, sys.path[0] = command, os.path.dirname(command[0])
runpy.run_path(command[0], run_name="__main__")
"""
MEASURING = """
import harness, os, sys
if sys.argv[1:]:
    harness.report(pid=os.getpid(), given=sys.argv[1])
else:
    result = harness.measure_apart(7)
    print(result["given"], "together" if result["pid"] == os.getpid() else "apart")
"""


@pytest.fixture(scope="module")
def toy_model(tmp_path_factory):
    model = tiny.model("granitemoe", max_position_embeddings=1024, **tiny.BLOCKS)
    folder = tiny.save(model, tmp_path_factory.mktemp("toy"))
    (folder / "chat_template.jinja").write_text(chats.TOOL_TEMPLATE)
    return folder


def test_no_script_is_left_out():
    files = (path for folder in ("benchmarks", "examples") for path in (ROOT / folder).iterdir())
    names = {p.relative_to(ROOT).as_posix() for p in files if p.suffix in (".py", ".toml")}
    assert names == {*SCRIPTS, *RUN_BY}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_runs_to_its_end(script, toy_model, tmp_path):
    arguments, ending = SCRIPTS[script]
    arguments = [str(toy_model) if each == MODEL else each for each in arguments]
    given = {"folder": tmp_path, "command": [str(ROOT / script), *arguments]}
    FORKS.set_forkserver_preload(IMPORTED)
    (process := FORKS.Process(target=exec, args=(AS_MAIN, given))).start()
    process.join()
    output = (tmp_path / "output").read_text()
    assert process.exitcode == 0, output[-3000:]
    assert ending in "".join(output.splitlines()[-4:])


def test_the_arithmetic_example_trains(command, toy_model):
    sizes = "steps=1", "rollout.prompts=2", "eval.limit=2", f"model='{toy_model}'"
    result = command("train", ROOT / "examples/arithmetic.toml", *sizes, "--out", "run")
    assert result.returncode == 0, result.stderr


def test_a_real_measurement_runs_in_a_process_of_its_own(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(MEASURING)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert output.split() == ["7", "apart"]


def test_the_gpu_benchmark_starts_where_lowroll_is_not_installed(tmp_path):
    """The environment has this one's packages, less those that machines with a GPU seldom have."""
    venv.create(tmp_path / "bare", symlinks=True)
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in path.name for name in ("lowroll", "zstandard", "pydantic", "fastapi")):
            (packages / path.name).symlink_to(path)
    command = tmp_path / "bare/bin/python", ROOT / "benchmarks/gpu.py", "--toy"
    environment = os.environ | {"PYTHONPATH": str(installed(TRITON)), "COLUMNS": "200"}
    run = partial(subprocess.run, cwd=tmp_path, env=environment, capture_output=True, text=True)
    refusal = run(command)
    assert refusal.returncode == 1
    assert refusal.stderr.startswith("This machine lacks zstandard. Where there is a network")

    package = distribution("zstandard")
    with zipfile.ZipFile(tmp_path / f"zstandard-{package.version}-py3-none-any.whl", "w") as wheel:
        for file in package.files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    result = run([*command, "--wheels", tmp_path])
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert len(re.findall(r" 0 of 2\s", result.stdout)) == 3  # in two formats, and with adapters
    assert "tests/gpu/test_operations.py" in result.stdout
