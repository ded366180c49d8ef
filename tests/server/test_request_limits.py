"""A request's cost is bounded, the event loop stays free, and Ctrl-C ends the server."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest

import lowroll
from lowroll import Engine, LowrollError
from lowroll.engine import core_of
from lowroll.engine.requests import ControlRequest

import tiny
from serving import choices_of, eventually, serve_command, served

USER = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def engine():
    model = tiny.model("qwen3", max_position_embeddings=2**15, num_hidden_layers=1)
    return Engine(model, tokenizer=tiny.tokenizer(), kv_cache_tokens=2**15)


@pytest.fixture(scope="module")
def http(engine):
    with served(engine) as url, httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def spy(monkeypatch):
    """Return `spy(owner, name, observe)`, which passes each call's arguments to `observe` too."""

    def spy(owner, name, observe):
        original = getattr(owner, name)

        def wrapper(*arguments, **options):
            observe(*arguments)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, wrapper)

    return spy


@pytest.mark.parametrize("route", [None, "/v1/completions", "/v1/chat/completions", "/tokenize"])
def test_megabytes_of_text_are_refused_after_tokenizing_a_little(engine, http, spy, route):
    def observe(_, text):
        lengths.append(len(text))
        assert sum(lengths) < 2**17

    text = "a b " * 2_000_000
    lengths = []
    spy(type(engine.tokenizer), "__call__", observe)
    if route is None:
        with pytest.raises(LowrollError, match="too long: 8,000,000 characters"):
            engine.generate(text)
    else:
        body = {"messages": [USER | {"content": text}]} if "chat" in route else {"prompt": text}
        response = http.post(route, json=body)
        assert (response.status_code, "too long" in response.text) == (400, True)


def test_counting_in_chunks_refuses_no_text_that_fits(http):
    """The chunks' ends fall inside special tokens, which then count as several."""
    assert http.post("/tokenize", json={"prompt": "<|end|>" * 2**15}).json()["count"] == 2**15


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/chat/completions", {"messages": [USER] * 2049}, "at most 2048"),
        ("/tokenize", {"messages": [USER] * 2049}, "at most 2048"),
        ("/tokenize", {"messages": [USER], "tools": [{}] * 257}, "at most 256"),
        ("/tokenize", {"messages": [USER], "tools": [{"enum": [0] * 70_000}]}, "65,536 keys"),
        ("/tokenize", {"messages": [USER], "chat_template_kwargs": {"a": nested(63)}}, "64 deep"),
        ("/v1/completions", {"prompt": [[]] * 70_000}, "keys and values"),
        ("/v1/completions", {"prompt": "a", "stop": [0] * 70_000}, "at most 256"),
        (
            "/v1/completions",
            {"prompt": [1] * 200, "n": 1024, "echo": True, "logprobs": 20, "max_tokens": 1},
            "4,321,280 echoed tokens and alternatives",
        ),
        (
            "/v1/chat/completions",
            {
                "messages": [USER],
                "n": 1024,
                "logprobs": True,
                "top_logprobs": 20,
                "max_tokens": 205,
            },
            "the limit is 4,194,304",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_beyond_a_limit_is_refused_before_any_work(engine, http, route, body, message):
    before = engine.stats.computed_tokens
    response = http.post(route, json=body)
    assert (response.status_code, engine.stats.computed_tokens) == (400, before)
    assert message in response.json()["error"]["message"]


def test_brackets_in_text_and_token_ids_count_toward_no_limit(http):
    code = '[{"\\",' * 100
    assert http.post("/tokenize", json={"prompt": code}).json()["count"] == len(code)
    refusal = http.post("/v1/completions", json={"prompt": [1] * 70_000}).text
    assert "its 70,000 tokens" in refusal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable of a template"),
        ({"continue_final_message": True}, "ends with an assistant message"),
        ({"add_generation_prompt": False}, "add_generation_prompt must be"),
        ({"tools": [{"type": "function"}]}, "Tool 0 must have the form"),
    ],
)
def test_a_chat_that_would_be_misread_is_refused(http, options, message):
    response = http.post("/v1/chat/completions", json={"messages": [USER], **options})
    assert (response.status_code, message in response.text) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
def test_the_event_loop_neither_decodes_nor_handles_long_json(engine, http, spy, stream):
    def observe(*arguments):
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            on_the_loop.extend(len(repr(argument)) for argument in arguments[-1:])

    on_the_loop = []
    spy(type(engine.tokenizer), "decode", lambda *_: observe("text" * 200))
    spy(json.JSONEncoder, "iterencode", lambda _, document, *rest: observe(document))
    spy(json, "loads", observe)
    body = {"prompt": "a" * 300, "n": 4, "echo": True, "logprobs": 20, "max_tokens": 2}
    choices = choices_of(http, "/v1/completions", body | {"stream": stream, "ignore_eos": True})
    assert [len(choice["top_logprobs"]) for choice in choices] == [302] * 4
    assert max(on_the_loop) < 200


def test_ctrl_c_during_a_sync_reaches_the_thread_that_drives_the_engine(engine):
    def swap():
        raise KeyboardInterrupt

    core_of(engine).submit(request := ControlRequest(action=swap))
    with pytest.raises(KeyboardInterrupt):
        core_of(engine).step()
    assert isinstance(request.error, LowrollError)


@pytest.mark.slow
def test_ctrl_c_in_a_kernel_ends_the_server(tmp_path):
    """Attention over so long a prompt takes nearly all of the engine's time."""
    model = tiny.model("qwen3", max_position_embeddings=2**16, num_hidden_layers=1)
    with serve_command(tiny.save(model, tmp_path)) as (server, url), ThreadPoolExecutor(1) as pool:
        request = pool.submit(lowroll.connect(url).generate, [[1] * 65_000])

        def computed():
            lines = httpx2.get(f"{url}/metrics", trust_env=False).text.splitlines()
            return next(float(t.split()[1]) for t in lines if t.startswith("lowroll:computed_tok"))

        eventually(lambda: computed() > 4000)
        server.send_signal(signal.SIGINT)
        assert (server.wait(30), server.stderr.read().strip()) == (130, "")
        assert isinstance(request.exception(), LowrollError)
