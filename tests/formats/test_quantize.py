"""The quantizers of every format, and `lowroll.quantize` around them."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import lowroll
from lowroll import LowrollError, QuantizedTensor
from lowroll.formats import FORMATS, Scheme, scheme_for
from lowroll.kernels import cpu, reference

from checks import same_bits
from simulation import fp8_blocks

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
EACH_FORMAT = pytest.mark.parametrize("format", [name for name in FORMATS if name != "bf16"])


def same_bytes(a, b):
    pairs = (a.codes, b.codes), (a.scale, b.scale), (a.global_scale, b.global_scale)
    return all(x is y is None or same_bits(x, y) for x, y in pairs)


def test_vectors_from_peers_are_met_bit_for_bit(shared):
    tensors = load_file(shared / "vectors/quant.safetensors")
    cases = json.loads((shared / "vectors/cases.json").read_text())["quant"]
    assert len(cases) == 32
    for case in cases:
        name, format, x = case["name"], case["format"], tensors[case["input"]]
        codes, scale, overall = (
            tensors.get(f"{name}.{k}") for k in ("codes", "scale", "global_scale")
        )
        if case.get("decode_only"):
            theirs = QuantizedTensor(codes, scale, scheme_for(format), overall, inverted=True)
        else:
            fused = [tensors[key].abs().max() for key in case.get("global_amax_over", [])]
            options = {key: case[key] for key in ("block", "scale_rule")}
            q = lowroll.quantize(x, format, **options, amax=max(fused, default=None))
            theirs = QuantizedTensor(codes, scale, q.scheme, overall)
            assert same_bytes(q, theirs), name
            assert same_bytes(reference.quantize(x, q.scheme, overall), theirs), name
        assert torch.equal(theirs.dequantize(), tensors[f"{name}.dequant"]), name


def test_a_ragged_matrix_is_not_padded_and_its_edge_comes_back():
    x = torch.randn(576, 1536)
    q = lowroll.quantize(x, "fp8_block")
    assert (q.codes.shape, q.scale.shape, q.global_scale) == ((576, 1536), (5, 12), None)
    assert q.nbytes == 576 * 1536 + 4 * 5 * 12
    torch.testing.assert_close(q.dequantize()[512:], x[512:], rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [(128, 128), (64, 128), (1, 128), (3, 5), (1000, 5000)])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, :129, :1],
        lambda x: x[0, :1, :1],
        lambda x: x[0, :, :128].contiguous(),
        lambda x: x[1].T,
        lambda x: x[1, 3::2, 7::3],
        lambda x: x,
        lambda x: x.permute(1, 0, 2)[:5],
        lambda x: x[0, 0].expand(2, 2, 130, -1),
    ],
    ids=["129x1", "1x1", "width128", "transposed", "sliced", "stack", "permuted", "expanded"],
)
def test_any_shape_view_and_block_is_read_and_never_written(view, block, dtype):
    x = view(torch.randn(3, 150, 200).to(dtype))
    before = x.clone()
    q = lowroll.quantize(x, "fp8", block=block)
    assert same_bits(x, before)
    assert q.codes.is_contiguous()
    small = [min(side, size) for side, size in zip(block, x.shape[-2:], strict=True)]
    assert same_bits(q.dequantize(), fp8_blocks(x.float(), *small))


@pytest.mark.parametrize(
    ("shape", "scales"), [((0, 128), (0, 1)), ((128, 0), (1, 0)), ((0, 4, 4), (0, 1, 1))]
)
def test_empty_tensors(shape, scales):
    q = lowroll.quantize(torch.empty(shape))
    assert (q.codes.shape, q.scale.shape, q.dequantize().shape) == (shape, scales, shape)


def test_blocks_end_at_the_block_size_not_at_an_even_share():
    ones = torch.ones(192, 128).to(torch.float8_e4m3fn).view(torch.uint8)
    values = QuantizedTensor(ones, torch.tensor([[1.0], [2.0]]), Scheme()).dequantize()
    assert values[:, 0].tolist() == [1.0] * 128 + [2.0] * 64


@pytest.mark.parametrize("rule", ["amax/448", "ue8m0"])
def test_zero_blocks_get_a_usable_scale(rule):
    x = torch.zeros(256, 128)
    x[200, 5] = 448.0 * 4
    q = lowroll.quantize(x, scale_rule=rule)
    assert q.scale.tolist() == [[1.0], [4.0]]
    assert same_bits(q.dequantize(), x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
@EACH_FORMAT
def test_a_value_that_is_not_finite_is_named_with_its_position(format, value, dtype):
    x = torch.randn(2, 200, 320).to(dtype)
    x[1, 199, 17] = float(value)
    with pytest.raises(LowrollError, match=rf"Found {value} in up_proj at \[1, 199, 17\]"):
        lowroll.quantize(x, format, name="up_proj")


def test_moving_to_powers_of_two_recomputes_the_codes():
    q = lowroll.quantize(torch.tensor([[336.0, 168.0, -42.0]]))
    assert q.scale.item() == 0.75
    moved = lowroll.quantize(q, scale_rule="ue8m0")
    assert moved.scale.item() == 1.0
    assert moved.dequantize().tolist() == [[320.0, 160.0, -40.0]]


def test_every_bf16_value_rounds_as_torch_rounds_it():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.abs() <= 448][None]
    q = lowroll.quantize(values, block=(1, 2**16))
    assert q.scale.item() == 1.0
    assert same_bits(q.codes, values.to(torch.float8_e4m3fn).view(torch.uint8))


@given(
    shape=st.lists(st.integers(1, 70), min_size=2, max_size=3),
    block=st.tuples(st.integers(1, 80), st.integers(1, 80)),
    rule=st.sampled_from(["amax/448", "ue8m0"]),
    dtype=st.sampled_from(DTYPES),
    exponent=st.integers(-149, 120),
    seed=st.integers(0, 2**32),
)
def test_the_kernel_gives_the_bytes_of_the_reference(shape, block, rule, dtype, exponent, seed):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    x = x.to(dtype).nan_to_num()
    scheme = Scheme(block=block, scale_rule=rule)
    assert same_bytes(cpu.quantize(x, scheme), reference.quantize(x, scheme))


@EACH_FORMAT
@given(
    shape=st.tuples(st.integers(0, 3), st.integers(0, 40), st.integers(0, 20)),
    rule=st.integers(0, 2),
    dtype=st.sampled_from(DTYPES),
    exponent=st.integers(-149, 110),
    view=st.sampled_from([lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x[:, 1::2]]),
)
def test_each_format_gives_the_bytes_of_the_reference(format, shape, rule, dtype, exponent, view):
    torch.manual_seed(exponent)
    # Groups differ so much in size that some scales underflow, and few bits make for many ties.
    x = torch.randn(*shape, 32).mul(8).round() * 2.0 ** torch.randint(-12, 12, (*shape, 1))
    x = view((x.flatten(2) * 2.0**exponent).to(dtype).nan_to_num())
    rule = ["even", "floor", "rceil"][rule] if format.startswith("mx") else None
    q = lowroll.quantize(x, format, scale_rule=rule)
    assert same_bytes(q, reference.quantize(x, q.scheme))
    assert q.shape == q.dequantize().shape == x.shape


@EACH_FORMAT
def test_each_matrix_of_a_stack_is_quantized_as_it_is_alone(format):
    x = torch.randn(3, 70, 96) * torch.tensor([0.0, 1.0, 100.0])[:, None, None]
    q = lowroll.quantize(x, format)
    assert all(same_bytes(q[i], lowroll.quantize(x[i], format)) for i in range(3))
    assert (q.block_scales() > 0).all()
    assert not q[0].dequantize().any()
    error = (q.dequantize() - x).norm() / x.norm()
    assert error < (0.125 if q.scheme.bits == 4 else 0.03)
    assert q.nbytes == sum(t.nbytes for t in (q.codes, q.scale, q.global_scale) if t is not None)


def test_int4_is_kimis_grid_and_its_decoded_weights_stay_on_it():
    w = (torch.randn(64, 40, 32) * 2.0 ** torch.randint(-40, 8, (64, 40, 1))).bfloat16()
    scales = w.abs().amax(-1, keepdim=True) / 7
    codes = (w / scales).round().clamp(-7, 7)  # all of it in BF16
    q = lowroll.quantize(w.flatten(1), "int4")
    assert same_bits(q.scale, scales[..., 0])
    assert torch.equal(q.scheme.element.decode(q.codes), codes.flatten(1).float())
    assert not torch.equal((w.float() / scales).round(), codes.float())
    assert same_bytes(lowroll.quantize((codes * scales).flatten(1), "int4"), q)


@pytest.mark.parametrize("format", ["int8", "int8_channel"])
def test_int8_rounds_ties_to_even_and_never_makes_minus_128(format):
    x = torch.tensor([[-127.0, 0.5, 1.5, -2.5, 126.5] + [0] * 27])
    q = lowroll.quantize(x / 4, format)
    assert q.scale.item() == 0.25
    assert q.codes.view(torch.int8)[0, :6].tolist() == [-127, 0, 2, -2, 126, 0]


def test_a_parameter_is_quantized_without_a_gradient():
    assert not lowroll.quantize(torch.nn.Parameter(torch.ones(4, 4))).dequantize().requires_grad


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (torch.ones(2, 2), {"format": "fp8_blok"}, "Unknown format.*Did you mean 'fp8_block'"),
        (torch.ones(2, 2), {"format": "bf16"}, "no codes or scales"),
        (torch.ones(2, 2), {"block": (0, 128)}, "at least 1, not 0"),
        (torch.ones(2, 2), {"block": 128}, "must be a pair"),
        (torch.ones(2, 2), {"scale_rule": "pow2"}, "Unknown scale rule"),
        (torch.ones(2, 24), {"format": "nvfp4"}, "width, 24, is not a multiple of 16"),
        (torch.ones(2, 48), {"format": "mxfp4"}, "width, 48, is not a multiple of 32"),
        (torch.ones(2, 32), {"format": "nvfp4", "block": (1, 32)}, "blocks are fixed"),
        (torch.ones(2, 32), {"format": "nvfp4", "scale_rule": "even"}, "Unknown scale rule"),
        (torch.ones(2, 32), {"format": "nvfp4", "amax": -1}, "amax must be"),
        (torch.ones(2, 2), {"amax": 1.0}, "takes no amax"),
        (torch.ones(2), {}, r"\[2\], not \[..., N, K\]"),
        (torch.ones(2, 2, dtype=torch.int8), {}, "not torch.int8"),
        (torch.ones(2, 2, device="meta"), {}, "meta"),
        ([[1.0]], {}, "not list"),
    ],
)
def test_bad_input(tensor, options, message):
    with pytest.raises(LowrollError, match=message):
        lowroll.quantize(tensor, **options)
