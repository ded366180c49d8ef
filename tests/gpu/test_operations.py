"""Each Triton kernel against its reference."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from lowroll import LowrollError, Routing
from lowroll.formats import E2M1, E4M3, FORMATS, QuantizedTensor, Scheme, scheme_for
from lowroll.formats.scheme import integer_scheme
from lowroll.kernels import ActivationQuantizer, cases, reference, triton
from lowroll.kernels.ops import _variant
from lowroll.kernels.triton import matmul, selftest
from lowroll.kernels.triton.experts import dispatch_pairs

import triton_cases
from checks import same_bits

CASES, FURTHER = triton_cases.every_case(), triton_cases.further_cases()
LONG = () if torch.cuda.is_available() else pytest.mark.long
SCHEMES = [
    scheme_for(format) for format in (*FORMATS, "nvfp4_mse", "mxfp4_mse") if format != "bf16"
]


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(x, marks=LONG) for x in FURTHER)])
def test_on_ragged_shapes_and_in_any_batch(device, name):
    assert (CASES | FURTHER)[name].fault(triton, device) is None


def test_no_two_kinds_of_weight_share_the_name_that_a_pass_is_remembered_by():
    schemes = *SCHEMES, *triton_cases.OTHER_INTEGERS
    kinds = {triton_cases.held_as(s, choice) for s in schemes for choice in s.activation_choices}
    assert len({cases.linear_case(held, 1, (8,), 96).name for held in kinds}) == len(kinds)


def weight_of(stack, activations, device):
    inputs = stack.scheme.for_inputs(activations)
    quantizer = inputs and ActivationQuantizer(triton.round_inputs, inputs)
    with device:
        weight = triton.allocate(tuple(stack.shape), stack.scheme, quantizer)
    weight.write(0, stack)
    return weight


@pytest.mark.parametrize(
    "scheme",
    [*map(scheme_for, ("int8", "int8_channel", "int4", "mxfp4")), *triton_cases.OTHER_INTEGERS],
    ids=lambda scheme: f"{scheme.name}-{scheme.block[1]}-{scheme.scale_type.name}",
)
def test_every_code_and_scales_of_either_sign_multiply_exactly(device, scheme):
    """Other writers use -8, -128 and negative scales. With small powers of two, no sum rounds."""
    shape = 1, 8, 192
    codes = torch.arange(8 * 192).byte()[: 192 * scheme.bits].view(scheme.codes_shape(shape))
    exponents = torch.randint(2, scheme.scale_shape(shape))
    if scheme.is_mx:
        scale = (exponents + 127).byte()
    else:
        scale = 2.0**exponents * (torch.randint(2, exponents.shape) * 2 - 1)
    stack = QuantizedTensor(codes, scale.to(scheme.scale_type.dtype), scheme)
    x = torch.randint(-127, 128, (3, 192)).float()
    x[:, ::32] = 127  # so that every scale of the input is 1
    expected = (x.double() @ stack.dequantize()[0].double().T).float()
    for activations in ("none", "int8" if scheme.bits == 4 else "dynamic"):
        weight = weight_of(stack, activations, device)
        assert torch.equal(triton.linear(x.to(device), weight).cpu(), expected)
    assert same_bits(weight.decoded(0).cpu(), stack.dequantize()[0])
    assert torch.equal(weight.as_floats().cpu(), stack.dequantize().bfloat16())
    assert_same_bytes(weight.read(0), stack)


def test_groups_that_the_tensor_cores_cannot_sum_are_refused():
    with pytest.raises(LowrollError, match="multiples of 32, not 48"):
        triton.allocate((1, 8, 96), integer_scheme(4, 48))


@pytest.mark.parametrize("width", [1152, *(pytest.param(n, marks=LONG) for n in (2**17, 133120))])
def test_no_sum_of_the_largest_products_overflows(device, width):
    """These sums pass 2²⁴, come near 2³¹ and pass that, and yet fp32 holds each."""
    codes = torch.full((1, 1, width), 0x80, dtype=torch.uint8)
    stack = QuantizedTensor(codes, torch.ones(1, 1, 1), scheme_for("int8_channel"))
    x = torch.full((1, width), -127.0, device=device)
    (result,) = matmul.multiply(x, [weight_of(stack, "dynamic", device)])
    assert result.item() == 128 * 127 * width


def assert_same_bytes(ours, theirs):
    ours = ours.to("cpu")
    for field in ("codes", "scale", "global_scale"):
        a, b = getattr(ours, field), getattr(theirs, field)
        assert a is b is None or same_bits(a, b), field


def test_the_quantizers_meet_the_peers_vectors_bit_for_bit(device, shared):
    tensors = load_file(shared / "vectors/quant.safetensors")
    for case in json.loads((shared / "vectors/cases.json").read_text())["quant"]:
        if case.get("decode_only"):
            continue
        name, scheme = case["name"], _variant(case["format"], case["block"], case["scale_rule"])
        overall = None
        if fused := [tensors[key].abs().max() for key in case.get("global_amax_over", [])]:
            overall = scheme.overall_scale(max(fused)[None]).to(device)
        ours = triton.quantize(tensors[case["input"]].to(device), scheme, overall).to("cpu")
        for field in ("codes", "scale", "global_scale")[: 2 + scheme.has_global_scale]:
            assert same_bits(getattr(ours, field), tensors[f"{name}.{field}"]), (name, field)


def test_routing_meets_the_peers_vectors(device, shared):
    tensors = load_file(shared / "vectors/routing.safetensors")
    for case in json.loads((shared / "vectors/cases.json").read_text())["routing"]:
        name, bias = case["name"], tensors.get(f"{case['name']}.bias")
        routing = Routing(**{key: case[key] for key in Routing(top_k=1).document()})
        logits = tensors[f"{name}.logits"][:3].float().to(device)
        ids, weights = triton.route(
            logits, routing, None if bias is None else bias.float().to(device)
        )
        ids, order = ids.cpu().sort()
        assert ids.tolist() == tensors[f"{name}.ids"][:3].tolist(), name
        assert_close(
            weights.cpu().gather(1, order), tensors[f"{name}.weights"][:3], rtol=1e-5, atol=0
        )


@pytest.mark.parametrize("element", [E4M3, E2M1])
def test_every_bf16_number_is_rounded_and_every_code_decoded_as_torch_does(device, element):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    values = values[values.abs() <= element.largest]
    values = torch.cat([values, values.nextafter(values * 2), values.nextafter(values / 2)])
    rows = values[: len(values) // 31 * 31].view(-1, 31).clamp(-element.largest, element.largest)
    # The largest value in each group makes its scale 1.
    x = torch.cat([rows, torch.full((len(rows), 1), element.largest)], dim=1)
    scheme = scheme_for("mxfp8" if element is E4M3 else "mxfp4")
    ours = triton.quantize(x.to(device), scheme)
    assert torch.equal(ours.codes.cpu(), element.encode(x))
    with device:
        weight = triton.allocate((1, 256, 32), scheme)
    codes = torch.arange(256).byte()[None, :, None].expand(scheme.codes_shape((1, 256, 32)))
    every = type(ours)(codes, torch.full((1, 256, 1), 127).byte(), scheme)
    weight.write(0, every)
    expected = every.dequantize()[0]
    assert same_bits(weight.decoded(0).cpu()[~expected.isnan()], expected[~expected.isnan()])


def test_quotients_next_to_a_tie_round_as_the_references_do(device):
    """A GPU divides by way of a reciprocal. The scales run from subnormal to nearly the largest."""
    count = 2**15 if device.type == "cuda" else 8
    generator = torch.Generator().manual_seed(0)
    scales = torch.randint(1, 0x7B000000, (count, 1), generator=generator).int().view(torch.float32)
    values = E4M3.decode(torch.arange(127).byte())
    ties = scales * ((values[1:] + values[:-1]) / 2)
    near = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), scales * 500], dim=1
    )
    x = torch.cat([near, -near], dim=1)[:, None]
    scheme = scheme_for("fp8_tensor")
    ours = triton.quantize(x.to(device), scheme, scales.to(device))
    assert_same_bytes(ours, reference.quantize(x, scheme, scales))


@pytest.mark.parametrize("format", ["int8", "int8_channel", "int4"])
def test_integers_next_to_a_tie_round_as_the_references_do(device, format):
    """INT4's quotients are rounded twice, so its ties are as wide as a step of BF16."""
    scheme = scheme_for(format)
    largest = scheme.element.largest
    count = 2**12 if device.type == "cuda" else 4
    scales = torch.randint(1, 0x7B00, (count, 1, 1)).short().view(torch.bfloat16).float()
    nudges = torch.tensor([0, 2**-23, 2**-9, 2**-8, 2**-7])
    halves = torch.randint(-int(largest), int(largest), (count, 32, 1)) + 0.5
    x = (scales * halves * (1 + torch.cat([nudges, -nudges[1:]]))).mT.flatten(1)
    x[:, ::32] = scales[:, 0] * largest
    assert_same_bytes(triton.quantize(x.to(device), scheme), reference.quantize(x, scheme))


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.name)
def test_views_types_extremes_and_faults(device, scheme):
    base = torch.randn(2, 64, 70)
    views = [
        base.half().mT[:, 3::2],
        base[0, :, :32] * 1e-41,
        base[1, :1, :64] * 1e37,
        base[:, :0, :32],
    ]
    for view in views:
        moved = torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device=device)
        assert_same_bytes(
            triton.quantize(moved.copy_(view), scheme), reference.quantize(view, scheme)
        )
    for fault in (torch.nan, -torch.inf):
        x = torch.ones(2, 64, device=device)
        x[1, 3] = fault
        assert scheme.scale_type.holds_nan(triton.quantize(x, scheme).scale)
        rounded = triton.round_inputs(x, triton_cases.quantized_inputs(scheme), None)
        assert rounded.isfinite().all(1).tolist() == [True, False]


def test_offsets_past_two_to_the_31(device):
    """Of these gigabytes, only a few matrices are ever touched."""
    count, size, scheme = 2**9 + 2, 2**11, Scheme()
    matrix, x = torch.randn(1, size, size) / 8, torch.randn(2, size).bfloat16().float()
    quantized = reference.quantize(matrix, scheme)
    with device:
        weight = triton.allocate((count, size, size), scheme)
    weight.write(count - 1, quantized)
    assert same_bits(weight.decoded(count - 1).cpu(), quantized.dequantize()[0])
    dispatch = dispatch_pairs(torch.full((2, 1), count - 1, device=device), count, 16)
    (result,) = matmul.multiply(x.to(device), [weight], dispatch=dispatch)
    assert_close(result.cpu(), x @ quantized.dequantize()[0].T, rtol=1e-4, atol=1e-4)

    far = torch.empty_strided((3, 128, 128), (2**30, 128, 1), dtype=torch.bfloat16, device=device)
    far.copy_(torch.randn(far.shape))
    for each in (scheme, scheme_for("nvfp4")):
        assert_same_bytes(triton.quantize(far, each), reference.quantize(far.cpu(), each))


def test_a_wrong_kernel_is_named_at_its_first_use_and_a_pass_is_remembered(
    device, monkeypatch, tmp_path
):
    monkeypatch.setattr(selftest, "_folder", lambda device: tmp_path)
    monkeypatch.setattr(selftest, "_passed", set())
    monkeypatch.setattr(selftest, "is_checked", lambda device: True)
    right = triton.rms_norm
    x = torch.ones(2, 24, device=device)
    right(x, x[0], 1e-6)
    selftest._passed.clear()  # as in another process
    for wrong, message in [
        (lambda *given: right(*given) * 1.001, "its error is 0.001, above 1e-06"),
        (lambda x, *rest: right(x, *rest) + len(x) * 1e-7, "its result depends on the batch"),
        (None, "it raised TypeError"),
    ]:
        monkeypatch.setattr(triton, "rms_norm", wrong)
        right(x, x[0], 1e-6)
        with pytest.raises(LowrollError, match=rf"is refused .* rms_norm \(20\): {message}"):
            right(x[:, :20], x[0, :20], 1e-6)
