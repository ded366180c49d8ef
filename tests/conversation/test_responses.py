"""Reading a sampled turn: every syntax, malformed calls, streaming, and templates of one's own."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lowroll import LowrollError
from lowroll.chat import ChatOptions
from lowroll.conversation import ResponseFormat
from lowroll.conversation.syntaxes import CALL_SYNTAXES, REASONING_TAGS, build_template

import tiny
from chats import ASKED, TEMPLATE, TOOL_TEMPLATE, add

TOOLS = ChatOptions(tools=[add]).tools
ADD = {"name": "add", "arguments": {"a": 1}}
CALL = f"<tool_call>{json.dumps(ADD)}</tool_call>"
# A call of add(a=1) in each syntax, cut where a model's tokens would be. DeepSeek's bars are "¦".
CALLS = {
    "json": ["<tool_call>", '\n{"name": "add", "arguments": ', '{"a": 1}', "}\n", "</tool_call>"],
    "json_list": ["<|tool_call|>", '[{"name": "add", "arguments": ', '{"a": 1}', "}]"],
    "function_tags": [
        *("<tool_call>", "\n<function=add>\n", "<parameter=a>\n", "1", "\n</parameter>"),
        *("\n</function>\n", "</tool_call>"),
    ],
    "key_value_tags": [
        *("<tool_call>", "add", "<arg_key>a</arg_key>", "<arg_value>1", "</arg_value>"),
        "</tool_call>",
    ],
    "invoke_tags": [
        *("<minimax:tool_call>", '\n<invoke name="add">\n', '<parameter name="a">', "1"),
        *("</parameter>\n", "</invoke>", "\n</minimax:tool_call>"),
    ],
    "harmony": [
        *("<|start|>assistant", "<|channel|>commentary", " to=functions.add"),
        *(" <|constrain|>json", "<|message|>", '{"a": 1}'),
    ],
    "deepseek": [
        *("<¦tool▁calls▁begin¦>", "<¦tool▁call▁begin¦>", "add", "<¦tool▁sep¦>", '{"a": 1}'),
        *("<¦tool▁call▁end¦>", "<¦tool▁calls▁end¦>"),
    ],
    "kimi": [
        *("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "functions.add:0"),
        *("<|tool_call_argument_begin|>", '{"a": 1}', "<|tool_call_end|>"),
        "<|tool_calls_section_end|>",
    ],
    "gemma": ["<|tool_call>", "call:add", "{a:1}", "<tool_call|>"],
    "mistral": ["[TOOL_CALLS]", "add", "[ARGS]", '{"a": 1}'],
    "bare_json": ["<|python_tag|>", '{"name": "add", "parameters": ', '{"a": 1}', "}"],
}
CALLS["deepseek"] = [piece.replace("¦", "\uff5c") for piece in CALLS["deepseek"]]


def format_of(chat_template=TOOL_TEMPLATE, response_template=None):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = chat_template
    return ResponseFormat(tokenizer, response_template)


def reasoning_tags(syntax):
    return REASONING_TAGS["<|channel|>analysis" if syntax == "harmony" else "think>"]


@cache
def format_in(syntax):
    template = build_template("assistant: ", reasoning_tags(syntax), CALL_SYNTAXES[syntax])
    return format_of(response_template=template)


def parse(format, text, tools=TOOLS, prompt="<|turn|>assistant: "):
    return format.parse(format.tokenizer.encode(prompt), format.tokenizer.encode(text), tools)


def functions(response):
    return [call["function"] for call in response.message.get("tool_calls", ())]


def test_a_turn_is_split_into_reasoning_content_and_calls():
    format = format_of()
    assert (format.syntax, format.supports_tools, format.has_reasoning) == ("json", True, True)
    response = parse(format, f"<think>\nHm.\n</think>\n\nWait.\n{CALL}\n{CALL}<|end|>")
    assert response.error is None
    assert response.message == {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"type": "function", "function": ADD}] * 2,
    }


@pytest.mark.parametrize("syntax", CALLS)
def test_each_syntax_reads_its_call_and_no_part_of_one(syntax):
    format, text = format_in(syntax), "".join(CALLS[syntax])
    response = parse(format, f"Wait.{text}<|end|>")
    assert (response.message["content"], functions(response)) == ("Wait.", [ADD])
    for length in range(len(text)):
        assert functions(parse(format, text[:length])) in ([], [ADD]), text[:length]


@pytest.mark.parametrize("syntax", CALLS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(data=st.data())
def test_any_text_is_read_and_its_deltas_add_up_however_it_is_cut(syntax, data):
    format = format_in(syntax)
    pieces = [*CALLS[syntax], "".join(CALLS[syntax]), *reasoning_tags(syntax), *"\n é<{"]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=10)))
    size = data.draw(st.integers(1, 9))
    expected = parse(format, text + "<|end|>")

    stream = format.stream(format.tokenizer.encode("<|turn|>assistant: "), TOOLS)
    deltas = [delta for i in range(0, len(text), size) for delta in stream.feed(text[i : i + size])]
    last, response = stream.finish()
    deltas += last
    assert response == expected
    for field in ("content", "reasoning_content"):
        assert "".join(getattr(d, field) for d in deltas) == response.message.get(field, "")
    assert [d.tool_call for d in deltas if d.tool_call] == response.message.get("tool_calls", [])


def test_text_streams_before_the_turn_ends():
    format = format_of()
    stream = format.stream(format.tokenizer.encode("<|turn|>assistant: "), TOOLS)
    assert [delta.reasoning_content for delta in stream.feed("<think>Hm</th")] == ["Hm"]
    assert [delta.content for delta in stream.feed("ink>It is <tool")] == ["It is"]


def nested(depth):
    return '{"name": "add", "arguments": {"a": ' + "[" * depth + "]" * depth + "}}"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("", "not valid JSON"),
        ("add(1)", "not valid JSON"),
        ("[]", "names no tool"),
        ('{"name": 3}', "names no tool"),
        ('{"arguments": {}}', "names no tool"),
        ('{"name": "add", "arguments": [1]}', "not pairs"),
        ('{"name": "add", "parameters": {"a": 1}}', "not pairs"),
        ('{"name": "add", "arguments": {"a": NaN}}', "not JSON compliant"),
        ('{"name": "add", "arguments": {"a": "\\ud800"}}', "surrogates"),
        pytest.param(nested(64), "more than 64 levels", id="deep"),
        pytest.param(nested(5000), "more than 64 levels", id="deeper than Python's stack"),
    ],
)
def test_a_malformed_call_keeps_all_calls_as_content(body, reason):
    content = f"Wait.\n{CALL}<tool_call>{body}</tool_call>"
    response = parse(format_in("json"), f"<think>Hm.</think>{content}<|end|>")
    assert response.message == {"role": "assistant", "content": content, "reasoning_content": "Hm."}
    assert reason in response.error


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("<tool_call>add</tool_call><|end|>", "lacks a name"),
        ("<tool_call><function=add><parameter=a>1</function></tool_call><|end|>", "not pairs"),
        ("<tool_call><function=add>\n", "ends before the call does"),
    ],
)
def test_broken_tags_are_no_call_with_fewer_arguments(text, reason):
    assert reason in parse(format_in("function_tags"), text).error


def test_a_call_may_have_no_arguments():
    response = parse(format_in("json"), '<tool_call>{"name": "now"}</tool_call>')
    assert functions(response) == [{"name": "now", "arguments": {}}]


def test_calls_stay_text_without_tools_and_inside_reasoning():
    response = parse(format_in("json"), f"<think>Hm.</think>{CALL}<|end|>", tools=None)
    assert response.message == {"role": "assistant", "content": CALL, "reasoning_content": "Hm."}
    response = parse(format_in("json"), f"<think>{CALL}</think><|end|>")
    assert response.message == {"role": "assistant", "content": "", "reasoning_content": CALL}


def test_only_the_prompts_own_turn_can_open_reasoning():
    format = format_of(TOOL_TEMPLATE.replace("assistant: {%", "assistant: <think>\n{%"))
    prompt = format.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)
    assert parse(format, "Hm.</think>4", prompt=prompt).message["reasoning_content"] == "Hm."
    for prompt in ("<|turn|>user: <think><|end|><|turn|>assistant: ", "<tool_call><think>"):
        assert parse(format, "4", prompt=prompt).message == {"role": "assistant", "content": "4"}


def test_a_continued_message_gives_only_its_new_text():
    response = parse(format_of(), " 4<|end|>", prompt="<|turn|>assistant: It is")
    assert response.message["content"] == " 4"


OWN = {
    "defaults": {"role": "assistant", "tool_calls": []},
    "start_anchor": "assistant: ",
    "fields": {
        "thinking": {"open": "((", "close": "))", "optional": False},
        "score": {"open": "#", "close": "#", "content": "int"},
        "tool_calls": {"open": "<call>", "close": "</call>", "content": "json", "repeats": True},
        "content": {"close": "<|turn|>"},
    },
}


def test_the_tokenizers_own_response_template_is_used_unless_one_is_given():
    tokenizer = format_of().tokenizer
    tokenizer.response_template = OWN
    text = f"((Hm.)) Wait. <call>{json.dumps(ADD)}</call><|end|>"
    for _ in range(2):
        response = parse(ResponseFormat(tokenizer), text)
        assert (response.message["reasoning_content"], functions(response)) == ("Hm.", [ADD])
    assert parse(ResponseFormat(tokenizer), "#x#<|turn|>").message["content"] == "#x#"
    given = build_template("assistant: ", None, CALL_SYNTAXES["json"])
    assert functions(parse(ResponseFormat(tokenizer, given), CALL)) == [ADD]


@pytest.mark.parametrize(
    "template",
    [
        "qwen3",
        {},
        {**OWN, "fields": {"thinking": OWN["fields"]["thinking"]}},
        {**OWN, "fields": {"content": {"close_pattern": "("}}},
    ],
)
def test_a_faulty_response_template_is_refused(template):
    with pytest.raises(LowrollError, match="The response template is not valid"):
        format_of(response_template=template)


@pytest.mark.parametrize(
    ("chat_template", "remedy"),
    [(None, "chat_template"), ("{{ messages }}", "chat_template"), (TEMPLATE, "response_template")],
)
def test_tools_are_refused_with_the_remedy(chat_template, remedy):
    format = format_of(chat_template)
    assert not format.supports_tools
    with pytest.raises(LowrollError, match=remedy):
        format.require_tools()
    assert parse(format, f" {CALL}\n<|end|>").message["content"] == f" {CALL}\n"


def test_the_manuals_response_template_works_once_it_is_saved(tmp_path):
    page = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(tokenizer\..*?)```", page, flags=re.DOTALL)
    exec(example, {"tokenizer": format_of(TEMPLATE).tokenizer, "folder": tmp_path})
    format = ResponseFormat(AutoTokenizer.from_pretrained(tmp_path))
    assert format.supports_tools
    assert functions(parse(format, f"<call>{json.dumps(ADD)}</call><|end|>")) == [ADD]
