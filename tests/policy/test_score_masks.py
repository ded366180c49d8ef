"""`lowroll.score` on rollouts of several turns, whose mask hides the messages between them."""

import copy
import pickle
from dataclasses import replace

import lora
import pytest
import torch
from torch.testing import assert_close

from lowroll import Engine, correct, make_exact, mismatch, score
from lowroll.model import InferenceModel
from lowroll.policy.exact import forward
from lowroll.policy.scoring import score_candidates
from lowroll.rollout import turn_spans

import tiny
from checks import assert_exact, assert_gradients_match, gradients
from turns import joined_turns

CONVERSATIONS = [
    ([5, 6, 7], [list(range(40, 60)), [9]]),
    (list(range(20, 39)), [[1, 2, 3]]),
    ([5, 6, 7], []),
]


def sample(engine, **settings):
    """Return an episode for each conversation, and all their turns as rollouts of their own."""
    settings = {"max_tokens": 4, "temperature": 0.8, "top_k": 50} | settings
    pairs = [joined_turns(engine, *each, **settings) for each in CONVERSATIONS]
    return [episode for episode, _ in pairs], [turn for _, turns in pairs for turn in turns]


def summed_gradients(policy, rollouts, **options):
    policy.zero_grad()
    torch.cat(score(policy, rollouts, **options)).sum().backward()
    return {name: p.grad for name, p in policy.named_parameters() if p.grad is not None}


@pytest.fixture(scope="module")
def hf_model():
    return tiny.model("granitemoe")


@pytest.fixture(scope="module")
def engine(hf_model):
    return Engine(hf_model, "fp8")


@pytest.mark.parametrize("kind", ["plain", "replay", "exact", "lora"])
def test_an_episode_scores_as_its_turns_do(hf_model, engine, kind):
    episodes, turns = sample(engine)
    policy = copy.deepcopy(hf_model)
    if kind == "exact":
        assert_exact(policy := make_exact(policy, engine), episodes)
    elif kind == "lora":
        policy = lora.trained(engine)
    options = {"replay": kind == "replay"}
    scores = torch.cat(score(policy, episodes, **options))
    mask = torch.cat([episode.mask for episode in episodes])
    assert not scores[~mask].any()
    assert_close(scores[mask], torch.cat(score(policy, turns, **options)))
    ours = summed_gradients(policy, episodes, **options)
    assert_gradients_match(ours, summed_gradients(policy, turns, **options), 1e-4)


def test_metrics_and_corrections_take_the_masks_from_the_rollouts(hf_model, engine):
    episodes, _ = sample(engine)
    scores = score(hf_model, episodes)
    sides = [
        [rows[e.mask] for rows, e in zip(side, episodes, strict=True)]
        for side in (scores, [e.logprobs for e in episodes])
    ]
    assert mismatch(scores, episodes) == pytest.approx(mismatch(*sides))
    options = {"rollout_is": "token", "rollout_rs": "seq_mean_k3", "rollout_rs_threshold": 1.0}
    weights, kept, metrics = correct(scores, episodes, **options)
    assert metrics == pytest.approx(correct(*sides, **options)[2])
    for rows in (weights, kept):
        assert torch.cat(rows).bool().equal(torch.cat([episode.mask for episode in episodes]))


def test_no_logits_are_computed_where_nothing_was_sampled(hf_model, engine, monkeypatch):
    (episode, *_), _ = sample(engine)
    rows = []
    policy = copy.deepcopy(hf_model)
    policy.lm_head.register_forward_hook(lambda _, args, logits: rows.append(logits.shape[1]))
    score(policy, [episode])
    logits = InferenceModel.logits
    monkeypatch.setattr(InferenceModel, "logits", lambda m, x: rows.append(len(x)) or logits(m, x))
    policy = make_exact(copy.deepcopy(hf_model), engine)
    score(policy, [episode])
    assert rows == [int(episode.mask.sum())] * 2


@pytest.mark.parametrize("is_exact", [False, True])
def test_a_rollout_with_nothing_sampled_scores_zero_and_moves_no_weight(hf_model, engine, is_exact):
    (episode, *_), _ = sample(engine)
    hidden = replace(episode, mask=torch.zeros_like(episode.mask))
    policy = make_exact(copy.deepcopy(hf_model), engine) if is_exact else copy.deepcopy(hf_model)
    assert score(policy, [hidden])[0].tolist() == [0] * len(hidden.token_ids)
    assert not any(gradient.any() for gradient in gradients(policy, [hidden]).values())


def test_a_rollout_pickled_before_there_were_masks_still_scores(hf_model, engine):
    (rollout,) = engine.generate([[5, 6, 7]], max_tokens=4)
    old = copy.deepcopy(rollout)
    for name in ("mask", "messages", "top_token_ids", "top_logprobs", "suppressed_ids"):
        del vars(old)[name]
    for name in ("stop_token_ids", "include_stop_str_in_output", "min_tokens", "top_logprobs"):
        del vars(old.sampling)[name]
    assert_exact(make_exact(copy.deepcopy(hf_model), engine), [pickle.loads(pickle.dumps(old))])


@pytest.mark.parametrize("is_exact", [False, True])
def test_min_tokens_holds_at_the_start_of_each_turn(hf_model, is_exact, monkeypatch):
    engine = Engine(hf_model, kv_format="fp32")
    monkeypatch.setattr(forward, "_HOST_LOGITS", 5 * tiny.VOCABULARY)  # so turns straddle chunks
    episodes = [
        episode
        for stops in (range(0, 200, 2), range(1, 200, 2))
        for episode in sample(engine, min_tokens=2, stop_token_ids=stops, top_k=0)[0]
    ]
    unaware = [replace(episode, suppressed_ids=()) for episode in episodes]
    policy = copy.deepcopy(hf_model)
    if is_exact:
        assert_exact(policy := make_exact(policy, engine), episodes)
    for episode, ours, without in zip(
        episodes, score(policy, episodes), score(policy, unaware), strict=True
    ):
        early = [position for turn in turn_spans(episode) for position in turn[:2]]
        assert (ours > without + 0.1).nonzero()[:, 0].tolist() == early
        assert_close(ours, episode.logprobs, rtol=0, atol=1e-4)
    assert all(gradient.isfinite().all() for gradient in gradients(policy, episodes).values())


@pytest.mark.parametrize("top_k", [0, 5, 20])
def test_the_engines_likeliest_tokens_are_scored_too(hf_model, top_k):
    engine = Engine(hf_model, kv_format="fp32")
    episodes, _ = sample(engine, top_k=top_k, top_logprobs=8)
    exact = make_exact(copy.deepcopy(hf_model), engine)
    found = []
    for policy in (exact, copy.deepcopy(hf_model)):
        scores = torch.cat(score_candidates(policy, episodes, with_top=True))
        (scores * torch.arange(scores.numel()).cos().view_as(scores)).sum().backward()
        found.append({name: parameter.grad for name, parameter in policy.named_parameters()})
        top = torch.cat([episode.top_logprobs for episode in episodes])
        tolerance = 0 if policy is exact else 1e-4
        assert_close(scores[:, 1:][top.isfinite()], top[top.isfinite()], rtol=0, atol=tolerance)
    assert_gradients_match(*found, 3e-4)

    exact.lm_head.weight.data.neg_()  # Its top-k now cuts all of them off.
    assert torch.cat(score_candidates(exact, episodes, with_top=True)).isfinite().all()
