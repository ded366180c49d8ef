"""`lowroll.score` on a policy that is not exact."""

import pytest
import torch
from torch.testing import assert_close

import lowroll
from lowroll import Engine, LowrollError, Rollout, Sampling

import simulation
import tiny

PROMPTS = [list(range(n, 2 * n)) for n in (1, 30, 9, 120)]


def three_tokens():
    """Build a model that gives tokens 0, 1 and 2 the probabilities 0.5, 0.3 and 0.2."""
    hf_model = tiny.model("llama", vocab_size=3, eos_token_id=None)
    for parameter in hf_model.parameters():
        parameter.data.zero_()
    hf_model.model.embed_tokens.weight.data.fill_(1)
    hf_model.model.norm.weight.data.fill_(1)
    # BF16 holds each logit as the sum of two weights.
    logits = torch.tensor([0.5, 0.3, 0.2]).log()
    coarse = logits.bfloat16().float()
    hf_model.lm_head.weight.data[:, :2] = torch.stack([coarse, logits - coarse], dim=1)
    return hf_model


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0}, {"temperature": 0.6, "top_k": 40, "top_p": 0.9}], ids=str
)
def test_the_trainer_reproduces_the_distribution_sampled_from(saved, settings):
    rollouts = Engine(saved("granitemoe")).generate(PROMPTS, n=6, max_tokens=12, **settings)
    scores = lowroll.score(simulation.with_bf16_cache(tiny.model("granitemoe")), rollouts)
    for ours, rollout in zip(scores, rollouts, strict=True):
        assert_close(ours, rollout.logprobs, rtol=0, atol=1e-3)


def test_engine_and_trainer_both_renormalize_after_top_k():
    hf_model = three_tokens()
    rollouts = Engine(hf_model).generate([[0]], n=12, max_tokens=1, top_k=2)
    expected = torch.tensor([[0.625, 0.375][r.token_ids[0]] for r in rollouts])
    assert len(expected.unique()) == 2
    for logprobs in ([r.logprobs for r in rollouts], lowroll.score(hf_model, rollouts)):
        assert_close(torch.cat(logprobs).exp(), expected, rtol=1e-4, atol=0)


def test_a_token_that_the_trainer_would_cut_off_stays_finite():
    rollout = Rollout(
        prompt_ids=[0], token_ids=[2], logprobs=torch.zeros(1), sampling=Sampling(top_k=1)
    )
    (logprobs,) = lowroll.score(three_tokens(), [rollout])
    assert logprobs.exp().item() == pytest.approx(0.2 / 0.7, rel=1e-4)


def test_scores_are_fp32_and_reach_every_parameter(saved):
    rollouts = Engine(saved("granitemoe"), "fp8").generate(PROMPTS[:2], max_tokens=4, top_p=0.9)
    policy = tiny.model("granitemoe").bfloat16()
    scores = torch.cat(lowroll.score(policy, rollouts))
    assert scores.dtype == torch.float32
    scores.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in policy.parameters())


def test_bad_input():
    with pytest.raises(LowrollError, match="must be a transformers model, not str"):
        lowroll.score("a/name", [])
    with pytest.raises(LowrollError, match="list of Rollout objects"):
        lowroll.score(three_tokens(), [[1, 2]])
    out_of_range = Rollout(prompt_ids=[0], token_ids=[7], logprobs=torch.zeros(1))
    with pytest.raises(LowrollError, match="sample of rollout 0 holds 7"):
        lowroll.score(three_tokens(), [out_of_range])
