"""The kernels as other machines get them: compiled for a plain CPU, from a read-only install."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lowroll

pytestmark = pytest.mark.slow

PROGRAM = """
import json, sys, torch, lowroll
from lowroll.kernels.cpu.linear import project
engine = lowroll.Engine(sys.argv[1], "fp8")
rollouts = engine.generate([list(range(40)), [5, 6, 7]], n=2, max_tokens=9, top_k=50, top_p=0.9)
halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
codes = lowroll.quantize(halves[halves.isfinite()].view(-1, 64), block=(1, 16)).codes
results = [(r.token_ids, r.logprobs.tolist(), r.experts.tolist()) for r in rollouts]
compiled = sum(project.__wrapped__.stats.cache_misses.values())
print(json.dumps([lowroll.__file__, compiled, results, codes.tolist()]))
"""


def run(model, **environment):
    arguments = [sys.executable, "-B", "-c", PROGRAM, model]
    result = subprocess.run(arguments, env=os.environ | environment, stdout=subprocess.PIPE)
    assert result.returncode == 0
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def elsewhere(saved, tmp_path_factory):
    """Two runs with no vector extensions and no OpenMP, and what they added to the install."""
    root = tmp_path_factory.mktemp("elsewhere")
    package = root / "site/lowroll"
    shutil.copytree(Path(lowroll.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    before = set(package.rglob("*"))
    folders = [package, *filter(Path.is_dir, before)]
    for folder in folders:
        folder.chmod(0o555)
    environment = {
        "PYTHONPATH": os.pathsep.join([str(package.parent), *sys.path]),
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_THREADING_LAYER": "workqueue",
        "NUMBA_CACHE_DIR": "",
        "XDG_CACHE_HOME": str(root / "cache"),
    }
    runs = [run(saved("granitemoe"), **environment) for _ in range(2)]
    for folder in folders:
        folder.chmod(0o755)
    assert runs[0][0] == str(package / "__init__.py")
    return runs, set(package.rglob("*")) - before


@pytest.mark.exhaustive
def test_a_generic_cpu_gives_the_same_bits(elsewhere, saved):
    (generic, _), _ = elsewhere
    assert generic[2:] == run(saved("granitemoe"))[2:]


@pytest.mark.exhaustive
def test_kernels_are_cached_outside_the_install(elsewhere):
    (first, second), added = elsewhere
    assert (first[1], second[1], added) == (1, 0, set())
    assert first[2:] == second[2:]


def test_torch_keeps_its_number_of_threads_when_the_first_kernel_runs():
    program = (
        "import torch, lowroll; torch.set_num_threads(1); lowroll.quantize(torch.ones(1, 1)); "
        "print(torch.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"1"


RACES = """
import os, torch
{}
torch.set_num_threads(4)
angles, lost = torch.arange(2.0**14), 0
for _ in range(600):
    if not (child := os.fork()):
        os._exit(not torch.equal(angles.cos(), angles.cos()))
    lost += os.waitpid(child, 0)[1] != 0
print(lost)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "start", ["import lowroll.kernels", "from lowroll.integrations import vllm; vllm.register()"]
)
def test_the_first_cosine_of_a_process_is_as_good_as_the_second(start):
    """With torch alone, about one of 150 processes fails this."""
    assert subprocess.check_output([sys.executable, "-c", RACES.format(start)]).strip() == b"0"
