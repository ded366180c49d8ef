"""Generating: numerics against transformers, batch invariance, sampling and refusals."""

import math

import pytest
import torch
from torch.testing import assert_close

from lowroll import Engine, LowrollError

import scripted
import simulation
import tiny
from checks import same_rollouts

PROMPTS = [[(7 * i + 3 * n) % 250 for i in range(n)] for n in (45, 1, 17, 32, 70)]


@pytest.fixture(scope="module")
def engine(saved):
    return Engine(saved("granitemoe"), "fp8_block")


def sample(engine, prompts=PROMPTS, **options):
    return engine.generate(prompts, **{"n": 2, "max_tokens": 20, "ignore_eos": True, **options})


@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_bf16_is_the_hf_model_with_a_bf16_cache(saved, model_type):
    rollouts = sample(Engine(saved(model_type), "bf16"))
    gaps = simulation.gaps(simulation.with_bf16_cache(tiny.model(model_type)), rollouts)
    assert gaps.median() < 2e-5
    assert gaps.max() < 2e-3  # a key within an fp32 rounding of a tie rounds the other way


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "llama"])
@pytest.mark.parametrize("activations", ["none", "dynamic"])
def test_fp8_is_the_simulated_model(saved, model_type, activations):
    prompts = [[token, token + 1] for token in range(0, 200, 5)]
    engine = Engine(saved(model_type), "fp8", activations=activations)
    rollouts = sample(engine, prompts, n=1, max_tokens=3)
    hf_model = simulation.with_bf16_cache(tiny.model(model_type))
    assert simulation.gaps(hf_model, rollouts).median() > 5e-3
    simulation.quantize_weights(hf_model)
    if activations == "dynamic":
        assert simulation.gaps(hf_model, rollouts).median() > 5e-3
        simulation.quantize_activations(hf_model)
    assert simulation.gaps(hf_model, rollouts).quantile(0.8) < 2e-5


def test_the_router_is_quantized_only_on_request(saved):
    engine = Engine(saved("granitemoe"), "fp8", activations="none", quantize_router=True)
    rollouts = sample(engine)
    kept, quantized = (
        simulation.quantize_weights(simulation.with_bf16_cache(tiny.model("granitemoe")), router=r)
        for r in (False, True)
    )
    assert simulation.gaps(quantized, rollouts).median() < 2e-5
    assert simulation.gaps(kept, rollouts).median() > 5e-4


def test_fused_gate_and_up_share_no_block():
    hf_model = tiny.model("granitemoe", intermediate_size=192)
    for layer in hf_model.model.layers:
        layer.block_sparse_moe.experts.gate_up_proj.data[:, 192:] *= 128
    engine = Engine(hf_model, "fp8", activations="none")
    (entry, _) = (e for e in engine.plan.entries if e.name.endswith("gate_up_proj"))
    assert entry.bytes_after == 6 * (384 * 144 + 4 * 4 * 2)  # 4 rows of scales, not 3
    simulated = simulation.quantize_weights(simulation.with_bf16_cache(hf_model))
    assert simulation.gaps(simulated, sample(engine)).median() < 2e-5


def test_the_reference_backend_agrees(saved):
    engines = (
        Engine(saved("qwen3_moe"), "fp8", activations="none", backend=backend)
        for backend in ("cpu", "reference")
    )
    ours, reference = (sample(engine, PROMPTS[1:3], max_tokens=4) for engine in engines)
    for a, b in zip(ours, reference, strict=True):
        assert (a.token_ids, a.experts.tolist()) == (b.token_ids, b.experts.tolist())
        assert_close(a.logprobs, b.logprobs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "qwen2"])
class TestBatchInvariance:
    @pytest.fixture
    def run(self, saved, model_type, format):
        def run(prompts=PROMPTS, n=3, **options):
            engine = Engine(saved(model_type), format, **options)
            return sample(engine, prompts, n=n, top_k=50, top_p=0.95, temperature=0.9), engine

        return run

    def test_alone_and_in_a_batch(self, run):
        together, _ = run()
        assert same_rollouts(run(max_sequences=1)[0], together)
        assert same_rollouts(run(PROMPTS[:1], n=1)[0], together[:1])

    def test_with_chunked_prefill(self, run):
        whole, _ = run()
        assert same_rollouts(run(max_batch_tokens=7)[0], whole)

    def test_after_preemption(self, run):
        rollouts, engine = run(kv_cache_tokens=112)
        assert engine.stats.preemptions > 0
        assert same_rollouts(rollouts, run()[0])

    def test_on_one_two_and_three_threads(self, run):
        results = []
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(run()[0])
        assert same_rollouts(results[0], results[1])
        assert same_rollouts(results[0], results[2])

    def test_in_prefill_and_in_decode(self, run):
        rollouts, engine = run()
        for rollout, (logprobs, _) in zip(rollouts, engine.evaluate(rollouts), strict=True):
            assert torch.equal(logprobs[range(20), rollout.token_ids], rollout.logprobs)


def test_a_prompt_is_prefilled_once_for_its_samples(saved):
    engine = Engine(saved("llama"))
    sample(engine, PROMPTS[:1], n=8, max_tokens=5)
    assert engine.stats.computed_tokens == 45 + 8 * 4


def test_a_cached_prefix_gives_the_same_rollouts_and_experts(saved):
    engine = Engine(saved("granitemoe"), "fp8")
    first = sample(engine, PROMPTS[4:])
    assert engine.stats.cached_tokens == 0
    assert same_rollouts(sample(engine, PROMPTS[4:]), first)
    assert engine.stats.cached_tokens == 64


def test_experts_are_those_of_the_hf_router(saved):
    (rollout,) = sample(Engine(saved("qwen3_moe")), PROMPTS[:1], n=1)
    hf_model = simulation.with_bf16_cache(tiny.model("qwen3_moe"))
    logits = hf_model(torch.tensor([rollout.fed_ids]), output_router_logits=True).router_logits
    assert rollout.experts.shape == (45 + 19, 2, 2)
    assert rollout.experts.tolist() == torch.stack(logits, 1).topk(2).indices.tolist()


def test_a_dense_model_has_no_experts(saved):
    assert sample(Engine(saved("llama")))[0].experts is None


def test_a_sample_follows_from_its_seed_and_its_two_indices(engine):
    def tokens(**options):
        return [tuple(r.token_ids) for r in sample(engine, [[1, 2], [1, 2]], **options)]

    assert len(set(tokens())) == 4
    assert tokens(seed=5) == tokens(seed=5) != tokens(seed=6)
    assert tokens(n=3)[3:5] == tokens()[2:]
    assert tokens(seed=None) != tokens(seed=None)


def test_samples_follow_their_logprobs(engine):
    rollouts = sample(engine, [[1, 2]], n=4000, max_tokens=1, top_k=4, temperature=0.3)
    probability = {r.token_ids[0]: math.exp(r.logprobs[0]) for r in rollouts}
    assert sum(probability.values()) == pytest.approx(1, abs=1e-6)
    for token, p in probability.items():
        share = sum(r.token_ids == [token] for r in rollouts) / 4000
        assert abs(share - p) < 4 * math.sqrt(p * (1 - p) / 4000)


def test_greedy_takes_the_best_token_and_reports_its_own_logprob(engine):
    (rollout,) = sample(engine, PROMPTS[:1], n=1, temperature=0)
    ((logprobs, _),) = engine.evaluate([rollout])
    assert rollout.token_ids == logprobs.argmax(-1).tolist()
    assert torch.equal(rollout.logprobs, logprobs.amax(-1))
    assert (rollout.logprobs < 0).all()


def test_text_chat_and_ids_are_the_same_prompt(engine):
    text = "<|turn|>user: héllo<|end|><|turn|>assistant: "
    ids = engine.tokenizer.encode(text)
    prompts = [text, [{"role": "user", "content": "héllo"}], ids, torch.tensor(ids)]
    assert [r.prompt_ids for r in sample(engine, prompts, n=1)] == [ids] * 4


def test_no_prompts_give_no_rollouts(engine):
    assert engine.generate([]) == []


def scripted_engine(script):
    """Build an engine that, after each token of the script, says the next."""
    return Engine(scripted.model(script), tokenizer=tiny.tokenizer())


def test_a_sample_ends_at_its_end_token_unless_told_to_go_on():
    engine = scripted_engine([10, 11, tiny.END, 12, 13])
    (ended,) = engine.generate([[10]], max_tokens=4)
    assert (ended.token_ids, ended.finish_reason, ended.text) == ([11, tiny.END], "stop", ",")
    (on,) = engine.generate([[10]], max_tokens=4, ignore_eos=True)
    assert (on.token_ids, on.finish_reason) == ([11, tiny.END, 12, 13], "length")


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [("é!", "xy", 5), (["z", "y"], "x", 2), ("<|turn|>", "xyé!", 6), ("q", "xyé!z", 7)],
)
def test_stop_strings_span_tokens_and_leave_the_text(stop, text, count):
    script = tiny.tokenizer().encode("wxyé!<|turn|>z")
    (rollout,) = scripted_engine(script).generate([script[:1]], max_tokens=7, stop=stop)
    assert (rollout.text, rollout.token_ids) == (text, script[1 : count + 1])
    assert len(rollout.logprobs) == count
    assert rollout.finish_reason == ("stop" if count < 7 else "length")


def test_sampled_tokens_are_never_merged():
    a, b = map(tiny.tokenizer().convert_tokens_to_ids, "ab")
    (rollout,) = scripted_engine([10, a, b]).generate([[10]], max_tokens=2)
    assert tiny.tokenizer().encode(rollout.text) == [tiny.MERGED]
    assert (rollout.token_ids, len(rollout.logprobs)) == ([a, b], 2)


def test_progress_adds_up_even_when_samples_end_early():
    steps = []
    scripted_engine([10, 11, tiny.END]).generate([[10]], n=3, max_tokens=9, progress=steps.append)
    assert steps == [3, 24]


def test_an_engine_still_works_after_an_interrupted_call(saved):
    def interrupt(_):
        raise KeyboardInterrupt

    engine = Engine(saved("granitemoe"), max_batch_tokens=40)
    with pytest.raises(KeyboardInterrupt):
        sample(engine, progress=interrupt)
    assert same_rollouts(sample(engine), sample(Engine(saved("granitemoe"))))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", ""], {}, "Prompt 1 is empty"),
        ([[]], {}, "Prompt 0 is empty"),
        ([[{"role": "user", "content": " "}]], {}, "none of its messages has any content"),
        ([[{"content": "hi"}]], {}, "without a role"),
        ([[1] * 500], {}, "too long: its 500 tokens and 64 new ones exceed.*512"),
        (["x" * 10**6], {}, "too long: 1,000,000 characters"),
        (["\ud800"], {}, "not valid Unicode"),
        ([[1, tiny.VOCABULARY]], {}, "holds 259.*0 to 258"),
        ([[1.5]], {}, "holds 1.5"),
        ([1, 2, 3], {}, "Prompt 0 is of type int"),
        (["a"], {"n": 0}, "n must be at least 1"),
        (["a"], {"max_tokens": 0}, "max_tokens must be at least 1"),
        (["a"], {"temperature": -1}, "temperature must be"),
        (["a"], {"temperature": math.nan}, "temperature must be"),
        (["a"], {"top_p": 0}, "top_p must be above 0"),
        (["a"], {"top_k": -1}, "0 keeps every token"),
        (["a"], {"seed": -1}, "seed must be at least 0"),
        (["a"], {"stop": [""]}, "A stop must be a string"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(engine, prompts, options, message):
    before = engine.stats.computed_tokens
    with pytest.raises(LowrollError, match=message):
        engine.generate(prompts, **options)
    assert engine.stats.computed_tokens == before


def test_a_sequence_longer_than_the_cache_is_refused(saved):
    with pytest.raises(LowrollError, match="takes 65 tokens, and the KV cache holds 64"):
        sample(Engine(saved("llama"), kv_cache_tokens=64))
