"""Pausing and resuming over HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import lowroll
from lowroll import Engine
from lowroll.engine import core_of
from lowroll.engine.requests import ControlRequest

import tiny
from serving import chunks_of, eventually, served

GENERATE = "/inference/v1/generate"
SETTINGS = {"max_tokens": 9, "ignore_eos": True, "seed": 1}
BODY = {"token_ids": [1, 2], "sampling_params": SETTINGS}


@pytest.fixture
def engine():
    return Engine(tiny.model("llama", num_hidden_layers=1))


@pytest.fixture
def http(engine):
    with (
        served(engine, max_queued_seqs=1) as url,
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        yield client


def sample(http):
    return chunks_of(http, GENERATE, BODY)[0]["choices"][0]


def is_full(http):
    """Ask with a request that is refused in any case, and so never joins the queue."""
    return http.post("/v1/completions", json={"prompt": []}).status_code == 429


def stall_until_paused(core, monkeypatch, tokens=3):
    """Let the engine sample so many tokens, and no more until a pause has been asked for."""
    step, submit, is_asked = core.step, core.submit, threading.Event()

    def stalling_step():
        return (core.num_sampled_tokens < tokens or is_asked.is_set()) and step()

    def watched_submit(request):
        submit(request)
        if isinstance(request, ControlRequest):
            is_asked.set()

    monkeypatch.setattr(core, "step", stalling_step)
    monkeypatch.setattr(core, "submit", watched_submit)


@pytest.mark.parametrize(
    ("params", "reason", "spans"),
    [
        ({}, "abort", [("0", 0, 3)]),
        ({"mode": "wait"}, "length", [("0", 0, 9)]),
        ({"mode": "keep", "clear_cache": "false"}, "length", [("0", 0, 3), ("1", 3, 9)]),
    ],
)
def test_a_pause_aborts_awaits_or_keeps_a_sample_while_weights_land(
    engine, http, monkeypatch, params, reason, spans
):
    core = core_of(engine)
    stall_until_paused(core, monkeypatch)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sample, http)
        eventually(lambda: core.num_sampled_tokens == 3)
        assert http.post("/pause", params=params).json() == {"status": "paused"}
        assert http.get("/is_paused").json() == {"is_paused": True}
        policy = tiny.model("llama", num_hidden_layers=1)
        lowroll.connect(str(http.base_url)).sync(policy, running="keep")
        assert http.post("/resume").json() == {"status": "resumed"}
        choice = running.result()
    assert http.get("/is_paused").json() == {"is_paused": False}
    assert choice["finish_reason"] == reason
    assert [tuple(span.values()) for span in choice["weight_versions"]] == spans
    (expected,) = engine.generate([[1, 2]], **SETTINGS)
    assert choice["token_ids"] == expected.token_ids[: spans[-1][-1]]


def test_a_request_waits_out_a_pause_and_one_whose_client_leaves_is_freed(engine, http):
    http.post("/pause")
    with http.stream("POST", GENERATE, json=BODY | {"stream": True}):
        assert is_full(http)
    eventually(lambda: not is_full(http))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(sample, http)
        eventually(lambda: is_full(http))
        assert core_of(engine).num_sampled_tokens == 0
        http.post("/resume")
        assert len(waiting.result()["token_ids"]) == 9


def test_a_sample_that_is_aborted_before_its_first_token_has_an_empty_choice(
    engine, http, monkeypatch
):
    stall_until_paused(core_of(engine), monkeypatch, tokens=0)
    params = SETTINGS | {"logprobs": 1, "prompt_logprobs": 1}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(chunks_of, http, GENERATE, BODY | {"sampling_params": params})
        eventually(lambda: not core_of(engine).is_idle)
        http.post("/pause")
        (reply,) = running.result()
    (choice,) = reply["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("abort", None)
    assert choice["token_ids"] == choice["logprobs"]["content"] == choice["weight_versions"] == []
    assert reply["prompt_logprobs"] == [None]


def test_a_paused_server_that_is_told_to_stop_finishes_its_requests(engine):
    with httpx2.Client(trust_env=False, timeout=60) as http, ThreadPoolExecutor(1) as pool:
        with served(engine, max_queued_seqs=1) as url:
            http.base_url = url
            http.post("/pause")
            waiting = pool.submit(sample, http)
            eventually(lambda: is_full(http))
        assert waiting.result()["finish_reason"] == "length"


def test_no_web_page_and_no_unknown_mode_can_pause(http):
    for path in ("/pause", "/resume"):
        assert http.post(path, headers={"Origin": "null"}).status_code == 403
    assert "choose from wait, abort, keep" in http.post("/pause?mode=halt").text
    assert http.post("/pause?clear_cache=maybe").json()["error"]["param"] == "clear_cache"
    assert http.get("/is_paused").json() == {"is_paused": False}
