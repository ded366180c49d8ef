"""`grpo.loss_mode` against verl's own functions, and score centering against its definition."""

import json
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lowroll import Engine, correct
from lowroll.train.config import GrpoConfig, MismatchConfig
from lowroll.train.grpo import PolicyLoss
from lowroll.train.objectives import OBJECTIVES

import outside
import peers
from serving import served
from training import distance, first_gradient

AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean")
VERL_KEYS = {"loss_mode", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c", "loss_agg_mode"}


def random_batch():
    """Return the arguments of a loss, with holes in the mask and ratios from tiny to huge."""
    old = torch.rand(24, 12, dtype=torch.float64).square().log()
    spread = torch.logspace(-4, 0.5, 24, dtype=torch.float64)[:, None]
    logprobs, rollout = ((old + torch.randn_like(old) * s).clamp(max=0) for s in (spread, 0.4))
    mask = torch.rand(24, 12) < 0.7
    mask[:, 0] = True
    return logprobs.requires_grad_(), old, rollout, torch.randn_like(old[:, :1]), mask


def loss_in_micro_batches(policy_loss, batch):
    """Return the loss, its gradient and the metrics, from micro-batches of five rows."""
    parts = [policy_loss(*part) for part in zip(*(x.split(5) for x in batch), strict=True)]
    loss = sum(part.total for part in parts) / sum(part.denominator for part in parts)
    tokens = sum(part.tokens for part in parts)
    metrics = {key: sum(part.metrics[key] for part in parts) / tokens for key in parts[0].metrics}
    return loss.detach(), torch.autograd.grad(loss, batch[0])[0], metrics


@pytest.mark.peer
def test_every_loss_mode_has_verls_value_gradient_and_metrics(tmp_path):
    cases, ours, reached = [], [], set()
    clips = [{}, {"clip_ratio_low": 0.1, "clip_ratio_high": 0.03, "clip_ratio_c": 1.5}]
    handlings = [["none"], ["tis", "rejection"]]
    for mode, own, aggregation, handling in product(OBJECTIVES, clips, AGGREGATIONS, handlings):
        grpo = GrpoConfig(loss_mode=mode, loss_agg_mode=aggregation, **own)
        config = MismatchConfig(handling=handling, rollout_rs="token_k2", rollout_rs_threshold=0.2)
        logprobs, old, rollout, advantage, mask = batch = random_batch()
        ours.append(loss_in_micro_batches(PolicyLoss(grpo, config, 12), batch))
        weights, kept, _ = correct(old, rollout, mask, **config.correct_kwargs)
        inputs = {"log_prob": logprobs, "old_log_prob": old, "advantages": advantage.expand_as(old)}
        inputs |= {"response_mask": kept, "rollout_is_weights": weights}
        cases.append((grpo.model_dump(include=VERL_KEYS), inputs))
    torch.save(cases, path := tmp_path / "losses.pt")
    outside.run_beside(peers.VERL, outside.PEER_PROGRAMS / "verl_losses.py", path)
    for (settings, _), own, theirs in zip(cases, ours, torch.load(path), strict=True):
        assert_close(own, theirs, rtol=1e-6, atol=1e-8, msg=lambda m, s=settings: f"{s}: {m}")
        reached |= {(settings["loss_mode"], name) for name, value in own[2].items() if value}
    assert {mode for mode, name in reached if name == "actor/pg_clipfrac"} == OBJECTIVES.keys()
    capped = {mode for mode, name in reached if name == "actor/pg_clipfrac_lower"}
    assert capped == {"vanilla", "dppo_tv", "dppo_kl"}


@pytest.mark.parametrize("mode", OBJECTIVES)
def test_no_loss_reads_what_the_mask_hides(mode):
    policy_loss = PolicyLoss(GrpoConfig(loss_mode=mode), MismatchConfig(), 12)
    *sides, advantage, mask = batch = random_batch()
    junk = [side.detach().where(mask, torch.nan) for side in sides]
    junk[0].requires_grad_()
    with_junk = loss_in_micro_batches(policy_loss, (*junk, advantage, mask))
    assert_close(with_junk, loss_in_micro_batches(policy_loss, batch), rtol=0, atol=0)


def centered_gradients(logits, q, top_k, **settings):
    """Return the gradient on the logits for each token that could be drawn, with a reward of 1."""
    size = len(q)
    logits = logits.repeat(size, 1, 1).requires_grad_()
    logprobs = logits.log_softmax(-1)
    top = q.log().topk(top_k)
    own = logprobs[:, 0].diagonal()[:, None]
    drawn = q.log().clamp(min=-100)[:, None]
    policy_loss = PolicyLoss(GrpoConfig(), MismatchConfig(**settings), 1)
    candidates = logprobs[..., top.indices], top.values.expand(size, 1, -1)
    loss = policy_loss(
        *(own, drawn, drawn, torch.ones(size, 1), torch.ones(size, 1, dtype=torch.bool)),
        top_logprobs=candidates if policy_loss.mismatch.centers_scores else None,
    )
    return torch.autograd.grad(loss.total, logits)[0][:, 0]


WEIGHTS = [
    ({"handling": ["score_centering"]}, torch.ones_like),
    ({"handling": ["score_centering", "tis"]}, lambda r: r.clamp(max=2)),
    (
        {"handling": ["score_centering", "tis"], "rollout_is_threshold": "0.5_5.0"},
        lambda r: r * ((r >= 0.5) & (r <= 5)),
    ),
]


@given(st.integers(0, 2**32), st.sampled_from(WEIGHTS), st.integers(1, 12), st.booleans())
def test_a_constant_reward_has_no_expected_gradient(seed, weights, top_k, is_truncated):
    """Where the engine's tail is a multiple of the policy's, the top K give the dense result."""
    settings, weigh = weights
    torch.manual_seed(seed)
    logits = torch.randn(12, dtype=torch.float64).sort(descending=True).values
    p = logits.softmax(0)
    q = p * torch.cat([1 + 4 * torch.rand(top_k), torch.full([12 - top_k], 1.0)])
    if is_truncated:  # so some of the K slots hold no token
        q[max(1, top_k - 2) :] = 0
    q /= q.sum()
    ours = centered_gradients(logits, q, top_k, **settings)
    weighted_scores = weigh(p / q.clamp(min=1e-30))[:, None] * (torch.eye(12) - p)
    dense = -(weighted_scores - q @ weighted_scores)
    assert_close(ours[q > 0], dense[q > 0], rtol=0, atol=1e-4)
    assert (q @ ours).abs().max() < 1e-4


def test_without_centering_a_constant_reward_draws_the_policy_to_the_engine():
    logits, q = torch.zeros(4, dtype=torch.float64), torch.tensor([0.4, 0.3, 0.2, 0.1]).double()
    plain = {"handling": "none", "bypass": True, "loss_type": "reinforce"}
    assert_close(q @ centered_gradients(logits, q, 4, **plain), 0.25 - q)


def test_a_run_takes_a_loss_mode_with_its_own_defaults(train):
    rows = train("steps=1", "eval.every=0", "grpo.loss_mode=gspo", "grpo.mini_batches=2")
    grpo = json.loads(Path("out/run.json").read_text())["config"]["grpo"]
    assert [grpo[key] for key in sorted(VERL_KEYS)] == [
        3,
        4e-4,
        3e-4,
        "seq-mean-token-mean",
        "gspo",
    ]
    assert rows[-1]["actor/pg_clipfrac"] > 0


def test_a_run_centers_its_scores(train):
    """Untruncated importance weights leave no drift, so centering then changes nothing."""
    coarse = ["rollout.format=nvfp4", "rollout.keep=down_proj", "optimizer.grad_clip=1e9"]
    coarse += ["mismatch.rollout_is_threshold=1e9"]
    tis, _ = first_gradient(train, *coarse)
    both, _ = first_gradient(train, *coarse, "mismatch.handling=['tis', 'score_centering']")
    plain, _ = first_gradient(train, *coarse, "mismatch.handling=none")
    centered, row = first_gradient(train, *coarse, "mismatch.handling=score_centering")
    assert distance(both, tis) < 1e-4
    assert 1e-3 < distance(centered, plain) < 0.2
    assert row["rollout_corr/k3_kl"] > 0


def test_a_server_gives_the_top_logprobs_or_names_its_limit(train, saved):
    settings = "steps=1", "eval.every=0", "mismatch.handling=score_centering"
    (local,) = train(*settings, "mismatch.top_logprobs=8")
    with served(Engine(saved("granitemoe"), "fp8_block")) as url:
        settings = *settings, f"rollout.url={url}"
        (remote,) = train(*settings, "mismatch.top_logprobs=8", out="served")
        assert "at most 20, not 128" in train(*settings, out="refused", fails=True)
    assert remote["actor/grad_norm"] == local["actor/grad_norm"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["grpo.loss_mode=gpso"], "'gspo'"),
        (["grpo.clip_ratio_low=10"], "clip_ratio_low must be less than 1"),
        (["grpo.loss_mode=cispo", "mismatch.handling=score_centering"], "losses of their own"),
        (["mismatch.handling=['score_centering', 'rejection']"], "that token alone"),
        (
            ["mismatch.handling=['score_centering', 'tis']", "mismatch.rollout_is=sequence"],
            "that token alone",
        ),
    ],
)
def test_losses_that_do_not_combine_are_refused(train, overrides, message):
    assert message in train(*overrides, fails=True)
