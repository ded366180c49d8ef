"""Each Triton kernel against its reference."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from lowroll import LowrollError, Routing
from lowroll.formats import E2M1, E4M3, FORMATS, Scheme, scheme_for
from lowroll.kernels import reference, triton
from lowroll.kernels.ops import _variant
from lowroll.kernels.triton import matmul, selftest
from lowroll.kernels.triton.experts import dispatch_pairs

import triton_cases
from checks import same_bits

CASES = triton_cases.every_case()
SCHEMES = [
    scheme_for(format) for format in (*FORMATS, "nvfp4_mse", "mxfp4_mse") if format != "bf16"
]


@pytest.mark.parametrize("name", CASES)
def test_on_ragged_shapes_and_in_any_batch(device, name):
    assert CASES[name].fault(triton, device) is None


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
        rounded = triton.round_inputs(x, scheme.for_inputs("dynamic"), None)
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
