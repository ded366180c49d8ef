"""Updates of each release of SGLang in FP8, by shared memory. SGLang is a mock here."""

from pathlib import Path

import pytest

import lowroll
from lowroll import LowrollError
from lowroll.remote import http

import folders
import tiny
from checks import assert_same_tensors
from mock_sglang import Busy, HangUp, MockSglang, fail_once, running

SLEEPS = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}


@pytest.fixture
def mock(saved, tmp_path):
    mock = MockSglang(folders.convert(saved("qwen3_moe"), tmp_path / "served", "fp8"))
    with running(mock) as mock.url:
        yield mock


def steps(mock):
    """Take the calls so far, without those that only ask, and with repeats folded."""
    calls = [call for call in mock.calls if call not in ("/tokenize", "/generate")]
    mock.calls.clear()
    return list(dict.fromkeys(calls))


@pytest.mark.parametrize("version", ["0.5.12", "1.0.1"])
def test_each_release_gets_the_tensors_of_convert_by_its_own_routes(mock, version, tmp_path):
    mock.info["version"] = version
    policy = tiny.model("qwen3_moe", seed=1)
    assert lowroll.connect(mock.url, transport="ipc").sync(policy) == 1
    assert ("/begin_weight_update" in mock.calls) == (version == "1.0.1")
    converted = folders.convert(tiny.save(policy, tmp_path / "new"), tmp_path / "fp8", "fp8")
    assert_same_tensors(
        {name: tensor.float() for name, tensor in mock.received.items()},
        {name: tensor.float() for name, tensor in folders.tensors(converted).items()},
    )


def test_experts_in_int4_get_the_tensors_of_convert(tmp_path):
    old, new = (tiny.model("qwen3_moe", seed, **tiny.BLOCKS) for seed in (0, 1))
    only_experts = {"keep": ["self_attn", "layers.1"]}
    source = tiny.save(old, tmp_path / "model")
    mock = MockSglang(folders.convert(source, tmp_path / "served", "int4", **only_experts))
    with running(mock) as url:
        assert lowroll.connect(url, transport="ipc").sync(new) == 1
    converted = folders.convert(new, tmp_path / "new", "int4", **only_experts)
    assert any(name.endswith(".weight_shape") for name in mock.received)
    assert_same_tensors(mock.received, folders.tensors(converted))


@pytest.mark.parametrize(
    ("format", "info", "message"),
    [
        ("fp8", {"version": "0.5.11"}, "That needs 0.5.12 or later"),
        ("fp8", {"dp_size": 2}, "a broadcast does not reach"),
        ("fp8_channel", {"version": "0.5.12"}, "does not repack fp8_channel"),
        ("nvfp4", {}, "cannot take updates in NVFP4 with BF16 inputs"),
        ("int4", {}, "cannot take updates of linear layers in int4"),
    ],
)
def test_what_a_release_cannot_take_is_refused_before_the_pause(tmp_path, format, info, message):
    policy = tiny.model("qwen3_moe", **tiny.GROUPED)
    source = tiny.save(policy, tmp_path / "model")
    mock = MockSglang(folders.convert(source, tmp_path / "served", format))
    mock.info |= info
    with running(mock) as url, pytest.raises(LowrollError, match=message):
        lowroll.connect(url).sync(policy)
    assert steps(mock) == []


def test_a_policy_that_can_be_read_twice_is_checked_before_the_pause(mock):
    policy = tiny.model("qwen3_moe")
    policy.lm_head.weight.data[3, 4] = float("inf")
    with pytest.raises(LowrollError, match=r"Found inf in lm_head.weight at \[3, 4\]"):
        lowroll.connect(mock.url, transport="ipc").sync(policy)
    assert steps(mock) == []


@pytest.mark.parametrize("release", ["0.5.12", "1.0.1"])
def test_after_a_fault_at_any_request_a_new_trainers_update_lands(mock, release):
    mock.info["version"] = release
    policy = tiny.model("qwen3_moe")
    lowroll.connect(mock.url, transport="ipc").sync(policy)
    for path in steps(mock):
        if path == "/begin_weight_update":  # which is simply tried again
            continue
        mock.before = fail_once(path, HangUp())
        with pytest.raises(LowrollError, match="No answer"):
            lowroll.connect(mock.url, transport="ipc").sync(policy)
        version = lowroll.connect(mock.url, transport="ipc").sync(policy)
        assert (mock.weight_version, mock.is_paused) == (str(version), False)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again_within_bounds(mock, status, monkeypatch):
    monkeypatch.setattr(http, "_BACKOFF_SECONDS", (0.01, 0.01))
    remote = lowroll.connect(mock.url, transport="ipc", timeout=30)
    mock.before = fail_once("/generate", Busy(status))
    assert remote.generate([[1, 2]], max_tokens=1)
    mock.before = fail_once("/update_weights_from_tensor", Busy(status))
    assert remote.sync(tiny.model("qwen3_moe")) == 1

    def always_busy(path, body):
        raise Busy(status)

    mock.before = always_busy
    monkeypatch.setattr(http, "_UNAVAILABLE_SECONDS", 0.1)
    remote._http.timeout = 30 if status == 503 else 0.1
    with pytest.raises(LowrollError, match=rf"answers {status}.*for 0\.1 seconds"):
        remote.generate([[1, 2]])


def test_every_replica_is_asked_for_its_logprobs(mock, tmp_path):
    mock.info["dp_size"] = 2
    asked = set()

    def note(path, body):
        asked.add(body.get("routed_dp_rank"))

    mock.before = note
    lowroll.connect(mock.url, folder=tmp_path / "up").sync(tiny.model("qwen3_moe"))
    assert asked == {None, 0, 1}


def test_a_colocated_server_sleeps_while_the_trainer_works(mock, saved, command):
    Path("rewards.py").write_text("def long(prompt, text, answer): return len(text.encode())")
    Path("run.toml").write_text(f"""
        model = '{saved("qwen3_moe")}'
        steps = 2
        task = {{name = "arithmetic", largest = 9, reward = "rewards.py:long"}}
        rollout = {{url = "{mock.url}", colocate = true, prompts = 2, n = 3, max_tokens = 3}}
        eval.every = 0
    """)
    assert "--target sglang --colocate" in command("train", "run.toml", "--out", "no").stderr
    mock.info |= SLEEPS
    result = command("train", "run.toml")
    assert result.returncode == 0, result.stderr
    assert mock.calls.count("/release_memory_occupation") == 3
    assert (mock.weight_version, mock.asleep) == ("3", set())
