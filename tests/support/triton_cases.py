"""Small and ragged kernel cases that together take every path through the Triton kernels."""

import torch

from lowroll import Routing
from lowroll.formats import FORMATS, FP32, Scheme, scheme_for
from lowroll.formats.scheme import integer_scheme
from lowroll.kernels import KV_FORMATS, ActivationFunction, cases
from lowroll.kernels.cases import Held
from lowroll.kernels.interface import POINTWISE


def held_as(format, activations):
    """Describe a weight by its format or its scheme, and by its activations."""
    scheme = scheme_for(format) if isinstance(format, str) else format
    return Held(scheme, scheme.for_inputs(activations), activations == "static")


def quantized_inputs(scheme):
    """Return the scheme of a format's inputs when they are quantized, token by token."""
    return scheme.for_inputs("int8" if scheme.is_int4 else "dynamic")


SCHEMES = [scheme_for(format) for format in FORMATS if format != "bf16"]
OTHER_INTEGERS = [
    integer_scheme(4, 96, FP32),
    integer_scheme(4, None),
    integer_scheme(8, 64),
    integer_scheme(8, None),
]
FP8 = Held(Scheme(), Scheme())
BF16 = Held(torch.bfloat16)
HELD = [
    BF16,
    *(Held(scheme_for(format)) for format in ("fp8_block", "nvfp4", "mxfp4")),
    *(Held(scheme_for(format)) for format in ("int8", "int8_channel", "int4")),
    *(Held(scheme, quantized_inputs(scheme)) for scheme in SCHEMES),
    *(held_as(format, "int8") for format in ("nvfp4", "mxfp4")),
    *(held_as(format, "static") for format in ("nvfp4", "int8_channel")),
]
# Experts add a gate, and the place of a matrix among the scales. These layouts differ most.
IN_EXPERTS = [
    BF16,
    FP8,
    held_as("nvfp4", "none"),
    held_as("mxfp4", "dynamic"),
    held_as("nvfp4", "int8"),
    held_as("int8", "dynamic"),
    held_as("int8_channel", "dynamic"),
]
ROUTINGS = [
    Routing(top_k=2, renormalize=True),
    Routing(top_k=3, scoring="sigmoid", bias_space="score", num_groups=6, topk_groups=2, scale=2.5),
    Routing(top_k=1, scoring="sqrtsoftplus", bias_space="logit"),
    Routing(top_k=6, bias_space="score", renormalize=True),
    Routing(top_k=6, scoring="sqrtsoftplus", bias_space="score", renormalize=True, scale=1.5),
    Routing(top_k=2, scoring="sparsemixer", jitter=0.01),
    Routing(top_k=3, scoring="sparsemixer", jitter=0.25, scale=2.0),
]
SILU = ActivationFunction()
UNBIASED = (False, False, False)


def width(size, held):
    """Round a width up to whole groups, in the formats that need them, or to whole bytes."""
    is_grouped = getattr(held.storage, "is_grouped", False)
    odd = size % 2 if getattr(held.storage, "is_int4", False) else 0
    return size + -size % max(32, held.storage.block[1]) if is_grouped else size + odd


def ragged_experts(held):
    return cases.experts_case((held,) * 3, SILU, UNBIASED, width(70, held), width(131, held), 2)


def quantizer(scheme, dtype, shape, *layout):
    """Make a quantizer's case. Where each row has a program of its own, a few rows show as much."""
    is_by_row = scheme.block[0] == 1 and scheme.block[1] not in (16, 32, 64)
    rows = 16 + shape[0] % 16 if is_by_row else shape[0]
    return cases.quantize_case(scheme, dtype, (rows, shape[1]), *layout)


def matmul_cases():
    yield cases.linear_case(Held(torch.float32), 1, (131,), 300)
    yield cases.linear_case(Held(torch.float32), 3, (9,), 150)
    for held in HELD:
        yield cases.linear_case(held, 1, (131, 9), width(150, held))
    yield cases.linear_case(held_as("nvfp4", "int8"), 2, (9,), 48)  # its last step is half a one
    yield from map(ragged_experts, IN_EXPERTS)
    gpt_oss = ActivationFunction("gpt_oss", 1.2, 1.702)
    yield cases.experts_case((FP8,) * 3, gpt_oss, (True,) * 3, 70, 131, 2)
    yield cases.experts_case((None, FP8, FP8), ActivationFunction("relu2"), UNBIASED, 70, 131, 2)
    yield cases.experts_case((BF16,) * 3, ActivationFunction("gelu_tanh"), UNBIASED, 70, 131, 2)
    clamped = ActivationFunction("clamped_silu", 0.7)
    yield cases.experts_case((BF16, FP8, BF16), clamped, UNBIASED, 70, 128, 0)
    yield cases.experts_case((FP8,) * 3, SILU, UNBIASED, 70, 131, 8)  # in the largest tiles


def adapter_cases():
    """Ranks below, at and above the tensor cores' 16, on one, some or all of a block's stacks."""
    nvfp4 = held_as("nvfp4", "none")
    yield cases.linear_case(BF16._replace(rank=20), 1, (131, 9), 300)
    yield cases.linear_case(nvfp4._replace(rank=1), 3, (1,), 48)
    yield cases.linear_case(held_as("int8_channel", "dynamic")._replace(rank=16), 1, (9,), 70)
    yield cases.experts_case((nvfp4._replace(rank=4),) * 3, SILU, (True,) * 3, 64, 32, 2)
    held = FP8._replace(rank=3), FP8._replace(rank=5), FP8
    yield cases.experts_case(held, SILU, UNBIASED, 70, 40, 0)
    yield cases.experts_case((BF16._replace(rank=3), BF16, BF16), SILU, UNBIASED, 70, 40, 0)


def other_cases():
    yield cases.rms_norm_case(150)
    yield cases.rotary_case(3, 42, 19)
    yield cases.convolve_case(4, 70, True, True)
    yield cases.convolve_case(3, 70, False, False)
    yield from (cases.layer_norm_case(150, biased) for biased in (False, True))
    yield cases.sampling_case(300)
    yield cases.sampling_case(17000)
    yield from map(cases.pointwise_case, POINTWISE)
    yield from (cases.scan_case((1, 9), (2, 37), delta) for delta in (False, True))
    yield from (cases.route_case(routing, 18) for routing in ROUTINGS)
    for dtype in KV_FORMATS.values():
        yield cases.attention_case(dtype, 6, (2, 24, 0), False, False)
        yield cases.attention_case(dtype, 6, (2, 24, 0), True, True)
        yield cases.attention_case(dtype, 6, (1, 24, 16), False, False)
    for heads, kv_shape in ((4, (2, 256, 0)), (2, (1, 512, 0)), (20, (1, 576, 512))):
        yield cases.attention_case(torch.bfloat16, heads, kv_shape, False, False)
    blocks = (Scheme(block=block) for block in ((64, 128), (131, 200), (1, 100)))
    searched = map(scheme_for, ("nvfp4_mse", "mxfp4_mse"))
    for scheme in (*SCHEMES, *blocks, *searched, *OTHER_INTEGERS):
        shape = 131, width(150, Held(scheme))
        yield quantizer(scheme, torch.bfloat16, shape, False, False)
    yield cases.quantize_case(integer_scheme(4, None), torch.bfloat16, (2, 16390), False, False)
    for scheme in SCHEMES:  # as gpt-oss's experts lie
        yield quantizer(scheme, torch.float32, (128, 96), True, False)
        yield quantizer(scheme, torch.bfloat16, (96, 128), True, True)
    for scheme in SCHEMES:
        yield cases.round_inputs_case(quantized_inputs(scheme), width(150, Held(scheme)))
    yield cases.round_inputs_case(quantized_inputs(scheme_for("int8")), 150)
    yield cases.rows_case(scheme_for("int8"), 160)


def every_case():
    """Return the cases by name."""
    return {case.name: case for case in (*matmul_cases(), *adapter_cases(), *other_cases())}


def further_cases():
    """Return, by name, the cases that only combine paths which `every_case` takes."""
    others = (Held(s, inputs) for s in OTHER_INTEGERS for inputs in (None, quantized_inputs(s)))
    further = (ragged_experts(held) for held in (*HELD, *others) if held not in IN_EXPERTS)
    adapted = (ragged_experts(held._replace(rank=16)) for held in IN_EXPERTS)
    return {case.name: case for case in (*further, *adapted)}
