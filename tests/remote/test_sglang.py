"""Tests against SGLang's real server on loopback, in BF16: on a CPU, its FP8 needs AMX."""

import secrets

import pytest
import torch

import lowroll
from lowroll.compat.launch import API_KEY, Deployment, launch_settings
from lowroll.remote.external import buckets

import tiny
from checks import assert_sampled_among_top
from peer_servers import start_sglang

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:.*no routed experts")]

SECRET = secrets.token_hex()
PROMPTS = ["text", [{"role": "user", "content": "Hi"}], [1, 2, 3]]


def policy(seed=0):
    """Build a tiny Qwen3-MoE without dense layers, which SGLang's does not have."""
    return tiny.model("qwen3_moe", seed, **tiny.BLOCKS, mlp_only_layers=[])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = tiny.save(policy(), tmp_path_factory.mktemp("sglang") / "model")
    words = launch_settings(
        str(model), lowroll.plan(model, "bf16"), Deployment("sglang"), ""
    ).serve[3:]
    arguments = [word.replace(API_KEY, SECRET) for word in words if "routed-experts" not in word]
    with start_sglang(arguments, model.with_name("log")) as ready:
        yield ready()


@pytest.mark.parametrize("way", ["broadcast", "ipc", "folder"])
def test_after_each_sync_it_samples_from_the_new_weights(url, way, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 500_000)
    options = {"folder": tmp_path} if way == "folder" else {"transport": way}
    engine = lowroll.Engine(policy(), tokenizer=tiny.tokenizer())
    prompts = [rollout.prompt_ids for rollout in engine.generate(PROMPTS, max_tokens=1)]
    with lowroll.connect(url, api_key=SECRET, timeout=120, **options) as remote:
        for version in (remote.version + 1, remote.version + 2):
            trained = policy(version)
            assert remote.sync(trained) == remote.version == version
            rollouts = remote.generate(PROMPTS, n=2, max_tokens=8, temperature=0.7, ignore_eos=True)
            assert [rollout.prompt_ids for rollout in rollouts[::2]] == prompts
            assert len({tuple(rollout.token_ids) for rollout in rollouts}) == 6
            reported = torch.cat([rollout.logprobs for rollout in rollouts])
            assert (torch.cat(lowroll.score(trained, rollouts)) - reported).abs().median() < 0.05


def test_it_takes_stop_tokens_gives_top_logprobs_and_fills_its_stated_length(url):
    with lowroll.connect(url, api_key=SECRET, timeout=120) as remote:
        settings = {"temperature": 0, "max_tokens": 4, "top_logprobs": 3}
        (free,) = remote.generate(PROMPTS[2:], **settings)
        assert free.top_token_ids.shape == (4, 3)
        assert_sampled_among_top(free)
        (stopped,) = remote.generate(PROMPTS[2:], stop_token_ids=free.token_ids[:1], **settings)
        assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[:1], "stop")
        (last,) = remote.generate([[1] * (remote.max_model_len - 1)], max_tokens=1)
        assert len(last.token_ids) == 1


@pytest.mark.filterwarnings("ignore:Tensors cannot be run")
def test_after_an_update_that_broke_off_a_new_trainers_lands(url, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 500_000)
    remote = lowroll.connect(url, api_key=SECRET, timeout=120)
    remote.sync(policy())
    expected = remote._prompt_logprobs(PROMPTS[2])
    with pytest.raises(lowroll.LowrollError, match="left paused"):
        remote.sync(iter(list(policy(1).state_dict().items())[:-1]))
    lowroll.connect(url, api_key=SECRET, timeout=120).sync(policy())
    assert torch.equal(remote._prompt_logprobs(PROMPTS[2]), expected)
