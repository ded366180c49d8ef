"""Detokenizing, stop strings, end-of-sequence tokens and the context length."""

import random

import httpx2
import peft
import pytest
import torch

import lowroll
from lowroll import Engine, LowrollError

import families
import folders
import scripted
import simulation
import tiny
from mock_sglang import MockSglang, running
from serving import choices_of, served

LLAMA = scripted.llama_tokenizer()
SHAPE = {"vocab_size": len(LLAMA) + 4, "eos_token_id": LLAMA.eos_token_id}  # padded, as most are


def ids(*pieces):
    return LLAMA.convert_tokens_to_ids(list(pieces))


@pytest.fixture(scope="module")
def scripted_engine():
    script = ids("▁a", "▁b", "▁c", "</s>", "<0xC3>", "<0xA9>", "c")
    return Engine(scripted.model(script, **SHAPE), tokenizer=LLAMA)


@pytest.fixture(scope="module")
def http(scripted_engine):
    with served(scripted_engine) as url, httpx2.Client(base_url=url, trust_env=False) as client:
        yield client


def test_a_sample_keeps_the_space_that_joins_it_to_its_prompt(scripted_engine):
    assert scripted_engine.generate("a")[0].text == " b c"
    assert scripted_engine.generate("a", skip_special_tokens=False)[0].text == " b c"
    assert scripted_engine.generate([ids("▁a", "<0xC3>")], max_tokens=2)[0].text == "éc"


@pytest.mark.parametrize(("stop", "text", "count"), [(" b", "", 1), ("a b", " b c", 3)])
def test_a_stop_string_is_sought_in_the_samples_own_text(scripted_engine, stop, text, count):
    (rollout,) = scripted_engine.generate("a", stop=stop)
    assert (rollout.text, len(rollout.token_ids)) == (text, count)


@pytest.mark.parametrize(
    ("settings", "text", "count"),
    [
        ({"stop_token_ids": ids("▁c")}, " b", 2),
        ({"stop_token_ids": ids("▁c"), "ignore_eos": True}, " b", 2),
        ({"stop_token_ids": ids("▁c"), "include_stop_str_in_output": True}, " b c", 2),
        ({"stop": "b ", "include_stop_str_in_output": True}, " b ", 2),
        ({"include_stop_str_in_output": True}, " b c", 3),
        ({"include_stop_str_in_output": True, "skip_special_tokens": False}, " b c</s>", 3),
        ({"stop": " ", "min_tokens": 1}, " b", 2),
        ({"stop": "b c", "min_tokens": 1}, " ", 2),
        ({"stop": "b", "min_tokens": 1}, " b c", 3),
    ],
)
def test_stops_end_a_sample_and_its_text_as_in_vllm(scripted_engine, settings, text, count):
    (rollout,) = scripted_engine.generate("a", **settings)
    assert (rollout.text, len(rollout.token_ids), rollout.finish_reason) == (text, count, "stop")


def test_a_stop_string_spans_a_special_token_that_the_text_leaves_out(scripted_engine):
    (rollout,) = scripted_engine.generate("a", stop="cé", ignore_eos=True, max_tokens=6)
    assert (rollout.text, rollout.finish_reason, len(rollout.token_ids)) == (" b ", "stop", 5)


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_tokens_add_up_to_the_whole_text(http, stream):
    body = {"prompt": "a", "echo": True, "logprobs": 1, "max_tokens": 6, "ignore_eos": True}
    (choice,) = choices_of(http, "/v1/completions", body | {"stream": stream})
    assert choice["text"] == "a b céc"
    assert choice["tokens"] == ["<s>", "a", " b", " c", "</s>", "", "é", "c"]
    assert choice["text_offset"] == [0, 0, 1, 3, 5, 5, 5, 6]
    assert choice["top_logprobs"][2].keys() == {" b"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_new_message_begins_a_text_and_a_continued_one_does_not(http, stream):
    def reply(role, **options):
        body = {"messages": [{"role": role, "content": "c a"}], "logprobs": True, "stream": stream}
        (choice,) = choices_of(http, "/v1/chat/completions", body | options)
        return choice["text"], [entry["token"] for entry in choice["content"]]

    assert reply("user") == ("b c", ["b", " c", "</s>"])
    continued = reply("assistant", continue_final_message=True, add_generation_prompt=False)
    assert continued == (" b c", [" b", " c", "</s>"])


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("tokenizer", [LLAMA, tiny.tokenizer()], ids=["fallback", "byte-level"])
def test_any_tokens_decode_as_the_whole_sequence_does(tokenizer, skip):
    """The model says whole characters, broken ones, words and special tokens in any order."""
    often = [*tokenizer.encode("a b é\n🙂", add_special_tokens=False), *tokenizer.all_special_ids]
    often += [SHAPE["vocab_size"] - 1]
    model = tiny.model("llama", **SHAPE)
    rng = random.Random(0)
    model.model.embed_tokens.weight.data[:, 0] = 10
    model.model.norm.weight.data[0] = 1
    model.lm_head.weight.data[:, 0] = -1
    model.lm_head.weight.data[often, 0] = 0
    prompts = [rng.choices(often, k=rng.randint(1, 14)) for _ in range(40)]
    settings = {"max_tokens": 14, "seed": 0, "ignore_eos": True, "skip_special_tokens": skip}
    engine = Engine(model, tokenizer=tokenizer)
    rollouts = engine.generate(prompts, **settings)
    with served(engine) as url, httpx2.Client(base_url=url, trust_env=False) as http:
        texts = [rollout.text for rollout in lowroll.connect(url).generate(prompts, **settings)]
        body = settings | {"prompt": prompts, "echo": True, "logprobs": 0}
        choices = choices_of(http, "/v1/completions", body)
        assert choices_of(http, "/v1/completions", body | {"stream": True}) == choices
    assert texts == [rollout.text for rollout in rollouts]
    for rollout, choice in zip(rollouts, choices, strict=True):
        sequence = rollout.prompt_ids + rollout.token_ids
        prompt, whole = (
            tokenizer.decode(each, skip_special_tokens=skip)
            for each in (rollout.prompt_ids, sequence)
        )
        assert choice["text"] == whole
        assert whole.endswith(rollout.text)
        assert prompt + rollout.text == whole or not whole.startswith(prompt)
        ends = [*choice["text_offset"][1:], len(whole)]
        for id, token, start, end in zip(
            sequence, choice["tokens"], choice["text_offset"], ends, strict=True
        ):
            assert whole[start:end] == ("" if skip and id in tokenizer.all_special_ids else token)


def test_an_external_engine_begins_text_with_one_bos_token(saved):
    mock = MockSglang(saved("qwen3_moe"))
    mock.tokenizer = LLAMA
    with running(mock) as url, lowroll.connect(url) as remote:
        mock.sample = lambda ids, settings: MockSglang.sample(mock, [1] * len(ids), settings)
        rollouts = remote.generate(["a", "<s>a"], max_tokens=1)
    assert [r.prompt_ids for r in rollouts] == [LLAMA.encode("a"), LLAMA.encode("<s>a")[1:]]


def test_a_tokenizer_that_keeps_control_tokens_as_text_is_followed(saved):
    tokenizer = tiny.tokenizer()
    chat = [{"role": "user", "content": "a<|end|>"}]
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("this transformers has no such tokenizers")
    tokenizer.sanitize_control_tokens = True
    (rollout,) = Engine(saved("llama"), tokenizer=tokenizer).generate([chat], max_tokens=1)
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert (rollout.prompt_ids, expected.count(tiny.END)) == (expected, 1)


def test_the_text_parts_end_token_counts_unless_another_is_stored(tmp_path):
    def said(**options):
        return Engine(tmp_path).generate([[1]], max_tokens=4, **options)[0].token_ids

    tiny.save(families.model("llama4"), tmp_path)
    tokens = said(ignore_eos=True)
    folders.edit_json(
        tmp_path / "config.json",
        lambda config: config["text_config"].update(eos_token_id=tokens[1]),
    )
    (stored := tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {tokens[2]}}}')
    assert said() == tokens[:3]
    stored.unlink()
    assert said() == tokens[:2]


@pytest.mark.parametrize("wrap", ["peft", "compile"])
def test_a_wrapped_model_brings_its_tokenizer_and_its_end_tokens(saved, wrap):
    model = scripted.model([10, 11, 12, 13])
    model.name_or_path = str(saved("llama"))
    model.generation_config.eos_token_id = 12
    if wrap == "peft":
        wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    else:
        wrapped = torch.nn.DataParallel(torch.compile(model))
    (rollout,) = Engine(wrapped).generate("+")
    assert rollout.token_ids == [11, 12]


@pytest.mark.parametrize(
    ("rotary", "stated", "context"),
    [
        ({"rope_type": "yarn", "original_max_position_embeddings": 64}, 64, 256),
        ({"rope_type": "yarn", "original_max_position_embeddings": 64}, 256, 256),
        ({"rope_type": "yarn", "original_max_position_embeddings": 16}, 128, 128),
        ({"rope_type": "linear"}, 64, 256),
    ],
)
def test_rotary_scaling_extends_the_context(rotary, stated, context):
    rotary = rotary | {"rope_theta": 1e4, "factor": 4.0}
    model = tiny.model("llama", max_position_embeddings=stated, rope_parameters=rotary)
    engine = Engine(model)
    rollouts = engine.generate([list(range(100))], max_tokens=8, ignore_eos=True)
    assert simulation.gaps(simulation.with_bf16_cache(model), rollouts).max() < 2e-3
    with pytest.raises(LowrollError, match=f"context of {context}"):
        engine.generate([[1] * context])
