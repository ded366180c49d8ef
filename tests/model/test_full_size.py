"""One MoE block of each of four large models, at its real widths and number of experts."""

import pytest
import torch

from lowroll import planning, quantize
from lowroll.kernels import ActivationQuantizer, ExpertWeights, cpu, reference

import full_size

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
@pytest.mark.parametrize("name", full_size.NAMES)
def test_a_block_matches_the_reference(name, format):
    config = full_size.config(name)
    hf_model = planning.meta_model(config)
    plan = planning.make_plan(hf_model, planning.Precision(format))
    block, *_ = planning.moe_blocks(hf_model, plan).values()
    needs = block.requirements
    scheme = block.stacks[0].scheme
    x = torch.randn(2, needs.hidden)
    router = torch.randn(1, needs.experts, needs.hidden) * needs.hidden**-0.5
    bias = torch.randn(needs.experts) * 0.05
    bias[-1] = 9  # the last expert lies gigabytes into its stack
    matrices = [torch.randn(e.part_shape[1:]) / 64 for e in block.stacks for _ in range(e.parts)]

    results = []
    for backend in (cpu, reference):
        gate = backend.allocate(router.shape, torch.float32)
        gate.write(0, router)
        topk_ids, topk_weights = backend.route(backend.linear(x, gate), needs.routing, bias)
        input_scheme = scheme.for_inputs(block.stacks[0].activations)
        quantizer = input_scheme and ActivationQuantizer(backend.round_inputs, input_scheme)
        stacks = [backend.allocate((needs.experts, *m.shape), scheme, quantizer) for m in matrices]
        # Experts that no token chooses stay unwritten, and so take no memory.
        for expert in topk_ids.unique().tolist():
            for stack, matrix in zip(stacks, matrices, strict=True):
                stack.write(expert, quantize(matrix.roll(expert, 0)[None], format))
        experts = ExpertWeights(*[None, *stacks][-3:], needs.function)  # ungated: no gate
        results.append((topk_ids, backend.experts(x, topk_ids, topk_weights, experts)))

    (topk_ids, ours), (expected_ids, expected) = results
    assert torch.equal(topk_ids, expected_ids)
    # With FP8 inputs, a hidden value within an fp32 rounding of a tie may take the other code.
    assert (ours - expected).norm() / expected.norm() < (1e-5 if format == "nvfp4" else 1e-3)
