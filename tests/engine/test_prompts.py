"""Prompts reach every kind of engine as they were written, and special tokens come back."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import lowroll
from lowroll import Engine, LowrollError

import scripted
import tiny
from chats import ASKED, BEGUN, TEMPLATE, add
from checks import same_rollouts
from mock_sglang import MockSglang, running
from serving import served

CALLED = [
    *ASKED,
    {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 2}}]},
    {"role": "tool", "content": "4"},
]
TOKENIZER = tiny.tokenizer()
TOKENIZER.chat_template = TEMPLATE
TOKENIZER.pad_token = "<|turn|>"
SCRIPT = TOKENIZER.encode("wx<|turn|>y<|end|>z")


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    model = scripted.model(SCRIPT, "qwen3_moe", num_hidden_layers=3)
    folder = tiny.save(model, tmp_path_factory.mktemp("scripted"))
    TOKENIZER.save_pretrained(folder)
    mock = MockSglang(folder)
    with ExitStack() as stack:
        url = stack.enter_context(served(mock.engine))
        urls = {"served": url, "pool": [url, url], "sglang": stack.enter_context(running(mock))}
        yield {"local": mock.engine} | {
            kind: stack.enter_context(lowroll.connect(target)) for kind, target in urls.items()
        }


@pytest.fixture(params=["local", "served", "pool", "sglang"])
def engine(request, engines):
    return engines[request.param]


def prompt_ids(engine, prompts, **options):
    return [rollout.prompt_ids for rollout in engine.generate(prompts, max_tokens=1, **options)]


def templated(chat, **options):
    return TOKENIZER.apply_chat_template(chat, **options)["input_ids"]


@pytest.mark.filterwarnings("ignore:.*what a tool returns")
@pytest.mark.parametrize("tools", [[add, {"type": "function", "function": {"name": "b"}}], []])
def test_tools_and_variables_reach_the_template(engine, tools):
    expected = templated(CALLED, tools=tools, mood="calm", add_generation_prompt=True)
    assert expected != templated(CALLED, mood="calm", add_generation_prompt=True)
    options = {"tools": tools, "chat_template_kwargs": {"mood": "calm"}}
    assert prompt_ids(engine, [CALLED, [1]], **options) == [expected, [1]]


def test_what_sglang_would_drop_from_a_tool_is_warned_of(engines):
    with pytest.warns(UserWarning, match="leaves what a tool returns out"):
        prompt_ids(engines["sglang"], [ASKED], tools=[add])


def test_a_final_assistant_message_is_continued_or_warned_of(engine):
    assert prompt_ids(engine, [BEGUN, ASKED], continue_final_message=True) == [
        templated(BEGUN, continue_final_message=True),
        templated(ASKED, add_generation_prompt=True),
    ]
    with pytest.warns(UserWarning, match="set continue_final_message"):
        assert prompt_ids(engine, [BEGUN]) == [templated(BEGUN, add_generation_prompt=True)]


def test_special_tokens_are_kept_on_request_but_for_the_one_that_ends(engine):
    def text(**options):
        return engine.generate([SCRIPT[:1]], **{"max_tokens": 5, **options})[0].text

    assert text() == "xy"
    assert text(skip_special_tokens=False) == "x<|turn|>y"
    assert text(skip_special_tokens=False, ignore_eos=True) == "x<|turn|>y<|end|>z"
    assert text(skip_special_tokens=False, ignore_eos=True, max_tokens=4) == "x<|turn|>y<|end|>"


def test_a_tokenizers_output_stands_for_its_texts(engine):
    texts = ["a long one", "x"]
    expected = [TOKENIZER.encode(text) for text in texts]
    for options in ({}, {"padding_side": "left", "return_tensors": "pt"}, {"return_tensors": "np"}):
        assert prompt_ids(engine, TOKENIZER(texts, padding=bool(options), **options)) == expected
    assert prompt_ids(engine, TOKENIZER(texts[0])) == expected[:1]


def test_calibration_takes_a_tokenizers_output(saved):
    texts = ["a long one", "x"]
    ours, expected = (
        Engine(saved("llama"), "fp8_tensor", activations="static", calibration=given).generate("a")
        for given in (TOKENIZER(texts, padding=True), texts)
    )
    assert same_rollouts(ours, expected)


@pytest.mark.parametrize("kind", ["local", "served"])
@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ({"question": ["a"]}, {}, "are a dict, which has keys"),
        (SimpleNamespace(columns=["question"]), {}, "keys or columns"),
        ({"input_ids": [[1]], "pixel_values": [0]}, {}, "hold 'pixel_values' beside"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, {}, "shape of input_ids"),
        ([ASKED], {"tools": {"type": "function"}}, "tools must be a list"),
        ([ASKED], {"tools": ["add"]}, "Tool 0 is of type str"),
        ([ASKED], {"tools": [lambda a: a]}, "needs type hints"),
        ([ASKED], {"chat_template_kwargs": "a=1"}, "must be a dictionary"),
        ([ASKED], {"chat_template_kwargs": {"chat_template": "x"}}, "no variable of a template"),
        ([ASKED], {"chat_template_kwargs": {"return_dict": True}}, "no variable of a template"),
        ([ASKED], {"chat_template_kwargs": {"tools": []}}, "an option of its own"),
        ([ASKED], {"continue_final_message": "no"}, "must be true or false"),
        ([ASKED], {"skip_special_tokens": "no"}, "must be true or false"),
    ],
)
def test_what_would_be_misread_is_refused(engines, kind, prompts, options, message):
    with pytest.raises(LowrollError, match=message):
        engines[kind].generate(prompts, **options)


def test_options_that_no_prompt_can_use_are_warned_of(engines):
    with pytest.warns(UserWarning, match="so tools changes nothing"):
        engines["local"].generate(["text"], tools=[add], max_tokens=1)
