"""Small and ragged kernel cases that together take every path through the Triton kernels."""

import torch

from lowroll import Routing
from lowroll.formats import FORMATS, Scheme, scheme_for
from lowroll.kernels import KV_FORMATS, ActivationFunction, cases
from lowroll.kernels.cases import Held
from lowroll.kernels.interface import POINTWISE

SCHEMES = [scheme_for(format) for format in FORMATS if format != "bf16"]
FP8 = Held(Scheme(), Scheme())
BF16 = Held(torch.bfloat16)
HELD = [
    BF16,
    *(Held(scheme_for(format)) for format in ("fp8_block", "nvfp4", "mxfp4")),
    *(Held(scheme, scheme.for_inputs("dynamic")) for scheme in SCHEMES),
    Held(scheme_for("nvfp4"), scheme_for("nvfp4"), is_static=True),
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
    """Round a width up to whole groups, in the formats that need them."""
    return size + -size % 32 if getattr(held.storage, "is_grouped", False) else size


def matmul_cases():
    yield cases.linear_case(Held(torch.float32), 1, (131,), 300)
    yield cases.linear_case(Held(torch.float32), 3, (9,), 150)
    for held in HELD:
        yield cases.linear_case(held, 1, (131, 9), width(150, held))
        yield cases.experts_case((held,) * 3, SILU, UNBIASED, width(70, held), width(131, held), 2)
    gpt_oss = ActivationFunction("gpt_oss", 1.2, 1.702)
    yield cases.experts_case((FP8,) * 3, gpt_oss, (True,) * 3, 70, 131, 2)
    yield cases.experts_case((None, FP8, FP8), ActivationFunction("relu2"), UNBIASED, 70, 131, 2)
    yield cases.experts_case((BF16,) * 3, ActivationFunction("gelu_tanh"), UNBIASED, 70, 131, 2)
    clamped = ActivationFunction("clamped_silu", 0.7)
    yield cases.experts_case((BF16, FP8, BF16), clamped, UNBIASED, 70, 128, 0)
    yield cases.experts_case((FP8,) * 3, SILU, UNBIASED, 70, 131, 8)  # in the largest tiles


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
    for scheme in (*SCHEMES, *blocks, *searched):
        shape = 131, width(150, Held(scheme))
        yield cases.quantize_case(scheme, torch.bfloat16, shape, False, False)
    for scheme in SCHEMES:  # as gpt-oss's experts lie
        yield cases.quantize_case(scheme, torch.float32, (128, 96), True, False)
        yield cases.quantize_case(scheme, torch.bfloat16, (96, 128), True, True)
    for scheme in SCHEMES:
        yield cases.round_inputs_case(scheme.for_inputs("dynamic"), width(150, Held(scheme)))


def every_case():
    """Return the cases by name."""
    return {case.name: case for case in (*matmul_cases(), *other_cases())}
