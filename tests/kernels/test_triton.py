"""The GPU path without a GPU: run by Triton's interpreter, and compiled for three architectures."""

import json
import re
from pathlib import Path

import pytest

import lowroll

from outside import PEER_PROGRAMS, run_beside
from peers import OLDEST_TRITON, TRITON
from triton_cases import every_case

TESTS = Path(__file__).parents[1]
# With DeepSeek's shapes, which are always compiled, these launch every kernel.
CASES = (
    r"rms_norm|rotary|convolve|log_softmax|softplus\)|rule: True|fp8 cache,|blocks of \(128.*448"
    r"|nvfp4.*mse|round_inputs \(nvfp4|linear \(nvfp4, activations none"
)
TENSOR_CORES = {80: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}
SHARED_KIB = {80: 163, 90: 227, 100: 227}

pytestmark = pytest.mark.peer


def test_the_gpu_tests_pass_in_the_interpreter():
    command = "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", TESTS / "gpu"
    output = run_beside(TRITON, *command, TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    # A test may skip only for want of the peers' vectors, and in CI that is a failure too.
    skips = re.findall(r"^SKIPPED .*", output, re.MULTILINE)
    assert [skip for skip in skips if "holds no test vectors" not in skip] == []
    assert "deselected" not in output
    assert int(re.search(r"(\d+) passed", output)[1]) > len(every_case())


@pytest.mark.parametrize("architecture", TENSOR_CORES)
def test_every_kernel_compiles_and_matmuls_use_tensor_cores(architecture):
    program = PEER_PROGRAMS / "compile_kernels.py"
    compiled = json.loads(run_beside(TRITON, program, str(architecture), CASES))
    sources = Path(lowroll.__file__).parent.glob("kernels/triton/*.py")
    launched = {k for path in sources for k in re.findall(r"launch\(\s*(_\w+)", path.read_text())}
    assert {each["kernel"] for each in compiled} == launched
    for each in compiled:
        assert not each["atomics"]
        assert not each["hazard"], each
        assert each["shared"] <= SHARED_KIB[architecture] * 1024
        if each["kernel"] in ("_matmul", "_attention"):
            assert each["tensor_cores"], each
    used = {
        name for each in compiled if each["kernel"] == "_matmul" for name in each["tensor_cores"]
    }
    assert all(name.startswith(TENSOR_CORES[architecture]) for name in used)
    assert any("e4m3" in name or "f8f6f4" in name for name in used) == (architecture > 80)


def test_on_the_oldest_triton_no_matmul_overwrites_registers_that_a_wgmma_reads():
    program, cases = PEER_PROGRAMS / "compile_kernels.py", r"linear \(..fp4, activations none"
    compiled = json.loads(run_beside(OLDEST_TRITON, program, "90", cases))
    matmuls = [each for each in compiled if each["kernel"] == "_matmul"]
    assert sum("fp4" in each["case"] for each in matmuls) == 4  # two formats, in two tiles
    assert [each["case"] for each in matmuls if each["hazard"]] == []
