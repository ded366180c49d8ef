"""The integer matmul on each instruction set, against sums that torch takes in int64."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from llvmlite import binding, ir

from lowroll import QuantizedTensor
from lowroll.formats import scheme_for
from lowroll.kernels import ActivationQuantizer, cpu, reference
from lowroll.kernels.cpu import activations, gemm
from lowroll.kernels.cpu.emit import I64, Value
from lowroll.kernels.cpu.packing import PackedWeight

from checks import same_bits

_AVX2 = "+avx2,+fma,+f16c"
X86 = {
    "AVX-512 VNNI": (f"{_AVX2},+avx512f,+avx512bw,+avx512vl,+avx512vnni", "vpdpbusd\t%zmm"),
    "AVX-VNNI": (f"{_AVX2},+avxvnni", "{vex}\tvpdpbusd"),
    "AVX2": (_AVX2, "vpmaddubsw"),
    "portable": ("+fma,+f16c", "vpmullw"),
}
# The inputs in one sum, and the type of activations.
CASES = {
    "int8": (32, "dynamic"),
    "int8_channel": (32, "dynamic"),
    "int4": (32, "int8"),
    "mxfp4": (32, "int8"),
    "nvfp4": (16, "int8"),
    "nvfp4 W4A4": (16, "dynamic"),
}
WIDTH = 96


def extreme_operands(case):
    """Make weights with every code, and inputs, in which some sums are as large as any can be."""
    scheme = scheme_for(case.split()[0])
    weights = reference.quantize(torch.randn(1, 70, WIDTH), scheme)
    codes = torch.randint(256, weights.codes.shape).byte()
    codes[0, :6] = torch.tensor([0x80, 0x7F, 0x00, 0xFF, 0x77, 0x88])[:, None]
    overall = None if weights.global_scale is None else torch.full((1, 1), 2.0**-9)
    x = torch.randn(11, WIDTH)
    x[0], x[1] = 3.0, -3.0
    return QuantizedTensor(codes, weights.scale, scheme, overall), x


def expected(case, weights, x):
    """Sum each group's products as integers, and apply the scales by fused multiply-adds."""
    group, mode = CASES[case]
    record = 16 if "W4A4" in case else 32
    inputs = reference.quantize(x[:, None], weights.scheme.for_inputs(mode))
    (w, w_scales), (a, a_scales) = (
        (
            (each.scheme.element.decode(each.codes) * 2).long().view(-1, WIDTH),
            (scales := each.block_scales().flatten(0, 1))
            .repeat_interleave(WIDTH // scales.shape[1], 1)
            .div(2),
        )
        for each in (weights, inputs)
    )
    total = torch.zeros(len(a), len(w))
    for first in range(0, WIDTH, record):
        starts = range(first, first + record, group)
        sums = [(a[:, k : k + group] @ w[:, k : k + group].T).double() for k in starts]
        value, scale = sums[0], a_scales[:, first, None] * w_scales[:, first]
        if len(sums) == 2:
            value = (sums[0] * w_scales[:, first]).float() + sums[1] * w_scales[:, starts[1]]
            value, scale = value.float().double(), a_scales[:, first, None]
        total = (value * scale + total).float()
    return total


def packed(case, weights):
    quantizer = ActivationQuantizer(cpu.round_inputs, weights.scheme.for_inputs(CASES[case][1]))
    weight = PackedWeight(weights.shape, weights.scheme, quantizer)
    weight.write(0, weights)
    return weight


def compile_for(triple, features, weight):
    """Emit a weight's two routines for a CPU with these features, and with no others."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = SimpleNamespace(magic_tuple=lambda: (triple, "", features))
    context = SimpleNamespace(codegen=lambda: target)
    module = ir.Module()
    module.triple = triple
    kind = weight._kind
    for name, emit, *settings in (
        ("quantize", activations._emit_row, weight.quantizer.scheme, kind),
        ("multiply", gemm.emit_matmul, kind),
    ):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name)
        builder = ir.IRBuilder(function.append_basic_block())
        emit(*settings, Value(context, builder, function.args[0]))
        builder.ret_void()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features, jit=True)
    return binding.parse_assembly(str(module)), machine


def multiply_with(engine, weight, x):
    def call(name, *values):
        numbers = [each.data_ptr() if torch.is_tensor(each) else each for each in values]
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address(name))
        function((ctypes.c_int64 * len(numbers))(*numbers))

    records = torch.empty(len(x), gemm.row_words(weight._kind, WIDTH))
    for row, out in zip(x, records, strict=True):
        call("quantize", row, WIDTH, 0, out)
    sums = torch.empty(2, len(x), 64)
    for panel, out in enumerate(sums):
        call("multiply", *weight.view, panel, 0, records, torch.arange(len(x)), len(x), out)
    return torch.cat(list(sums), 1)[:, : weight.view.outputs]


@pytest.mark.parametrize("case", CASES)
def test_sums_are_exact_and_never_saturate(case):
    weights, x = extreme_operands(case)
    assert same_bits(cpu.linear(x, packed(case, weights)), expected(case, weights, x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", X86)
@pytest.mark.parametrize("case", ["int8", "int4", "nvfp4"])
def test_each_instruction_set_gives_the_same_bits(case, name):
    features, instruction = X86[name]
    if not all(binding.get_host_cpu_features().get(each[1:]) for each in features.split(",")):
        pytest.skip(f"This CPU cannot run {name}.")
    weights, x = extreme_operands(case)
    weight = packed(case, weights)
    module, machine = compile_for(binding.get_process_triple(), features, weight)
    assert instruction in machine.emit_assembly(module.clone())
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    assert same_bits(multiply_with(engine, weight, x), expected(case, weights, x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["int8", "nvfp4"])
def test_arms_dot_product_compiles(case):
    weight = packed(case, extreme_operands(case)[0])
    module, machine = compile_for("aarch64-unknown-linux-gnu", "+neon,+dotprod", weight)
    assert "sdot" in machine.emit_assembly(module)
