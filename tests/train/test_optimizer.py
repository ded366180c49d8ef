"""Tests of lowroll's AdamW against torch's."""

import pytest
import torch
from torch.testing import assert_close

from lowroll import LowrollError
from lowroll.train.config import OptimizerConfig
from lowroll.train.optimizer import AdamW, _master_weight


def pair(dtype, size, **settings):
    """Make a weight in `dtype` with our optimizer, and an fp32 copy of it with torch's."""
    ours = torch.nn.Parameter((torch.randn(size) * 0.02).to(dtype))
    theirs = torch.nn.Parameter(ours.detach().float().clone())
    config = OptimizerConfig(**settings)
    torch_adamw = torch.optim.AdamW([theirs], config.lr, weight_decay=config.weight_decay)
    return ours, AdamW({"w": ours}, config), theirs, torch_adamw


def test_in_fp32_it_equals_torch_adamw_with_clipping():
    ours, optimizer, theirs, torch_adamw = pair(torch.float32, 140_000, lr=1e-3, weight_decay=0.1)
    for size in (1e-4, 1.0, 1e-3):
        theirs.grad = torch.randn_like(theirs) * size
        ours.grad = theirs.grad * 8
        norm = torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        torch_adamw.step()
        assert optimizer.step(1e-3, divisor=8) == pytest.approx(float(norm), rel=1e-4)
    assert_close(ours, theirs, rtol=0, atol=1e-7)
    assert ours.grad is None


def test_in_bf16_no_small_update_is_lost_and_the_moments_keep_decaying():
    ours, optimizer, theirs, torch_adamw = pair(torch.bfloat16, 500, lr=1e-6)
    start = theirs.detach().clone()
    drift = torch.randn(500).sign()
    for step in range(1200):
        ours.grad = ((drift + torch.randn(500)) * (1e-2 if step < 300 else 1e-3)).bfloat16()
        theirs.grad = ours.grad.float()
        optimizer.step(1e-6, divisor=1)
        torch_adamw.step()
    moved = theirs - start
    master = _master_weight(ours.detach(), optimizer.state["low.w"])
    assert (master - theirs).norm() < 0.02 * moved.norm()
    assert (ours == theirs.bfloat16()).float().mean() > 0.8
    ratio = optimizer.state["square.w"].float() / torch_adamw.state[theirs]["exp_avg_sq"]
    assert ratio.mean() == pytest.approx(1, abs=0.01)


def test_a_gradient_that_is_not_finite_changes_nothing():
    first, second = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    first.grad = torch.ones(3)
    second.grad = torch.tensor([0, torch.nan, 0])
    with pytest.raises(LowrollError, match="gradient of b is not finite"):
        AdamW({"a": first, "b": second}, OptimizerConfig()).step(1.0, divisor=1)
    assert first.tolist() == second.tolist() == [1, 1, 1]
