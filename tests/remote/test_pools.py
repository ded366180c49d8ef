"""Pools of servers, and the guards around an external one. SGLang is a mock here."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import lora
import pytest
import torch
from transformers import AutoConfig

import lowroll
from lowroll import Engine, LowrollError
from lowroll.train import run_folder

import families
import folders
import tiny
from checks import same_bits, same_rollouts
from mock_sglang import HangUp, MockSglang, fail_once, running
from serving import served

PROMPTS = [[3 * i + j for j in range(2 + i)] for i in range(5)]
SETTINGS = {"n": 2, "max_tokens": 5, "seed": 9}


@pytest.fixture
def sglang(saved, tmp_path):
    """Yield a mock of SGLang in FP8, and a connection that syncs into it through a folder."""
    mock = MockSglang(folders.convert(saved("qwen3_moe"), tmp_path / "served", "fp8"))
    with running(mock) as mock.url, lowroll.connect(mock.url, folder=tmp_path / "up") as remote:
        yield mock, remote


def trained(seed=1, by=0.3):
    """Return the tiny policy, moved part of the way towards another."""
    policy = tiny.model("qwen3_moe")
    other = tiny.model("qwen3_moe", seed)
    for parameter, goal in zip(policy.parameters(), other.parameters(), strict=True):
        parameter.data.lerp_(goal.data, by)
    return policy


def test_a_pool_gives_the_bits_of_one_engine_and_outlives_a_member(saved):
    engines = [Engine(saved("qwen3_moe"), "fp8") for _ in range(3)]
    with served(engines[0]) as first, ExitStack() as second:
        pool = lowroll.connect(f"{first}, {second.enter_context(served(engines[1]))}")
        assert pool.sync(iter(trained().state_dict().items())) == engines[2].sync(trained()) == 1
        expected = engines[2].generate(PROMPTS, **SETTINGS)
        assert same_rollouts(pool.generate(PROMPTS, **SETTINGS), expected)
        assert all(engine.stats.computed_tokens for engine in engines)
        second.close()
        seen = []
        with pytest.warns(UserWarning, match="other servers take its prompts"):
            again = pool.generate(PROMPTS, **SETTINGS, finished=lambda index, _: seen.append(index))
        assert same_rollouts(again, expected)
        assert sorted(seen) == list(range(10))
        with pytest.warns(UserWarning, match="left out"):
            assert pool.sync(trained()) == 2
    with pytest.raises(LowrollError, match="No answer"):
        pool.generate(PROMPTS)


def test_a_pool_spreads_episodes_and_sends_each_turn_to_the_same_member():
    engines = [Engine(families.model("lfm2_moe"), kv_cache_tokens=size) for size in (480, 320)]
    prompts = [[index + 1] * 3 for index in range(16)]

    def two_turns(index):
        options = {"first_prompt_index": index, "max_tokens": 4, "ignore_eos": True}
        (first,) = pool.generate([prompts[index]], **options)
        pool.generate([[*first.prompt_ids, *first.token_ids, 7]], **options)
        return first

    with served(engines[0]) as a, served(engines[1]) as b, lowroll.connect([a, b]) as pool:
        assert (pool.max_model_len, pool.max_open_episodes) == (320, 128)
        with ThreadPoolExecutor(len(prompts)) as threads:
            rollouts = list(threads.map(two_turns, range(len(prompts))))
    assert [engine.stats.computed_tokens for engine in engines] == [8 * (3 + 4 + 1 + 3)] * 2
    assert same_rollouts(rollouts, engines[0].generate(prompts, max_tokens=4, ignore_eos=True))


@pytest.mark.parametrize("top_k", [0, 3])
def test_stop_tokens_min_tokens_and_top_logprobs_reach_a_server(saved, top_k):
    engine = Engine(saved("qwen3_moe"))
    settings = SETTINGS | {"stop_token_ids": range(90), "min_tokens": 2, "top_logprobs": 5}
    settings |= {"include_stop_str_in_output": True, "top_k": top_k}
    with served(engine) as url, lowroll.connect(url) as remote:
        rollouts = remote.generate(PROMPTS, **settings)
    expected = engine.generate(PROMPTS, **settings)
    assert same_rollouts(rollouts, expected)
    for ours, theirs in zip(rollouts, expected, strict=True):
        assert (ours.text, ours.suppressed_ids) == (theirs.text, theirs.suppressed_ids)
        assert same_bits(ours.top_token_ids, theirs.top_token_ids)
        assert same_bits(ours.top_logprobs, theirs.top_logprobs)


@pytest.mark.parametrize(
    ("max_queued_seqs", "max_items", "sizes"), [(4, 2**20, [2, 2, 1]), (1024, 8, [2, 1, 1, 1])]
)
def test_prompts_that_take_several_requests_give_the_same_bits(
    saved, max_queued_seqs, max_items, sizes, monkeypatch
):
    monkeypatch.setattr("lowroll.remote.lowroll_server._MAX_ITEMS", max_items)
    engine = Engine(saved("qwen3_moe"), "fp8")
    with served(engine, max_queued_seqs=max_queued_seqs) as url, lowroll.connect(url) as remote:
        with patch.object(remote._http, "events", wraps=remote._http.events) as events:
            rollouts = remote.generate(PROMPTS, **SETTINGS)
        assert [len(call.args[1]["prompt"]) for call in events.mock_calls] == sizes
    assert same_rollouts(rollouts, engine.generate(PROMPTS, **SETTINGS))


def test_rollouts_after_a_sync_are_those_of_the_new_weights(sglang, tmp_path):
    mock, remote = sglang
    for version in (1, 2, 3):
        policy = trained(version)
        assert remote.sync(policy) == version
    assert len(list((tmp_path / "up").iterdir())) == 2
    assert mock.calls[-4:-1] == [
        "/pause_generation",
        "/update_weights_from_disk",
        "/continue_generation",
    ]
    mock.before = fail_once("/generate", HangUp())
    rollouts = remote.generate(["text", *PROMPTS], temperature=0.7, **SETTINGS)
    assert len({tuple(rollout.token_ids) for rollout in rollouts}) == 12
    for rollout, (rows, experts) in zip(
        rollouts, Engine(policy, "fp8").evaluate(rollouts), strict=True
    ):
        assert torch.equal(rollout.logprobs, rows[range(len(rows)), rollout.token_ids])
        assert torch.equal(rollout.experts, experts)
        assert rollout.version == 3
    with pytest.raises(LowrollError, match="leave out top-k and top-p"):
        remote.generate(PROMPTS, top_p=0.9)
    with pytest.raises(LowrollError, match="Use min_tokens=0"):
        remote.generate(PROMPTS, min_tokens=1)
    with pytest.raises(LowrollError, match="ignore_eos also ignores stop_token_ids"):
        remote.generate(PROMPTS, stop_token_ids=[1], ignore_eos=True)


def test_routed_experts_come_back_for_a_model_that_cannot_be_planned(sglang, tmp_path):
    """The mock answers for three layers, the second of them with zeros."""
    mock, remote = sglang
    (expected,) = remote.generate(PROMPTS[:1], max_tokens=3)
    config = AutoConfig.for_model("dbrx", n_layers=3, attn_config={"rope_theta": 1e4})
    config.save_pretrained(tmp_path / "dbrx")
    with lowroll.connect(mock.url, model=tmp_path / "dbrx") as dbrx:
        (rollout,) = dbrx.generate(PROMPTS[:1], max_tokens=3)
    assert torch.equal(rollout.experts[:, [0, 2]], expected.experts)


def test_a_faulty_update_never_reaches_the_server(sglang):
    mock, remote = sglang
    policy = trained()
    with (
        pytest.warns(UserWarning, match="only checked for finite"),
        pytest.raises(LowrollError, match="missing: lm_head"),
    ):
        remote.sync(list(policy.state_dict().items())[:-1])
    policy.model.layers[2].mlp.experts.down_proj.data[1, 2, 3] = torch.nan
    with pytest.raises(LowrollError, match=r"layers\.2\.mlp\.experts\.down_proj"):
        remote.sync(policy)
    assert set(mock.calls) == {"/tokenize", "/generate"}


@pytest.mark.parametrize("fault", ["ignored", "experts swapped"])
def test_success_over_wrong_weights_is_caught(sglang, fault):
    mock, remote = sglang
    remote.sync(tiny.model("qwen3_moe"))
    load = mock.load
    policy = trained(by=0.02)

    def swap(weights):
        for name in [name for name in weights if "experts.0." in name]:
            other = name.replace("experts.0.", "experts.1.")
            weights[name], weights[other] = weights[other], weights[name]

    def load_wrongly(folder):
        if fault != "ignored":
            folders.edit_weights(Path(folder), swap)
            load(folder)

    mock.load = load_wrongly
    with pytest.raises(
        LowrollError, match="old weights" if fault == "ignored" else "from the policy's"
    ):
        remote.sync(policy)
    with pytest.raises(LowrollError, match="Sync again"):
        remote.generate(PROMPTS)
    mock.load = load
    remote.sync(policy)
    assert remote.generate(PROMPTS, max_tokens=1)


def test_a_commit_is_never_repeated_and_a_failed_one_leaves_the_server_paused(sglang):
    mock, remote = sglang
    mock.after = fail_once("/update_weights_from_disk", HangUp())
    assert remote.sync(trained()) == 1
    mock.before = fail_once("/update_weights_from_disk", HangUp())
    with pytest.raises(LowrollError, match=r"No answer.*left paused"):
        remote.sync(trained())
    mock.before = fail_once("/update_weights_from_disk", ValueError("no such file"))
    with pytest.raises(LowrollError, match="400: no such file"):
        remote.sync(trained())
    assert mock.calls.count("/update_weights_from_disk") == 3
    assert mock.calls.count("/continue_generation") == 1


def test_audit_and_train_take_a_url(sglang, saved, command):
    mock = sglang[0]
    model = saved("qwen3_moe")
    assert "lowroll audit MODEL --url URL" in command("audit", mock.url).stderr
    found = command("audit", model, "--url", mock.url, "--limit", 4, "--max-tokens", 8, "--json")
    assert json.loads(found.stdout)["causes"] == []
    Path("rewards.py").write_text("def long(prompt, text, answer): return len(text.encode())")
    Path("run.toml").write_text(f"""
        model = '{model}'
        steps = 4
        task = {{name = "arithmetic", largest = 9, reward = "rewards.py:long"}}
        rollout = {{url = "{mock.url}", sync_folder = "up", prompts = 2, n = 3, max_tokens = 3}}
        mismatch.handling = ["tis", "replay"]
        eval.every = 0
    """)
    result = command("train", "run.toml", "rollout.staleness=1", "optimizer.lr=1e-4")
    assert result.returncode == 0, result.stderr
    assert {row["train/staleness"] for row in run_folder.read_metrics(Path("runs/run"))} == {0, 1}
    assert mock.weight_version == "5"
    refused = command("train", "run.toml", "mismatch.handling=exact", "--out", "x")
    assert "needs `lowroll serve`" in refused.stderr


def test_sglang_refuses_a_lora_policy_and_is_left_as_it_was(sglang, saved):
    _, remote = sglang
    with pytest.raises(LowrollError, match=r"holds only adapters, and .* only whole models"):
        remote.sync(lora.trained(Engine(saved("qwen3_moe"), "fp8")))
    assert remote.generate(PROMPTS[:1], max_tokens=1)[0].version == remote.version == 0
