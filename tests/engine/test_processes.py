"""Ctrl-C, a fork and a damaged kernel cache, each in a process of its own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def run(program, *arguments, **environment):
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.splitlines()


# Nearly all of the loop's time is spent in one kernel, whose two results Numba hands to Python.
CTRL_C = """
import os, signal, threading, torch, lowroll
from lowroll.kernels import cpu

signal.signal(signal.SIGINT, signal.default_int_handler)
logits, routing = torch.randn(4096, 256), lowroll.Routing(top_k=8)
route = lambda: cpu.route(logits, routing, None)[0]
expected = route()
for _ in range(5):
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            route()
    except BaseException as error:
        print(type(error).__name__, torch.equal(route(), expected))
"""


def test_ctrl_c_in_a_kernel_is_a_keyboard_interrupt():
    assert run(CTRL_C) == ["KeyboardInterrupt True"] * 5


FORKS = """
import os, signal, sys, threading, warnings, torch, lowroll
from checks import same_rollouts

torch.set_num_threads(2)
build = lambda: lowroll.Engine(sys.argv[1], "fp8", kv_format="fp8", calibration=[[1, 2]])
sample = lambda engine: engine.generate([list(range(200)), [5, 6]], n=2, max_tokens=4)
expected = sample(engine := build())

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(120)
        with warnings.catch_warnings(record=True) as caught:
            try:
                result = same_rollouts(work(), expected)
            except lowroll.LowrollError as error:
                result = f"refused {'spawn' in str(error)}"
        print(result, [(w.filename, "spawn" in str(w.message)) for w in caught], flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

in_a_child(lambda: sample(engine))
in_a_child(lambda: sample(build()))

within, forked = threading.Event(), threading.Event()
wait = lambda tokens: (within.set(), forked.wait())
threading.Thread(target=lambda: engine.calibrate([[1, 2]], progress=wait), daemon=True).start()
within.wait()
in_a_child(lambda: sample(engine))
forked.set()
print(same_rollouts(sample(engine), expected), torch.get_num_threads())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_generates_the_same_or_says_to_use_spawn(saved):
    warned = "[('<string>', True)]"
    expected = [f"True {warned}", f"True {warned}", f"refused True {warned}", "True 2"]
    assert run(FORKS, saved("granitemoe")) == expected


# Each fork begins with nothing compiled, and spares the seconds that importing torch takes.
CACHE = """
import os, sys, torch
from pathlib import Path
from lowroll.kernels import cpu

def files():
    return {path: path.stat().st_mtime_ns for path in Path(sys.argv[1]).rglob("*.nbc")}

def run_a_kernel():
    before = files()
    if not (child := os.fork()):
        os._exit(cpu.rms_norm(torch.full((1, 4), 3.0), torch.ones(4), 0.0).tolist() != [[1] * 4])
    status = os.waitpid(child, 0)[1]
    print(status, "compiled" if files() != before else "loaded", flush=True)

run_a_kernel()
(path,) = (path for path in files() if "normalize" in path.name)
whole, half = path.read_bytes(), path.stat().st_size // 2
for damaged in (b"", whole[:half], whole[: half // 2] + b"x" * 64 + whole[half // 2 + 64 :]):
    path.write_bytes(damaged)
    run_a_kernel()
run_a_kernel()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_an_empty_cut_or_overwritten_file_in_the_kernel_cache_is_compiled_again(tmp_path):
    found = run(CACHE, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
    assert found == ["0 compiled"] * 4 + ["0 loaded"]
