"""Stop tokens, `min_tokens` and the top logprobs, against transformers' own processors."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

from lowroll import Engine, LowrollError
from lowroll.engine import core_of
from lowroll.rollout import Sampling

import tiny

EOS = 5
STOPS = list(range(10, 90))
PROMPTS = [[1, 2, 3], [4] * 20]


@pytest.fixture(scope="module")
def engine():
    return Engine(tiny.model("granitemoe", eos_token_id=EOS))


@pytest.mark.parametrize("top_k", [0, 4])
def test_min_tokens_shows_in_the_logprobs_as_transformers_defines_it(engine, top_k):
    settings = {"stop_token_ids": STOPS, "min_tokens": 3, "temperature": 0.7, "top_k": top_k}
    rollouts = engine.generate(PROMPTS, n=4, max_tokens=12, **settings)
    assert any(rollout.token_ids[-1] in STOPS for rollout in rollouts)
    for rollout in rollouts:
        assert rollout.suppressed_ids == (EOS, *STOPS)
        assert len(rollout.token_ids) > 3
        assert not set(rollout.token_ids[:-1]) & {EOS, *STOPS}
        (logits, _), (own, _) = engine.evaluate([replace(rollout, sampling=Sampling()), rollout])
        processors = hf.LogitsProcessorList(
            [
                hf.MinNewTokensLengthLogitsProcessor(0, 3, [EOS, *STOPS]),
                hf.TemperatureLogitsWarper(0.7),
                hf.TopKLogitsWarper(top_k or logits.shape[1]),
            ]
        )
        tokens = torch.tensor([rollout.token_ids])
        rows = [processors(tokens[:, :i], row[None]) for i, row in enumerate(logits)]
        torch.testing.assert_close(own, torch.cat(rows).log_softmax(1))
        assert torch.equal(own.gather(1, tokens.T)[:, 0], rollout.logprobs)


def test_greedy_decoding_takes_the_best_token_that_min_tokens_leaves(engine):
    (free,) = engine.generate(PROMPTS[:1], temperature=0, max_tokens=1, top_logprobs=2)
    best, second = free.top_token_ids[0].tolist()
    (held,) = engine.generate(PROMPTS[:1], temperature=0, min_tokens=1, stop_token_ids=[best])
    assert held.token_ids[0] == second


def test_evaluate_suppresses_the_stops_at_the_start_of_every_turn(engine):
    (rollout,) = engine.generate(PROMPTS[:1], max_tokens=8, min_tokens=2, ignore_eos=True)
    episode = replace(rollout, mask=torch.tensor([1, 1, 1, 0, 0, 1, 1, 1]))
    ((logprobs, _),) = engine.evaluate([episode])
    assert logprobs[:, EOS].isinf().tolist() == [1, 1, 0, 0, 0, 1, 1, 0]


def test_requests_with_other_stops_and_counts_share_a_step_unchanged(engine):
    core = core_of(engine)
    settings = [
        Sampling(max_tokens=6, min_tokens=6, stop_token_ids=tuple(STOPS), top_logprobs=3),
        Sampling(max_tokens=6, min_tokens=2, top_logprobs=5),
        Sampling(max_tokens=6),
    ]
    requests = [core.processor.generation_request(PROMPTS[:1], 1, each) for each in settings]
    for request in requests:
        core.submit(request)
    while not core.is_idle:
        core.step()
    for request, sampling in zip(requests, settings, strict=True):
        (alone,) = engine.generate(PROMPTS[:1], **sampling.document())
        for name in ("logprobs", "top_token_ids", "top_logprobs"):
            together = getattr(request.samples[0].result, name)
            torch.testing.assert_close(together, getattr(alone, name), rtol=0, atol=0)


@pytest.mark.parametrize(("count", "top_k"), [(3, 0), (6, 4), (4096, 0)])
def test_top_logprobs_are_the_best_of_the_sampled_distribution(engine, count, top_k):
    (rollout,) = engine.generate(PROMPTS[:1], max_tokens=5, top_k=top_k, top_logprobs=count)
    ((full, _),) = engine.evaluate([rollout])
    real = min(count, top_k or full.shape[1])
    assert rollout.top_token_ids.dtype == torch.int32
    assert rollout.top_token_ids.shape == rollout.top_logprobs.shape == (len(full), count)
    assert torch.equal(rollout.top_logprobs[:, :real], full.topk(real).values)
    assert torch.equal(rollout.top_token_ids[:, :real].long(), full.topk(real).indices)
    assert rollout.top_logprobs[:, real:].isneginf().all()


def test_stop_tokens_that_the_model_cannot_follow_are_refused(engine):
    size = core_of(engine).text.vocab_size
    with pytest.raises(LowrollError, match=f"stop_token_ids holds {size}"):
        engine.generate(PROMPTS, stop_token_ids=[size])
    small = Engine(tiny.model("llama", vocab_size=64))
    with pytest.raises(LowrollError, match="leaves none to sample"):
        small.generate(PROMPTS, stop_token_ids=range(64), min_tokens=1)
