"""Tests of the mismatch metrics, against verl's own results."""

import json
import math

import pytest
import torch

from lowroll import LowrollError, mismatch

PREFIXES = {"compute_offpolicy_metrics": "rollout_corr/", "calculate_debug_metrics": ""}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_every_metric_equals_verls(shared, dtype):
    vectors = json.loads((shared / "vectors/mismatch.json").read_text())
    tolerance = vectors["tolerance"][dtype]
    cases = [case for case in vectors["cases"] if case["function"] in PREFIXES]
    compared = set()
    for case in cases:
        given = vectors["inputs"][case["input"]]
        ours = mismatch(
            *(
                torch.tensor(given[key], dtype=getattr(torch, dtype))
                for key in ("old_log_prob", "rollout_log_prob", "response_mask")
            )
        )
        for name, value in case["expected"]["metrics"].items():
            if not name.endswith("_valid"):
                name = PREFIXES[case["function"]] + name
                close = pytest.approx(value, rel=tolerance["rtol"], abs=tolerance["atol"])
                assert ours[name] == close, (case["id"], name)
                compared.add(name)
    assert compared == ours.keys()


def test_lists_equal_padding_whatever_the_padding_holds():
    trainer, rollout = ([-torch.rand(n) for n in (3, 5)] for _ in range(2))
    mask = torch.tensor([[1, 1, 1, 0, 0], [1] * 5])
    padded = (
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=junk)
        for rows, junk in ((trainer, math.nan), (rollout, math.inf))
    )
    assert mismatch(*padded, mask) == mismatch(trainer, rollout)


def test_a_gap_that_fp32_would_lose_is_seen():
    rollout = torch.full((1, 4), -1.0)
    metrics = mismatch(rollout + 2**-13, rollout)
    assert metrics["rollout_corr/k3_kl"] == pytest.approx(2**-27, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(2, 3), torch.zeros(2, 4)), r"\[2, 3\] and \[2, 4\]"),
        ((torch.zeros(3), torch.zeros(3)), r"must be \[B, T\]"),
        ((torch.zeros(1, 2), torch.zeros(1, 2), torch.zeros(1, 2)), "selects no token"),
        ((torch.zeros(1, 2), torch.zeros(1, 2), torch.full((1, 2), 0.5)), "only 0 and 1"),
        ((torch.zeros(1, 2), torch.tensor([[0, math.nan]])), r"rollout_logprobs at \[0, 1\]"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(LowrollError, match=message):
        mismatch(*arguments)
