"""vLLM's routes and parameters for clients that work with token ids."""

import base64
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lowroll
from lowroll import Engine
from lowroll.engine import core_of
from lowroll.remote.lowroll_server import decode_experts
from lowroll.rollout import make_sampling
from lowroll.server.detokenizer import IncrementalDetokenizer
from lowroll.server.protocol import CompletionRequest

import scripted
import tiny
from chats import ASKED, BEGUN
from serving import chunks_of, eventually, served

GENERATE = "/inference/v1/generate"
PROMPT = list(range(60, 100))
ADD = {"type": "function", "function": {"name": "add"}}


@pytest.fixture(scope="module")
def engine(saved):
    return Engine(saved("granitemoe"), "fp8")


@pytest.fixture(scope="module")
def http(engine):
    with (
        served(engine, routed_experts=True) as url,
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        yield client


def generate(http, params, **body):
    return chunks_of(http, GENERATE, {"token_ids": PROMPT, "sampling_params": params, **body})


@pytest.mark.parametrize("stream", [False, True])
def test_generate_has_the_engines_tokens_logprobs_and_experts(http, engine, stream):
    settings = {"n": 3, "max_tokens": 12, "seed": 4, "top_p": 0.9, "min_tokens": 3}
    settings["stop_token_ids"] = list(range(100))
    expected = engine.generate([PROMPT], **settings, top_logprobs=4)
    params = settings | {"logprobs": 4, "routed_experts_prompt_start": 7}
    chunks = generate(http, params, stream=stream, return_token_ids=True, request_id="x")
    assert [chunk.get("prompt_token_ids") for chunk in chunks[:2]] in ([PROMPT], [PROMPT, None])
    assert {chunk["request_id"] for chunk in chunks} == {"generate-tokens-x"}
    for index, rollout in enumerate(expected):
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == index]
        ids, last = rollout.token_ids, parts[-1]
        assert [token for part in parts for token in part["token_ids"]] == ids
        assert (last["finish_reason"], last["stop_reason"]) == ("stop", ids[-1])
        assert last["weight_versions"] == [{"version": "0", "start": 0, "end": len(ids)}]
        assert torch.equal(decode_experts(last["routed_experts"]), rollout.experts[7:])
        entries = [entry for part in parts for entry in part["logprobs"]["content"]]
        assert [entry["logprob"] for entry in entries] == rollout.logprobs.tolist()
        for entry, token, top in zip(entries, ids, rollout.top_token_ids.tolist(), strict=True):
            assert (entry["token"], entry["token_id"]) == (f"token_id:{token}", token)
            shown = [token, *(each for each in top if each != token)][:4]
            ranks = [top.index(each) + 1 if each in top else None for each in shown]
            assert [each["token_id"] for each in entry["top_logprobs"]] == shown
            assert [each["rank"] for each in entry["top_logprobs"]] == ranks


@pytest.mark.parametrize(
    "defaults",
    [
        {"min_tokens": 1, "include_stop_str_in_output": True, "top_k": -1, "stop": None},
        {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "skip_special_tokens": False},
        {"repetition_penalty": 1.0, "top_k": 0, "min_p": 0.0, "output_kind": 2},
    ],
    ids=["SkyRL", "prime-rl", "TRL"],
)
def test_what_rl_frameworks_send_unasked_is_taken(http, defaults):
    (reply,) = generate(http, defaults | {"max_tokens": 1}, features=None)
    assert len(reply["choices"][0]["token_ids"]) == 1


def test_raw_routed_experts_are_bytes_with_a_shape_and_a_start(http, engine):
    params = {"max_tokens": 3, "seed": 0, "routed_experts_prompt_start": 7}
    expected = decode_experts(generate(http, params)[0]["choices"][0]["routed_experts"])
    with (
        served(engine, routed_experts=True, raw_experts=True) as url,
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as other,
    ):
        given = generate(other, params)[0]["choices"][0]["routed_experts"]
    assert (given["start"], given["dtype"]) == (7, "uint8")
    experts = np.frombuffer(base64.b64decode(given["data"]), np.uint8).reshape(given["shape"])
    assert experts.tolist() == expected.tolist()


def test_a_lower_priority_leaves_the_queue_sooner(monkeypatch):
    engine = Engine(tiny.model("llama", num_hidden_layers=1), max_sequences=1)
    core = core_of(engine)
    run, started = core.runner.run, []

    def record(chunks):
        started.extend(chunk.sequence.ids[0] for chunk in chunks)
        return run(chunks)

    monkeypatch.setattr(core.runner, "run", record)
    with (
        served(engine) as url,
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as http,
        ThreadPoolExecutor(3) as pool,
    ):
        http.post("/pause")
        for token, priority in enumerate((5, None, -1)):
            pool.submit(generate, http, {"max_tokens": 1}, token_ids=[token], priority=priority)
            eventually(lambda count=token + 1: len(core._held) == count)
        http.post("/resume")
    assert started == [2, 1, 0]


def test_generate_gives_text_if_asked_and_fills_the_context_by_default(http, engine):
    settings = {"seed": 1, "ignore_eos": True}
    (expected,) = engine.generate([PROMPT * 12], max_tokens=32, **settings)
    (reply,) = generate(http, settings, token_ids=PROMPT * 12, output_mode="text")
    (choice,) = reply["choices"]
    assert (choice["text"], choice["token_ids"]) == (expected.text, expected.token_ids)
    assert reply["usage"]["total_tokens"] == 512
    stop = expected.text.strip("\ufffd")[0]
    (reply,) = generate(http, settings | {"stop": stop}, token_ids=PROMPT * 12)
    assert (reply["choices"][0]["stop_reason"], "text" in reply["choices"][0]) == (stop, False)


@pytest.fixture(scope="module")
def speller():
    """An engine that says 'abc<|turn|>d' over and over."""
    tokenizer = tiny.tokenizer()
    script = tokenizer.convert_tokens_to_ids(["a", "b", "c", "<|turn|>", "d", "a"])
    return core_of(Engine(scripted.model(script), tokenizer=tokenizer))


@given(
    stop=st.lists(st.sampled_from(["b", "bc", "cd", "dab", "<|turn|>", "x"]), max_size=2),
    stop_token_ids=st.lists(st.sampled_from([66, 257, 5]), max_size=1),
    min_tokens=st.integers(0, 9),
    include_stop_str_in_output=st.booleans(),
    skip_special_tokens=st.booleans(),
)
def test_deltas_taken_after_every_step_add_up_to_the_text(speller, **settings):
    """Over HTTP, a fast engine would finish before the first delta is taken."""
    sampling = make_sampling(max_tokens=14, temperature=0, seed=0, **settings)
    request = speller.processor.generation_request(["d"], 1, sampling)
    (sample,) = request.samples
    detokenizer = IncrementalDetokenizer(sample, CompletionRequest(prompt="d"), speller.text)
    deltas = []
    for _ in speller.steps(request):
        rollout, sample.rollout = sample.rollout, None  # as between a last token and its rollout
        deltas.append(detokenizer.next_delta())
        sample.rollout = rollout
    deltas = [*filter(None, deltas), detokenizer.next_delta()]
    assert "".join(delta.text for delta in deltas) == sample.rollout.text
    assert [token for delta in deltas for token in delta.sampled_ids] == sample.rollout.token_ids


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", GENERATE])
def test_prompt_logprobs_have_the_prompts_token_and_the_top_ones_by_rank(http, engine, route):
    ids = engine.generate([ASKED])[0].prompt_ids  # a cached prefix must not leave a gap
    params = {"prompt_logprobs": 2, "max_tokens": 1, "n": 2}
    body = {
        "/v1/completions": {"prompt": ids, **params, "echo": True, "logprobs": 5},
        "/v1/chat/completions": {"messages": ASKED, **params},
        GENERATE: {"token_ids": ids, "sampling_params": params},
    }[route]
    (reply,) = chunks_of(http, route, body)
    first, *positions = (reply["choices"][1] if "prompt" in body else reply)["prompt_logprobs"]
    rollout = lowroll.Rollout(prompt_ids=ids[:1], token_ids=ids[1:], logprobs=torch.empty(0))
    ((full, _),) = engine.evaluate([rollout])
    assert first is None
    for position, token, row in zip(positions, ids[1:], full, strict=True):
        order = row.argsort(descending=True).tolist()
        expected = {str(t): (row[t].item(), order.index(t) + 1) for t in (token, *order[:2])}
        assert {id: (each["logprob"], each["rank"]) for id, each in position.items()} == expected


def test_a_cached_prefix_is_shared_only_under_the_same_salt(http, engine):
    def cached(salt):
        before = engine.stats.cached_tokens
        generate(http, {"max_tokens": 1}, cache_salt=salt)
        return engine.stats.cached_tokens > before

    assert [cached(salt) for salt in ("a", "b", "a")] == [False, False, True]


def test_tokenize_takes_vllms_options_and_detokenize_undoes_it():
    tokenizer = scripted.llama_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<x>{% endif %}"
    engine = Engine(tiny.model("llama", vocab_size=len(tokenizer)), tokenizer=tokenizer)
    with served(engine) as url, httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:

        def round_trip(**body):
            (reply,) = chunks_of(http, "/tokenize", body | {"return_token_strs": True})
            assert reply["token_strs"] == tokenizer.convert_ids_to_tokens(reply["tokens"])
            return chunks_of(http, "/detokenize", {"tokens": reply["tokens"]})[0]["prompt"]

        assert round_trip(prompt="a b") == "<s> a b"
        assert round_trip(prompt="a é", add_special_tokens=False) == "a é"
        assert round_trip(messages=ASKED).endswith("?<x>")
        assert round_trip(messages=BEGUN, add_generation_prompt=False).endswith("It is")
        assert chunks_of(http, "/detokenize", {"tokens": []}) == [{"prompt": ""}]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (GENERATE, {"sampling_params": {"min_p": 0.1}}, "sampling_params.min_p is not supported"),
        (GENERATE, {"sampling_params": {"n": 0}}, "sampling_params.n: "),
        (GENERATE, {"sampling_params": {"logprobs": 21}}, "logprobs must be at most 20"),
        (GENERATE, {"sampling_params": {"prompt_logprobs": 21}}, "prompt_logprobs must be at most"),
        (GENERATE, {"sampling_params": {"prompt_logprobs": 0}, "stream": True}, "be streamed"),
        (GENERATE, {"sampling_params": {"stop_token_ids": [999]}}, "stop_token_ids holds 999"),
        (GENERATE, {"sampling_params": {"min_tokens": 3, "max_tokens": 2}}, "min_tokens must be"),
        (GENERATE, {"sampling_params": {"routed_experts_prompt_start": 40}}, "past the prompt"),
        (GENERATE, {"sampling_params": {"detokenize": False}, "output_mode": "text"}, "needs deto"),
        (GENERATE, {"features": {"mm_hashes": {}}}, "features is not supported"),
        (GENERATE, {"cache_salt": "x" * 1025}, "at most 1024"),
        (GENERATE, {"token_ids": []}, "token_ids is empty"),
        (GENERATE, {"token_ids": ASKED}, "valid integer"),
        (GENERATE, {"token_ids": [1] * 80_000}, "its 80,000 tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens holds -1"),
        ("/detokenize", {"tokens": [1] * 80_000}, "its 80,000 tokens"),
        ("/tokenize", {"messages": ASKED, "add_special_tokens": True}, "is for a prompt"),
        ("/v1/chat/completions", {"messages": ASKED, "tools": [ADD]}, "does not show tools"),
        (
            "/v1/completions",
            {"prompt": [1] * 200, "n": 1024, "prompt_logprobs": 20},
            "the limit is 4,194,304",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(http, route, body, message):
    usual = {"token_ids": PROMPT, "sampling_params": {}} if route == GENERATE else {}
    response = http.post(route, json=usual | body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
