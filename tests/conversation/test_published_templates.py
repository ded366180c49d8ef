"""Episodes on the chat templates that TRL collects from published models."""

import json
import re

import pytest
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from lowroll.chat import ChatOptions
from lowroll.conversation import Conversation, ResponseFormat

import tiny
from outside import python_of
from peers import TRL

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:This chat template rewrites")]

# The syntax of each template's calls, by a pattern for its file's name. The others have none.
SYNTAXES = {
    "json": r"qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_instruct.*|_thinking.*)?",
    "function_tags": r"qwen3_(\d|coder).*|nemotron.*",
    "key_value_tags": r"glm.*|laguna.*",
    "invoke_tags": r"deepseekv4.*",
    "harmony": r"gptoss",
    "deepseek": r"deepseekv3(_v[2456])?",
    "gemma": r"gemma4.*|diffusion_gemma",
    "mistral": r"mistral_(large|medium).*",
    "bare_json": r"llama3_[12]",
    "python": r"lfm2_(2_5.*|v2)",
}
if "python-call-list" not in CONTENT_PARSERS:
    del SYNTAXES["python"]
# These take only lists of parts as content.
VISION = r"idefics.|llava_next|smolvlm"
# The tokenizers are not at hand, so whatever looks like a control token is made one.
TOKEN = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|\[/?[A-Z_]{4,}\]|</assistant>|<\w+_of_\w+>"

ARGUMENTS = {"city": 'São "P"\n  x', "zip": "01234", "days": 3, "exact": True, "hours": [1, 2]}
TYPES = {str: "string", int: "integer", bool: "boolean", list: "array"}
PROPERTIES = {k: {"type": TYPES[type(v)], "description": k} for k, v in ARGUMENTS.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
SCHEMA = {"name": "weather", "description": "Look it up.", "parameters": PARAMETERS}
CHAT = ChatOptions(
    tools=[{"type": "function", "function": SCHEMA}],
    chat_template_kwargs={"enable_thinking": True},
)
ASKED = [{"role": "user", "content": "Will it rain?"}]


@pytest.fixture(scope="module")
def formats():
    (folder,) = python_of(TRL).parents[1].glob("lib/*/site-packages/trl/chat_templates")
    formats = {}
    for path in sorted(folder.glob("*.jinja")):
        if "training" not in path.stem and not re.fullmatch(VISION, path.stem):
            tokenizer = tiny.tokenizer()
            tokenizer.chat_template = source = path.read_text(encoding="utf-8")
            tokens = sorted(set(re.findall(TOKEN, source)))
            tokenizer.add_special_tokens(
                {"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": tokens}
            )
            formats[path.stem] = ResponseFormat(tokenizer)
    assert len(formats) > 100
    return formats


def render(format, messages):
    return format.tokenizer.apply_chat_template(
        messages,
        tools=CHAT.tools,
        add_generation_prompt=True,
        tokenize=False,
        **CHAT.chat_template_kwargs,
    )


def start(format):
    return Conversation(format, ASKED, format.tokenizer.encode(render(format, ASKED)), CHAT)


def test_each_template_gets_its_syntax(formats):
    expected = {
        name: next((s for s, names in SYNTAXES.items() if re.fullmatch(names, name)), None)
        for name in formats
    }
    assert {name: format.syntax for name, format in formats.items()} == expected


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_calls_are_read_back_and_results_follow_as_the_template_writes_them(formats, syntax):
    count = 1 if syntax in ("harmony", "bare_json") else 2
    arguments = ARGUMENTS | ({"city": "São"} if syntax == "python" else {})  # some do not escape
    functions = [{"name": "weather", "arguments": arguments | {"days": i}} for i in range(count)]
    calls = [{"type": "function", "function": function} for function in functions]
    turn = {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": calls}
    for name, format in formats.items():
        if format.syntax != syntax:
            continue
        conversation = start(format)
        results = [conversation.tool_message(call, f"Dry {i}") for i, call in enumerate(calls)]
        prompt, whole = (
            render(format, ASKED),
            render(format, [*ASKED, format.adapt(turn), *results]),
        )
        written = whole.partition("rain?")[2]
        opening = prompt.partition("rain?")[2]
        if not written.startswith(opening):  # the template drops the reasoning that it begins
            opening = opening.partition("<think>")[0].partition("<|channel>")[0]
            conversation.ids = format.tokenizer.encode(
                prompt.partition("rain?")[0] + "rain?" + opening
            )
        ids = format.tokenizer.encode(written.removeprefix(opening))
        end = next(i for i, token in enumerate(ids) if token in format.end_tokens)

        response = conversation.add_turn(ids[: end + 1])
        shows_reasoning = {"reasoning_content": "Ask."} if "Ask." in whole else {}
        expected = {"role": "assistant", "content": "", **shows_reasoning, "tool_calls": calls}
        assert json.dumps(response.message, sort_keys=True) == json.dumps(
            expected, sort_keys=True
        ), (name, response)
        assert conversation.bridge(results) == ids[end + 1 :], name
        assert all(result["content"] in whole for result in results), name


def test_a_user_follows_an_answer_as_the_template_writes_it(formats):
    reply = [{"role": "user", "content": "Sure?"}]
    for name, format in formats.items():
        whole = render(format, [*ASKED, {"role": "assistant", "content": "Maybe"}, *reply])
        expected = format.tokenizer.encode(whole.partition("Maybe")[2])
        conversation = start(format)
        conversation.add_turn(format.tokenizer.encode("Maybe"))
        assert conversation.bridge(reply) == expected, name


def test_a_continued_message_is_read_whole(formats):
    begun = [*ASKED, {"role": "assistant", "content": "It may"}]
    for name, format in formats.items():
        ids = format.tokenizer.apply_chat_template(
            begun, continue_final_message=True, return_dict=False
        )
        conversation = Conversation(format, begun, ids, ChatOptions(continue_final_message=True))
        conversation.add_turn(format.tokenizer.encode(" rain.<eos>"))
        assert conversation.messages == [*ASKED, {**begun[1], "content": "It may rain."}], name


def test_the_error_of_a_malformed_call_reaches_the_model(formats):
    for name, format in formats.items():
        conversation = start(format)
        conversation.add_turn(format.tokenizer.encode("Oops"))
        ids = conversation.bridge([conversation.tool_message(None, "Try again")])
        assert "Try again" in format.tokenizer.decode(ids), name
