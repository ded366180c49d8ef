"""The scale rule `mse`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from lowroll import Engine, LowrollError, quantize
from lowroll.formats import scheme_for
from lowroll.kernels import cpu, reference

import families
import folders
from checks import same_bits, same_rollouts

EACH_FP4_FORMAT = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def squared_errors(x, format):
    side = scheme_for(format).block[1]
    return (
        (quantize(x, format).dequantize() - x).double().square().unflatten(-1, (-1, side)).sum(-1)
    )


@EACH_FP4_FORMAT
@given(
    groups=st.integers(1, 40),
    exponent=st.sampled_from([-135, -20, 0, 0, 0, 120]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_the_kernel_gives_the_bytes_of_the_reference(format, groups, exponent, dtype):
    torch.manual_seed(groups)
    x = torch.randn(2, 5, 32 * groups) * torch.logspace(-6, 0, 5)[:, None] * 2.0**exponent
    x[0, 1, :32] = 0
    scheme = scheme_for(f"{format}_mse")
    ours, theirs = (backend.quantize(x.to(dtype), scheme) for backend in (cpu, reference))
    assert same_bits(ours.scale, theirs.scale)
    assert same_bits(ours.codes, theirs.codes)


@EACH_FP4_FORMAT
def test_no_group_is_worse_and_a_fault_is_still_found(format):
    x = torch.randn(64, 256)
    plain, searched = (squared_errors(x, name) for name in (format, f"{format}_mse"))
    assert (searched <= plain * 1.01).all()  # errors are compared on a grid
    assert searched.sum() < plain.sum()
    x[3, 70] = torch.nan
    with pytest.raises(LowrollError, match=r"nan in the tensor at \[3, 70\]"):
        quantize(x, format, scale_rule="mse")


def test_on_real_weights_nvfp4_loses_a_fifth_less(shared):
    tensors = load_file(shared / "vectors/quant.safetensors")
    real = [x.float() for name, x in tensors.items() if name.startswith("input.real_")]
    assert real
    for x in (x for x in real if x.shape[-1] % 16 == 0):
        assert squared_errors(x, "nvfp4_mse").sum() < 0.8 * squared_errors(x, "nvfp4").sum()


def test_the_files_are_standard_and_a_sync_searches_too(tmp_path):
    hf_model = families.model("olmoe")
    hf_model.save_pretrained(tmp_path / "source")
    out = folders.convert(tmp_path / "source", tmp_path / "out", "nvfp4_mse")
    usual = folders.convert(tmp_path / "source", tmp_path / "usual", "nvfp4")
    assert (out / "config.json").read_text() == (usual / "config.json").read_text()
    engine = Engine(families.model("olmoe", seed=1), "nvfp4_mse")
    engine.sync(hf_model)
    assert same_rollouts(folders.sample(engine), folders.sample(Engine(out)))
    assert not same_rollouts(folders.sample(engine), folders.sample(Engine(usual)))


def test_the_search_is_refused_for_8_bit_formats():
    with pytest.raises(LowrollError, match="for nvfp4 and mxfp4"):
        quantize(torch.ones(1, 32), "mxfp8", scale_rule="mse")
