"""The GPU path without a GPU: run by Triton's interpreter, and compiled for four architectures."""

import json
import re
from pathlib import Path

import pytest

import lowroll

from outside import PEER_PROGRAMS, interpret, run_beside
from peers import OLDEST_TRITON, TRITON
from triton_cases import every_case

TESTS = Path(__file__).parents[1]
# With the calls at real shapes, these cases launch every kernel.
SMALL_CASES = r"^(rms_norm|rotary|convolve|sampling \(300|scan.*True|quantize \(nvfp4.*mse)"
OTHER_CASES = r"|softplus'\)$|^attention \(torch.uint8.*True|^quantize \(fp8_block .*128, 128"
LARGEST = r"^Qwen3: (fp8_block experts, 4096|nvfp4 experts, 1|attention, 8192|backward)|^DeepSeek"
ADAPTED = r"^Adapters: qkv, 4096"
# Groups, whole rows, and 4-bit codes that are decoded to BF16 and to INT8, in the largest tiles.
INTEGERS = r"^Integers: (int8|int8_channel|int4|nvfp4\+int8) experts, 4096"
TENSOR_CORES = {80: "mma.sync", 89: "mma.sync", 100: "tcgen05.mma"}
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
# An H100 has 132 SMs, each of which issues 4 warp-instructions in a clock of 1.755 GHz.
ISSUED_PER_SECOND, BYTES_PER_SECOND = 132 * 4 * 1.755e9, 3e12
# vLLM's: the warp-instructions of a step of its FP8 tile of 64 × 128, and an 8k prompt's attention.
VLLM_INSTRUCTIONS, VLLM_ATTENTION_SECONDS = 1048, 889e-6

pytestmark = pytest.mark.peer


def test_the_gpu_tests_pass_in_the_interpreter():
    output = interpret("not long")
    # A test may skip only for want of the peers' vectors, and in CI that is a failure too.
    skips = re.findall(r"^SKIPPED .*", output, re.MULTILINE)
    assert [skip for skip in skips if "holds no test vectors" not in skip] == []
    assert int(re.search(r"(\d+) passed", output)[1]) > len(every_case())


def compile_kernels(triton, architecture, *arguments):
    program = PEER_PROGRAMS / "compile_kernels.py"
    compiled = json.loads(run_beside(triton, program, str(architecture), *arguments))
    for each in compiled:
        assert not each["atomics"], each
        assert not each["hazard"], each
        assert each["shared"] <= SHARED_KIB[architecture] * 1024, each
    return compiled


def assert_has_every_kernel(compiled):
    sources = Path(lowroll.__file__).parent.glob("kernels/triton/**/*.py")
    launched = {k for path in sources for k in re.findall(r"launch\(\s*(_\w+)", path.read_text())}
    assert {each["kernel"] for each in compiled} == launched


def assert_integers_use_their_tensor_cores(compiled):
    """Only matmuls with INT8 inputs may, and all of those must. A block's first is its router."""
    calls = {each["call"] for each in compiled if each["call"].startswith("Integers")}
    assert calls
    for call in calls:
        has_int8_inputs = not re.search(r"(int4|none) experts", call)
        _, gate_and_up, down = find(compiled, call)
        for each in (gate_and_up, down):
            kinds = {bool(re.search(r"s32\.s8\.s8|::i8", name)) for name in each["tensor_cores"]}
            assert kinds == {has_int8_inputs}, each


@pytest.mark.parametrize(
    ("architecture", "is_whole"),
    # sm_89 differs from sm_80 in having FP8 and less shared memory, which the largest tiles show.
    [(80, True), (89, False), (100, True), pytest.param(89, True, marks=pytest.mark.long)],
)
def test_on_other_gpus_every_kernel_compiles_and_matmuls_use_tensor_cores(architecture, is_whole):
    pattern = f"{SMALL_CASES}{OTHER_CASES}|{LARGEST}|{ADAPTED}" if is_whole else LARGEST
    compiled = compile_kernels(TRITON, architecture, rf"{pattern}|^Integers: int8 experts, 4096")
    if is_whole:
        assert_has_every_kernel(compiled)
    assert_integers_use_their_tensor_cores(compiled)
    assert all(x["tensor_cores"] for x in compiled if x["kernel"] in ("_matmul", "_attention"))
    used = {
        name for each in compiled if each["kernel"] == "_matmul" for name in each["tensor_cores"]
    }
    assert all(name.startswith(TENSOR_CORES[architecture]) for name in used), used
    assert any("e4m3" in name or "f8f6f4" in name for name in used) == (architecture > 80)


@pytest.fixture(scope="module", params=[OLDEST_TRITON, TRITON], ids=["oldest", "latest"])
def for_hopper(request):
    """Every kernel compiled for sm_90, with those of Qwen3-30B-A3B at its real shapes."""
    pattern = f"{SMALL_CASES}{OTHER_CASES}|^Qwen3|^gpt-oss|{ADAPTED}"
    if request.param is OLDEST_TRITON:  # whose wgmmas have had the hazard
        pattern += f"|{INTEGERS}"
    return compile_kernels(request.param, 90, pattern)


def find(compiled, call, kernel="_matmul"):
    """List a call's binaries of one kernel. For experts, they are the router, gate/up and down."""
    return [each for each in compiled if (each["call"], each["kernel"]) == (call, kernel)]


def test_every_kernel_compiles_and_forward_matmuls_use_wgmma(for_hopper):
    assert_has_every_kernel(for_hopper)
    for each in for_hopper:
        if each["kernel"] in ("_matmul", "_attention"):
            assert {name.partition(".")[0] for name in each["tensor_cores"]} == {"wgmma"}, each


@pytest.mark.parametrize("for_hopper", [OLDEST_TRITON], ids=["oldest"], indirect=True)
def test_int8_inputs_go_to_hoppers_integer_tensor_cores(for_hopper):
    assert_integers_use_their_tensor_cores(for_hopper)


def test_at_real_shapes_no_loop_spills(for_hopper):
    """The gate and up of 128 tokens take every register, and park a few addresses meanwhile."""
    for each in (each for each in for_hopper if ": " in each["call"]):
        assert not each["spills_in_loop"], each
        assert each["stack"] <= (48 if each["call"].endswith("experts, 4096") else 0), each


def test_decoding_leaves_registers_for_five_programs_on_an_sm(for_hopper):
    for call in ("fp8_block experts, 1", "nvfp4 experts, 1", "qkv, 1"):
        kernels = find(for_hopper, f"Qwen3: {call}")
        assert max(each["registers"] * each["warps"] * 32 for each in kernels) <= 2**16 // 5


def test_the_hot_loops_are_within_their_budgets(for_hopper):
    """A loop is counted whole, with the branches that it seldom takes."""
    _, fp8, _ = find(for_hopper, "Qwen3: fp8_block experts, 4096")
    assert 0 < fp8["loop"] * fp8["warps"] / 4 <= 1.2 * VLLM_INSTRUCTIONS  # its tile is 128 × 256

    _, nvfp4, _ = find(for_hopper, "Qwen3: nvfp4 experts, 1")
    weights_per_second = 128 * 128 * ISSUED_PER_SECOND / (nvfp4["loop"] * nvfp4["warps"])
    assert weights_per_second >= 1.3 * BYTES_PER_SECOND

    (attention,) = find(for_hopper, "Qwen3: attention, 8192", "_attention")
    blocks = 4 * sum(last // 64 + 1 for last in range(7, 8192, 8))  # 8 tokens meet 64 keys in each
    floor = blocks * attention["loop"] * attention["warps"] / ISSUED_PER_SECOND
    assert 0 < floor <= 1.2 * VLLM_ATTENTION_SECONDS


def test_the_widest_heads_fit_in_shared_memory_and_gemmas_and_phis_operations_compile():
    operations = r"^layer_norm .*True|top_k=2, scoring='sparsemixer'|tanh'\)$|^convolve .*False"
    compiled = compile_kernels(TRITON, 90, f"^(Gemma|GLM).* attention in bf16, 1$|{operations}")
    attention = [each for each in compiled if each["kernel"] == "_attention"]
    assert [each["tensor_cores"][0][:5] for each in attention] == ["wgmma"] * 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("triton", "architecture"),
    [(OLDEST_TRITON, 90), (TRITON, 90), *((TRITON, each) for each in TENSOR_CORES)],
    ids=str,
)
def test_the_widest_heads_fit_on_every_gpu_with_either_cache(triton, architecture):
    pattern = "^(Gemma|Next|GLM)(?!.*fp32)"
    kernels = [each["kernel"] for each in compile_kernels(triton, architecture, pattern)]
    assert kernels.count("_attention") == 16
    assert {"_activation_grads", "_rms_norm_grads", "_route_grads"} <= set(kernels)


@pytest.mark.long
@pytest.mark.parametrize(
    ("triton", "architecture"),
    [(OLDEST_TRITON, 90), *((TRITON, sm) for sm in (80, 90, 100))],
    ids=str,
)
def test_every_integer_format_compiles(triton, architecture):
    pattern = r"^Integers|^rows|^quantize \(int.*False, False"
    compiled = compile_kernels(triton, architecture, pattern)
    assert_integers_use_their_tensor_cores(compiled)
    assert not any(each["spills_in_loop"] for each in compiled)


@pytest.mark.long
@pytest.mark.parametrize(
    ("triton", "architecture"),
    [(OLDEST_TRITON, 90), *((TRITON, sm) for sm in SHARED_KIB)],
    ids=str,
)
def test_adapters_compile_in_every_tile_and_their_binaries_are_checked(triton, architecture):
    compiled = compile_kernels(triton, architecture, "^Adapters", "checked")
    assert all(x["tensor_cores"] for x in compiled if x["kernel"] in ("_matmul", "_shrink"))
    assert [x for x in compiled if x["spills_in_loop"] or not x["is_checked"]] == []


def test_the_checks_at_first_use_run_the_binaries_that_the_model_will():
    compiled = compile_kernels(TRITON, 90, r"^Qwen3: (fp8_block|qkv|attention,)", "checked")
    assert len(compiled) > 20
    assert [each for each in compiled if not each["is_checked"]] == []


def test_the_hazard_is_found_in_a_loop_that_has_it():
    program = """
import sass
wgmma = "HGMMA.64x16x16.F32.BF16 R24, R32, gdesc[UR12], R24, gsb0"
for write, wait in (("R35", "0x7"), ("R35", "0x0"), ("R36", "0x7")):
    loop = [f"IMAD.U32 {write}, RZ, RZ, UR6", wgmma, f"WARPGROUP.DEPBAR.LE gsb0, {wait}"]
    print(sass.overwrites_a_running_wgmma(loop))
"""
    output = run_beside(
        TRITON, "-c", f"import sys; sys.path.append({str(PEER_PROGRAMS)!r}){program}"
    )
    assert output.split() == ["True", "False", "False"]
