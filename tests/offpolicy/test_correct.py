"""Tests of corrections, advantages and losses, against verl's own results."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lowroll import LowrollError, correct, mismatch
from lowroll.offpolicy.correction import REJECTION_RULES
from lowroll.train import grpo
from lowroll.train.config import GrpoConfig, MismatchConfig

FUNCTIONS = {
    "diagnostics": ("compute_offpolicy_metrics", "calculate_debug_metrics"),  # in test_mismatch.py
    "correction": ("compute_rollout_correction_and_rejection_mask",),
    "advantage": ("compute_grpo_outcome_advantage",),
    "loss": ("compute_policy_loss_vanilla", "compute_policy_loss_bypass_mode"),
}


class Vectors:
    """Inputs with the results that verl's functions gave for them, and the tolerances."""

    def __init__(self, folder, dtype):
        self.document = json.loads((folder / "vectors/mismatch.json").read_text())
        self.dtype = getattr(torch, dtype)
        self.tolerance = self.document["tolerance"][dtype]

    def cases(self, kind):
        found = [case for case in self.document["cases"] if case["function"] in FUNCTIONS[kind]]
        assert found
        for case in found:
            given = self.document["inputs"][case["input"]]
            tensors = {
                k: v if k == "index" else torch.tensor(v, dtype=self.dtype)
                for k, v in given.items()
            }
            yield case, tensors, case["expected"]

    def check(self, ours, expected, name):
        atol = self.tolerance["atol"]
        if name.endswith("_std"):
            atol = self.tolerance.get("atol_for_metrics_ending_in_std", atol)
        ours, expected = (torch.as_tensor(x, dtype=torch.float64) for x in (ours, expected))
        assert_close(
            ours, expected, rtol=self.tolerance["rtol"], atol=atol, msg=lambda m: f"{name}: {m}"
        )


@pytest.fixture(params=["float64", "float32"])
def vectors(request, shared):
    return Vectors(shared, request.param)


def test_no_kind_of_case_is_left_out(vectors):
    assert {c["function"] for c in vectors.document["cases"]} == set(sum(FUNCTIONS.values(), ()))


def test_weights_masks_and_metrics_equal_verls(vectors):
    for case, inputs, expected in vectors.cases("correction"):
        sides = [inputs[key] for key in ("old_log_prob", "rollout_log_prob", "response_mask")]
        weights, mask, metrics = correct(*sides, **case["params"])
        assert mask.tolist() == expected["response_mask"], case["id"]
        if expected["rollout_is_weights"] is None:
            assert weights is None
        else:
            vectors.check(weights, expected["rollout_is_weights"], case["id"])
        diagnostics = {k: v for k, v in mismatch(*sides).items() if k.startswith("rollout_corr/")}
        assert metrics.keys() == expected["metrics"].keys() | diagnostics.keys()
        for name, value in (diagnostics | expected["metrics"]).items():
            vectors.check(metrics[name], value, f"{case['id']} {name}")


def test_advantages_equal_verls(vectors):
    for case, inputs, expected in vectors.cases("advantage"):
        rewards = inputs["token_level_rewards"].sum(1)
        by_std = case["params"]["norm_adv_by_std_in_grpo"]
        ours = torch.empty_like(rewards)
        for group in set(inputs["index"]):
            members = torch.tensor([each == group for each in inputs["index"]])
            ours[members] = grpo.advantages(rewards[members], by_std)
        vectors.check(ours[:, None] * inputs["response_mask"], expected["advantages"], case["id"])


@pytest.mark.parametrize("micro_batch_size", [6, 2])
def test_losses_and_gradients_equal_verls_in_any_micro_batches(vectors, micro_batch_size):
    for case, inputs, expected in vectors.cases("loss"):
        settings = dict(case["params"])
        correction = settings.pop("rollout_correction")
        kinds = {"rollout_is": "tis", "rollout_rs": "rejection"}
        handling = [name for key, name in kinds.items() if key in correction]
        mode = MismatchConfig(handling=handling, bypass="bypass" in case["function"], **correction)
        logprobs = inputs["log_prob"].requires_grad_()
        mask = inputs["response_mask"].bool()
        policy_loss = grpo.PolicyLoss(GrpoConfig(**settings), mode, max_tokens=mask.shape[1])
        columns = [
            logprobs,
            inputs["old_log_prob"],
            inputs["rollout_log_prob"],
            inputs["advantages"],
            mask,
        ]
        micro_batches = zip(*(column.split(micro_batch_size) for column in columns), strict=True)
        parts = [policy_loss(*micro_batch) for micro_batch in micro_batches]
        loss = sum(part.total for part in parts) / sum(part.denominator for part in parts)
        vectors.check(loss.item(), expected["loss"], case["id"])
        vectors.check(torch.autograd.grad(loss, logprobs)[0], expected["grad_log_prob"], case["id"])
        for name, value in expected["metrics"].items():
            mean = sum(part.metrics[name] for part in parts) / sum(part.tokens for part in parts)
            vectors.check(mean, value, name)


def test_small_log_ratios_add_up_over_a_sequence_and_the_fraction_lost_is_reported():
    rollout = torch.full((2, 100), -1.0, dtype=torch.float64)
    trainer = rollout + torch.tensor([[0.012], [0.0]])
    weights, mask, metrics = correct(
        trainer,
        rollout,
        rollout_is="sequence",
        rollout_is_threshold=3,
        rollout_rs="seq_sum_k1",
        rollout_rs_threshold=3,
    )
    assert metrics["rollout_corr/rollout_is_max"] == pytest.approx(3.32, abs=1e-3)
    assert (weights[:, 0].tolist(), mask[:, 0].tolist()) == ([3, 1], [0, 1])
    assert metrics["rollout_corr/rollout_is_ratio_fraction_high"] == 0.5
    assert metrics["rollout_corr/rollout_rs_seq_masked_fraction"] == 0.5


def loss_of_unit_losses(gaps, **settings):
    """Compute the loss and gradient of tokens whose loss is 1. A gap of 1 gets one rejected."""
    mode = MismatchConfig(
        handling="rejection", rollout_rs="token_k2", rollout_rs_threshold=0.1, **settings
    )
    logprobs = torch.full((1, len(gaps)), -2.0, requires_grad=True)
    old = logprobs.detach()
    loss = grpo.PolicyLoss(GrpoConfig(), mode, 5)(
        logprobs, old, old + torch.tensor(gaps), torch.tensor([[-1.0]]), old < 0
    )
    return loss, torch.autograd.grad(loss.total, logprobs)[0]


@pytest.mark.parametrize(("count_rejected", "expected"), [(False, 1.0), (True, 0.4)])
def test_five_unit_losses_with_three_rejected(count_rejected, expected):
    loss, _ = loss_of_unit_losses([0.0, 1, 1, 0, 1], count_rejected=count_rejected)
    assert loss.total.item() / loss.denominator == pytest.approx(expected)


def test_rejecting_every_token_gives_no_gradient_and_finite_metrics():
    loss, gradient = loss_of_unit_losses([1.0] * 5)
    assert (loss.total.item(), loss.denominator, gradient.tolist()) == (0, 0, [[0] * 5])
    weights, mask, metrics = correct(
        torch.full((2, 3), -9.0),
        torch.zeros(2, 3),
        rollout_is="token",
        rollout_is_threshold="0.5_5.0",
        rollout_is_batch_normalize=True,
        rollout_rs="seq_mean_k3",
        rollout_rs_threshold=0.01,
    )
    assert not weights.any()
    assert not mask.any()
    assert all(map(math.isfinite, metrics.values()))
    assert metrics["rollout_corr/rollout_is_eff_sample_size"] == 0


@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=4),
    st.sampled_from(["token", "sequence"]),
    st.sampled_from(REJECTION_RULES),
    st.sampled_from([math.nan, math.inf, -math.inf]),
)
def test_lists_equal_padding_whatever_the_padding_holds(lengths, level, rule, junk):
    trainer, rollout = ([-3 * torch.rand(n) for n in lengths] for _ in range(2))
    pad = torch.nn.utils.rnn.pad_sequence
    options = {"rollout_is": level, "rollout_rs": rule, "rollout_rs_threshold": 1.5}
    *listed, expected = correct([row.requires_grad_() for row in trainer], rollout, **options)
    mask = pad([torch.ones(n) for n in lengths], True)
    *padded, metrics = correct(pad(trainer, True, junk), pad(rollout, True, junk), mask, **options)
    assert metrics == expected
    assert_close(padded, [pad(rows, True) for rows in listed], rtol=0, atol=0)
    assert not padded[0].requires_grad


def test_the_overlong_penalty_grows_over_the_buffer():
    config = GrpoConfig(overlong_buffer=20, overlong_penalty=0.5)
    assert [grpo.overlong_reward(n, 100, config) for n in (10, 80, 90, 100)] == [0, 0, -0.25, -0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rollout_is": "tokens"}, "Did you mean 'token'"),
        *(
            ({"rollout_is": "token", "rollout_is_threshold": bad}, "must be a positive number")
            for bad in (0, "5_0.5", "1_2_3", True, None, math.nan)
        ),
        ({"rollout_rs": "token_k1"}, "needs a rollout_rs_threshold"),
        ({"rollout_rs": "seq_max_k1", "rollout_rs_threshold": 2}, "Unknown rollout_rs"),
        ({"rollout_rs": "token_k2", "rollout_rs_threshold": "0.5_2"}, "one upper bound"),
        ({"rollout_rs": "token_k1", "rollout_rs_threshold": 0.01}, "at least 1"),
        ({"rollout_rs": "token_k2", "rollout_rs_threshold": "1,2"}, "one for each"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(LowrollError, match=message):
        correct(torch.zeros(1, 2), torch.zeros(1, 2), **options)
