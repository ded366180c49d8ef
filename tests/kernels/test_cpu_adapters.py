"""The CPU's kernels for adapters and for gradients through packed weights, at any shape."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lowroll import quantize
from lowroll.formats import scheme_for
from lowroll.kernels import ActivationQuantizer, ExpertWeights, LowRank, cpu, reference

from checks import assert_invariant, same_bits

RANKS = st.sampled_from([1, 3, 16, 37])


def weights(shape, rank, format="bf16", activations="none"):
    """Make the same adapted stack for the CPU and for the reference. Its factors are views."""
    count, outputs, inputs = shape
    values = torch.randn(shape) * inputs**-0.5
    a = torch.randn(count, rank, inputs + 3)[..., 3:] * inputs**-0.5
    b = torch.randn(count, rank, 2 * outputs)[..., outputs:]
    scheme = scheme_for(format)
    stacks = []
    for backend in (cpu, reference):
        inputs = scheme and scheme.for_inputs(activations)
        quantizer = ActivationQuantizer(backend.round_inputs, inputs) if inputs else None
        stack = backend.allocate(shape, scheme or torch.bfloat16, quantizer)
        stack.write(0, quantize(values, format) if scheme else values)
        stacks.append(stack.adapted(LowRank(a, b, 1 / rank)))
    return stacks


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 150), st.integers(1, 150), RANKS, st.integers(1, 60))
def test_a_stack_adds_its_adapters_output_whatever_the_batch(count, outputs, inputs, rank, tokens):
    ours, theirs = weights((count, outputs, inputs), rank)
    x = torch.randn(tokens, count * inputs)
    y = cpu.linear(x, ours)
    assert_close(y, reference.linear(x, theirs), atol=2e-5, rtol=1e-5)
    assert same_bits(cpu.linear(x[-1:], ours), y[-1:])
    assert same_bits(ours.multiply(x[:, -inputs:], count - 1), y[:, -outputs:])


@settings(max_examples=25)
@given(
    st.sampled_from(["bf16", "nvfp4", "fp8_block", "int8"]),
    st.integers(1, 300),
    st.integers(1, 9),
    st.sampled_from([1, 5, 7, 400]),
)
def test_dy_times_a_packed_matrix_is_dy_times_its_values(format, outputs, groups, tokens):
    activations = "dynamic" if format == "int8" else "none"
    ours, theirs = weights((2, outputs, 32 * groups), 1, format, activations)
    dy = torch.randn(tokens, outputs)
    assert_close(ours.multiply_transposed(dy, 1), dy @ theirs.decoded(1), atol=2e-5, rtol=1e-5)


def test_experts_apply_adapters_to_inputs_that_are_not_yet_rounded():
    shapes = (5, 96, 64), (5, 96, 64), (5, 64, 96)
    ours, theirs = zip(*(weights(shape, 5, "nvfp4", "int8") for shape in shapes), strict=True)
    x, topk_weights = torch.randn(70, 64), torch.rand(70, 2)
    ids = torch.rand(70, 5).topk(2).indices

    def run(rows):
        return cpu.experts(x[rows], ids[rows], topk_weights[rows], ExpertWeights(*ours))

    expected = reference.experts(x, ids, topk_weights, ExpertWeights(*theirs))
    # One hidden value on the other side of a tie changes its token, so the median counts.
    assert (run(torch.arange(70)) - expected).abs().amax(1).median() < 1e-5
    assert_invariant(run, 70)


@settings(max_examples=6)
@given(st.integers(384, 520), st.sampled_from([1, 13, 520]), st.sampled_from([1e-20, 1, 1e20]))
def test_a_large_matrix_is_multiplied_within_two_parts_in_ten_thousand(outputs, tokens, size):
    ours, theirs = weights((2, outputs, 416), 1, "nvfp4")
    dy = size * torch.randn(tokens, outputs) * torch.randn(tokens, outputs).exp()
    expected = dy.double() @ theirs.decoded(1).double()
    errors = (ours.multiply_transposed(dy, 1) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2e-4


def test_the_largest_sums_do_not_overflow_and_nan_is_passed_on():
    """Row r of dy is parallel to column r of the matrix, which has r + 1 ones in every 128."""
    matrix = torch.ones(128, 128).triu().repeat(3, 3)
    stack = cpu.allocate((1, 384, 384), torch.bfloat16)
    stack.write(0, matrix[None])
    dy = torch.cat([matrix.T, -matrix.T, torch.zeros(3, 384)])
    dy[-2:, 5] = torch.tensor([torch.nan, torch.inf])
    found = stack.multiply_transposed(dy, 0)
    assert_close(found[:-2], dy[:-2] @ matrix, atol=0, rtol=3e-4)
    assert not found[-2:].isfinite().any()
