"""The server, through the official OpenAI client, plain HTTP and `lowroll.connect`."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import lowroll
from lowroll import Engine, LowrollError

import serving
import tiny
from checks import same_rollouts
from serving import NAME, eventually

CHAT = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": [1], "n": 100, "max_tokens": 500, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(saved):
    return Engine(saved("granitemoe"), "fp8")


@pytest.fixture(scope="module")
def url(engine):
    with serving.served(
        engine, weight_updates=False, max_body_bytes=50_000, max_queued_seqs=150
    ) as url:
        yield url


def http_client(url, **options):
    return httpx2.Client(base_url=url, trust_env=False, timeout=60, **options)


@pytest.fixture(scope="module")
def http(url):
    with http_client(url) as client:
        yield client


@pytest.fixture(scope="module")
def client(url, http):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http)


def metrics(http):
    """Scrape /metrics into a dict, with underscores for the colons in the names."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {s.name.replace(":", "_"): s.value for family in families for s in family.samples}


def test_completions_match_the_engine(client, engine):
    settings = {"n": 2, "max_tokens": 9, "seed": 5, "temperature": 0.7, "top_p": 0.9}
    expected = engine.generate(["ab", "cd"], **settings)
    reply = client.completions.create(model=NAME, prompt=["ab", "cd"], logprobs=3, **settings)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice, rollout, (full, _) in zip(
        reply.choices, expected, engine.evaluate(expected), strict=True
    ):
        assert (choice.text, choice.finish_reason) == (rollout.text, rollout.finish_reason)
        assert choice.logprobs.token_logprobs == rollout.logprobs.tolist()
        assert [max(top.values()) for top in choice.logprobs.top_logprobs] == full.amax(1).tolist()
    assert reply.usage.prompt_tokens == 3
    assert reply.usage.completion_tokens == sum(len(rollout.token_ids) for rollout in expected)
    assert [model.id for model in client.models.list()] == [NAME]


def test_a_chat_matches_the_engine_whole_and_streamed(client, engine):
    (expected,) = engine.generate([CHAT], max_tokens=20, seed=1)
    params = {"model": NAME, "messages": CHAT, "seed": 1, "logprobs": True, "top_logprobs": 2}
    (choice,) = client.chat.completions.create(**params, max_completion_tokens=20).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [token.logprob for token in choice.logprobs.content] == expected.logprobs.tolist()
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}

    params |= {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 20}
    *chunks, last = client.chat.completions.create(**params)
    streamed = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content for each in streamed) == expected.text
    logprobs = [token for each in streamed for token in each.logprobs.content]
    assert logprobs == choice.logprobs.content
    reasons = [each.finish_reason for each in streamed if each.finish_reason]
    assert reasons == [expected.finish_reason]
    assert last.usage.completion_tokens == len(expected.token_ids)


def test_without_a_seed_samples_differ(client):
    texts = {client.completions.create(model=NAME, prompt="a").choices[0].text for _ in range(4)}
    assert len(texts) > 1


def test_echo_scores_the_prompt(client, engine):
    ids = list(range(60, 100))
    engine.generate([ids])  # a cached prefix must not leave a gap
    params = {"model": NAME, "prompt": ids, "echo": True, "logprobs": 1}
    (choice,) = client.completions.create(**params, max_tokens=0).choices
    rollout = lowroll.Rollout(prompt_ids=ids[:1], token_ids=ids[1:], logprobs=torch.empty(0))
    ((full, _),) = engine.evaluate([rollout])
    assert choice.logprobs.token_logprobs == [None, *full[range(39), ids[1:]].tolist()]
    assert choice.text == engine.tokenizer.decode(ids)
    for longer in client.completions.create(
        **params, max_tokens=2, n=2, extra_body={"ignore_eos": True}
    ).choices:
        assert longer.logprobs.token_logprobs[:-2] == choice.logprobs.token_logprobs


def test_remote_rollouts_have_the_engines_bits_texts_and_experts(url, engine):
    """The samples are random bytes, so they end inside characters and inside stop strings."""
    prompts = ["abc", CHAT, torch.tensor([4, 5]), *([t] for t in range(20))]
    stops = ["a", "B\ufffd", "%$#"]
    settings = {"n": 8, "max_tokens": 25, "top_k": 200, "seed": 3, "stop": stops}
    progress = []
    finished = {}
    with lowroll.connect(url + "/v1/") as remote:
        rollouts = remote.generate(
            prompts, **settings, progress=progress.append, finished=finished.__setitem__
        )
    expected = engine.generate(prompts, **settings)
    assert same_rollouts(rollouts, expected)
    for field in ("text", "finish_reason", "prompt_ids", "sampling"):
        assert [getattr(r, field) for r in rollouts] == [getattr(r, field) for r in expected]
    assert {rollout.finish_reason for rollout in rollouts} == {"stop", "length"}
    assert sum(progress) == 23 * 8 * 25
    assert finished == dict(enumerate(rollouts))


@pytest.mark.parametrize("stream", [False, True])
def test_a_and_b_stay_two_tokens_though_ab_is_one(stream):
    """The model is made to say a and b by turns."""
    tokenizer = tiny.tokenizer()
    model = tiny.model("llama")
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    with torch.no_grad():
        model.model.embed_tokens.weight.mul_(1000)
        model.lm_head.weight[[b, a]] = model.model.embed_tokens.weight[[a, b]]
    with serving.served(Engine(model, tokenizer=tokenizer)) as url, http_client(url) as http:
        params = {"prompt": "b", "max_tokens": 2, "logprobs": 0, "return_token_ids": True}
        text = http.post("/v1/completions", json={**params, "stream": stream}).text
    lines = [line[6:] for line in text.split("\n\n")[:-2]] if stream else [text]
    deltas = [json.loads(line)["choices"][0] for line in lines]
    assert "".join(delta["text"] for delta in deltas) == "ab"
    assert [token for delta in deltas for token in delta["token_ids"]] == [a, b]
    assert sum(len(delta["logprobs"]["token_logprobs"]) for delta in deltas) == 2


def test_concurrent_clients_share_steps_and_keep_their_bits(url, engine):
    def sample(client, seed):
        return client.generate([[seed, 7]], seed=seed, max_tokens=12)

    remote = lowroll.connect(url)
    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(sample, [remote] * 32, range(32)))
    assert all(same_rollouts(each, sample(engine, seed)) for seed, each in enumerate(results))


@pytest.mark.parametrize(
    ("body", "status", "param", "message"),
    [
        ({"presence_penalty": 0.5}, 400, "presence_penalty", "is not supported"),
        ({"suffix": "x"}, 400, "suffix", "is not supported"),
        ({"model": "other"}, 404, "model", "has the model 'tiny'"),
        ({"n": 2000}, 400, "n", "less than or equal to 1024"),
        ({"n": 151}, 400, "n", "the limit is 150"),
        ({"n": "2"}, 400, "n", "valid integer"),
        ({"max_tokens": 512}, 400, "max_tokens", "takes 512 in all"),
        ({"max_tokens": 0}, 400, "max_tokens", "only with echo"),
        ({"logprobs": 21}, 400, "logprobs", "at most 20"),
        ({"stream_options": {}}, 400, "stream_options", "needs stream"),
        ({"temperature": -1}, 400, None, "temperature must be"),
        ({"temperature": float("nan")}, 400, None, "temperature must be"),
        ({"prompt": []}, 400, None, "is empty"),
        ({"prompt": [1, 999]}, 400, None, "holds 999"),
        ({"prompt": [1, 1.5]}, 400, "prompt", "a string or a list of token ids"),
        ({"prompt": [[1], [True]]}, 400, "prompt", "a string or a list of token ids"),
        ({"prompt": [1, 999], "max_tokens": 512}, 400, None, "holds 999"),
        ({"prompt": CHAT}, 400, "prompt", "a string or a list of token ids"),
        ({"prompt": "\ud800"}, 400, None, "nicode"),
        ({"prompt": "x" * 60_000}, 413, None, "larger than 50,000 bytes"),
    ],
)
def test_refusals_have_openais_shape(http, body, status, param, message):
    content = json.dumps({"prompt": "a", **body})
    headers = {"Content-Type": "application/json"}
    response = http.post("/v1/completions", content=content, headers=headers)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param)
    assert error["type"] == "invalid_request_error"
    assert message in error["message"]


@pytest.mark.parametrize(
    ("path", "content", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"\xff\xfe\xfd", 400),
        ("/v1/completions", b"[" * 20_000, 400),
        ("/v1/completions", [b" " * 30_000] * 2, 413),
        ("/v1/chat/completions", b'{"messages": []}', 400),
        (
            "/v1/chat/completions",
            b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
            400,
        ),
        ("/v1/embeddings", b"{}", 404),
        ("/weights", b"", 403),
        ("/pause", b"", 403),
        ("/resume", b"", 403),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_bodies_and_unknown_or_disabled_routes_are_refused(http, path, content, status):
    response = http.post(path, content=content, headers={"Content-Type": "application/json"})
    assert (response.status_code, response.json()["error"]["code"]) == (status, status)


def test_unsupported_parameters_are_accepted_at_their_neutral_values(http):
    body = {"prompt": "a", "presence_penalty": 0.0, "logit_bias": None, "best_of": 1, "top_k": -1}
    assert http.post("/v1/completions", json=body).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_it(http, engine, stream):
    body = json.dumps({**ENDLESS, "stream": stream})
    before = metrics(http)
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
        connection.sendall(
            serving.post_head("/v1/completions", "application/json", len(body)) + body.encode()
        )
        eventually(lambda: metrics(http)["lowroll_num_requests_running"] == 100)
        refused = http.post("/v1/completions", json=ENDLESS)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    eventually(lambda: http.post("/v1/completions", json={**ENDLESS, "max_tokens": 1}).is_success)
    after = metrics(http)
    assert after["lowroll_kv_cache_usage_perc"] == 0
    drawn = after["lowroll_generation_tokens_total"] - before["lowroll_generation_tokens_total"]
    assert 100 < drawn < 100 * 500


def test_the_key_guards_every_route_but_health(engine):
    with serving.served(engine, api_key="secret") as url, http_client(url) as http:
        assert http.get("/health").status_code == 200
        for path in (
            "/v1/models",
            "/metrics",
            "/weights",
            "/weights/plan",
            "/tokenize",
            "/pause",
            "/x",
        ):
            for headers in (
                {},
                {"Authorization": "Bearer secre"},
                {"Authorization": "Basic secret"},
            ):
                for method in ("GET", "POST"):
                    assert http.request(method, path, headers=headers).status_code == 401
        with pytest.raises(LowrollError, match="401: This server needs its key"):
            lowroll.connect(url)
        assert lowroll.connect(url, api_key="secret").version == 0
        form = http.post("/weights", json={"path": "x"}, headers={"Authorization": "Bearer secret"})
        assert form.status_code == 415


def test_a_step_that_fails_ends_its_requests_and_the_server_goes_on():
    sound = tiny.model("llama")
    broken = tiny.model("llama")
    for parameter in broken.parameters():
        parameter.data.mul_(1e30)
    with serving.served(Engine(sound)) as url, http_client(url) as http:
        remote = lowroll.connect(url)
        remote.sync(broken)
        assert http.post("/v1/completions", json={"prompt": [1]}).status_code == 500
        with pytest.raises(LowrollError, match="not finite"):
            remote.generate([[1]])
        remote.sync(sound)
        assert remote.generate([[1]])[0].version == 2


def test_updates_on_another_address_need_a_key(command):
    result = command("serve", "any", "--host", "0.0.0.0", "--enable-weight-updates")
    assert (result.returncode, "Give --api-key" in result.stderr) == (2, True)


def test_a_port_in_use_is_refused_before_the_model_is_looked_for(command, http):
    result = command("serve", "any", "--port", http.base_url.port)
    assert (result.returncode, "Cannot listen on 127.0.0.1" in result.stderr) == (2, True)


@pytest.mark.slow
def test_the_command_serves_on_loopback_and_sigterm_drains(saved):
    with serving.serve_command(saved("granitemoe")) as (server, url):
        assert url.startswith("http://127.0.0.1:")
        signals = iter([signal.SIGTERM])
        (rollout,) = lowroll.connect(url).generate(
            [[1]],
            max_tokens=400,
            ignore_eos=True,
            progress=lambda _: [server.send_signal(s) for s in signals],
        )
        assert (len(rollout.token_ids), server.wait(60)) == (400, 0)
