"""Episodes on real models with their own templates, and on other projects' servers."""

import pytest
import torch
from dialogues import Echo, chats

import lowroll
from lowroll import Engine, run_episodes
from lowroll.rollout import turn_spans

import tiny
from outside import GRANITE, SMOLLM
from peer_servers import start_sglang, start_vllm


def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: the first factor.
        b: the second factor.
    """
    return a * b


def assert_spells_its_messages(tokenizer, episode, **options):
    """The template also closes the last turn, which an episode leaves as it was sampled."""
    ids = episode.prompt_ids + episode.token_ids
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    closing = "\n" if ids[-1] == tokenizer.eos_token_id else tokenizer.eos_token + "\n"
    rendered = tokenizer.apply_chat_template(episode.messages, tokenize=False, **options)
    assert text + closing == rendered


@pytest.mark.exhaustive
def test_smollm2s_episodes_spell_their_messages():
    engine = Engine(SMOLLM, "fp8")
    for episode in run_episodes(engine, chats("Hi!"), Echo, n=4, max_turns=3, max_tokens=12):
        assert len(turn_spans(episode)) == 3
        assert_spells_its_messages(engine.tokenizer, episode)


@pytest.mark.long
def test_granite_uses_a_tool():
    engine = Engine(GRANITE, "fp8")
    prompts = chats("Use the tool to multiply 127 by 489.")
    (episode,) = run_episodes(engine, prompts, tools=[multiply], temperature=0)
    assert episode.messages[2]["content"] == "62103"
    assert "62103" in episode.text.replace(",", "")
    assert episode.finish_reason == "stop"
    assert_spells_its_messages(engine.tokenizer, episode, tools=[multiply])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*no routed experts")
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_another_projects_server_samples_episodes(kind, tmp_path):
    hf_model = tiny.model("qwen3_moe", **tiny.BLOCKS, mlp_only_layers=[])
    model = tiny.save(hf_model, tmp_path / "model")
    if kind == "vllm":
        server = start_vllm(model, "bf16")
    else:
        server = start_sglang(["--model-path", model], tmp_path / "log")
    with server as when_ready, lowroll.connect(when_ready()) as remote:
        episodes = run_episodes(remote, chats("a", "bc"), Echo, n=2, max_turns=3, max_tokens=6)
        options = {"max_turns": 9, "max_tokens": 200, "ignore_eos": True}
        (full,) = run_episodes(remote, chats("a"), Echo, **options)
    assert [len(turn_spans(episode)) for episode in episodes] == [3] * 4
    assert len({tuple(episode.token_ids) for episode in episodes}) == 4
    assert full.finish_reason == "length"
    assert len(full.fed_ids) > 500
    with torch.no_grad():
        scores = torch.cat(lowroll.score(hf_model.float(), episodes))
    gaps = scores - torch.cat([episode.logprobs for episode in episodes])
    assert gaps[torch.cat([episode.mask for episode in episodes])].abs().mean() < 0.05
