"""The ways in which models write reasoning and tool calls, as fields of response templates.

transformers' `ResponseParser` interprets them. None is tied to a model's name: a chat template
gets the first that reads back a call which the template itself has written.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallSyntax:
    """How tool calls are written.

    Attributes:
        field: the response template's `tool_calls` field.
        markup: a pattern for what stands around calls or content, and belongs to neither.
        anchors: where the assistant goes on after a tool's result, if not at a generation prompt.
        end_tokens: the tokens with which the model ends a turn, beside the template's usual one.
        cue: the tag that a chat template tells the model to use, if it writes no calls itself.
        write: a function that writes calls for such a template.
    """

    field: Mapping[str, Any]
    markup: str | None = None
    anchors: tuple[str, ...] = ()
    end_tokens: tuple[str, ...] = ()
    cue: str | None = None
    write: Callable[[Sequence[Mapping[str, Any]]], str] | None = None


_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _json(open: str, close: str | None, **more: Any) -> dict[str, Any]:
    """Describe a call whose opening holds its name, and whose body holds its arguments as JSON."""
    closing = {"close_pattern": close} if close else {}
    return {"open_pattern": open, **closing, "content": "json", "transform": _NAMED, **more}


def _tags(open: str, close: str, argument: str) -> dict[str, Any]:
    """Describe a call with a tag for each argument.

    Stray text, with all that follows it, becomes a nameless argument, which is then refused.
    """
    pattern = rf"{argument}|(?P<key>)(?P<value>\S.*)"
    return _json(open, close, content="xml-inline", content_args={"tag_pattern": pattern})


def _write_json(functions: Sequence[Mapping[str, Any]]) -> str:
    calls = (json.dumps(function, ensure_ascii=False) for function in functions)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def _write_json_list(functions: Sequence[Mapping[str, Any]]) -> str:
    # Granite 3.1 writes this plain tag, although its system prompt asks for the special token.
    return "<tool_call>" + json.dumps(functions, ensure_ascii=False)


_EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
_WHOLE = {"type": "function", "function": "{content}"}
_BAR = "\uff5c"  # DeepSeek's tokens have a full-width bar
_DEEPSEEK = f"<{_BAR}tool▁{{}}{_BAR}>".format
_INVOKE = f"(?:{_BAR}DSML{_BAR} ?)?"
_INVOKES = f"(?:{_BAR}DSML{_BAR} ?\\w*calls|minimax:tool_call)"

# A name is optional in most openings, so that a call without one is malformed, and is no content.
CALL_SYNTAXES = {
    "json": CallSyntax(
        _json("<tool_call>", "</tool_call>", transform=_WHOLE),
        cue="<tool_call>",
        write=_write_json,
    ),
    "json_list": CallSyntax(
        _json(r"<\|tool_call\|>|<tool_call>", None, transform=_EACH, transform_each=True),
        cue="<|tool_call|>",
        write=_write_json_list,
    ),
    "function_tags": CallSyntax(
        _tags(
            r"<tool_call>(?:\s*<function=(?P<name>[^>\n]+)>)?",
            r"(?:</function>\s*)?</tool_call>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        )
    ),
    "key_value_tags": CallSyntax(
        _tags(
            r"<tool_call>\s*(?P<name>[^\s<]*)",
            "</tool_call>",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        end_tokens=("<|observation|>",),
    ),
    "invoke_tags": CallSyntax(
        _tags(
            rf'(?:<{_INVOKES}>\s*)?<{_INVOKE}invoke name="(?P<name>[^"]*)">|<{_INVOKES}>',
            f"</{_INVOKE}invoke>",
            rf'<{_INVOKE}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_INVOKE}parameter>',
        ),
        markup=f"</{_INVOKES}>",
    ),
    "harmony": CallSyntax(
        _json(
            r"(?:(?:^|<\|start\|>assistant)(?:<\|channel\|>\w+)?|<\|channel\|>\w+)"
            r" to=(?:functions\.)?(?P<name>[^\s<]*)(?:.{0,80}?<\|message\|>)?",
            None,
        ),
        markup=r"<\|end\|>|<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>",
        end_tokens=("<|call|>",),
    ),
    "deepseek": CallSyntax(
        _json(
            rf"(?:{_DEEPSEEK('calls▁begin')}|{_DEEPSEEK('call▁begin')})+"
            rf"(?:function{_DEEPSEEK('sep')}(?P<name>[^\s{{]+)\s*```json"
            rf"|(?P<name>[^\s<]+){_DEEPSEEK('sep')})?",
            f"(?:```)?{_DEEPSEEK('call▁end')}",
        ),
        markup=_DEEPSEEK("calls▁end"),
        anchors=(_DEEPSEEK("output▁end"), _DEEPSEEK("outputs▁end")),
    ),
    "kimi": CallSyntax(
        _json(
            r"(?:<\|tool_calls?(?:_section)?_begin\|>\s*)+(?:(?P<id>(?:functions\.)?"
            r"(?P<name>[^\s<]+):\d+)\s*<\|tool_call_argument_begin\|>)?",
            r"<\|tool_call_end\|>",
            transform={"id": "{id}", **_NAMED},
        ),
        markup=r"<\|tool_calls_section_end\|>",
    ),
    "gemma": CallSyntax(
        _json(
            r"<\|tool_call>(?:call:(?P<name>[^\s{<]+))?",
            r"<tool_call\|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        anchors=("<tool_response|>",),
        end_tokens=("<|tool_response>",),
    ),
    "mistral": CallSyntax(
        _json(r"\[TOOL_CALLS\](?:(?P<name>[^\s\[]+)\[ARGS\])?", r"(?=\[TOOL_CALLS\])"),
        anchors=("[/TOOL_RESULTS]",),
    ),
    "bare_json": CallSyntax(
        _json(r'(?:^|<\|python_tag\|>)\s*\{"name": ?"(?P<name>[^"]*)", ?"parameters":', r"\}\s*\Z"),
        end_tokens=("<|eom_id|>",),
    ),
    "python": CallSyntax(
        _json(
            r"<\|tool_call_start\|>",
            r"<\|tool_call_end\|>",
            content="python-call-list",  # transformers 5.19 lacks it, and so skips this syntax
            transform=_EACH,
            transform_each=True,
        )
    ),
}

# The tags around reasoning, by a text that only a chat template with these tags holds.
REASONING_TAGS = {
    "think>": ("<think>", "</think>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "<|channel|>analysis": ("<|channel|>analysis<|message|>", "<|end|>"),
    "<|channel>thought": ("<|channel>thought", "<channel|>"),
}


def build_template(
    anchor_pattern: str, reasoning_tags: tuple[str, str] | None, calls: CallSyntax | None
) -> dict[str, Any]:
    """Put a response template together. Content keeps its whitespace unless tags delimit it."""
    is_verbatim = reasoning_tags is None and (calls is None or "close_pattern" not in calls.field)
    fields: dict[str, Any] = {"content": {"content_args": {"strip": not is_verbatim}}}
    if reasoning_tags:
        fields["reasoning_content"] = dict(zip(("open", "close"), reasoning_tags, strict=True))
        # Some templates skip reasoning by writing its closing tag alone.
        anchor_pattern = rf"(?:{anchor_pattern})(?:\s*{re.escape(reasoning_tags[1])})?"
    if calls:
        fields["tool_calls"] = {**calls.field, "repeats": True}
        if calls.markup:
            fields["content"]["close_pattern"] = calls.markup
    return {"start_anchor_pattern": anchor_pattern, "fields": fields}
