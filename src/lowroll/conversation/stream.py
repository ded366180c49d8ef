"""Reading an assistant's turn, piece by piece, with transformers' response parser."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowroll.errors import LowrollError, short_message

MAX_ARGUMENT_DEPTH = 64

# The parser searches all that it holds after each tag, which is quadratic if a model repeats one.
_CHUNK_CHARS = 256
_CALLS = "tool_calls"
# Response templates have several names for reasoning.
_TEXT_FIELDS = {
    "content": "content",
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning_content"),
}
_PARSING_ERRORS = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Response:
    """An assistant's turn.

    Attributes:
        message: its `role` and `content`, with `reasoning_content` and `tool_calls` if it has any.
        error: why a call is malformed. The message then has no calls, and their text is content.
        raw_content: the content with the text of the calls left in it.
    """

    message: dict[str, Any]
    error: str | None = None
    raw_content: str = ""


@dataclass(frozen=True)
class Delta:
    """A piece of content, a piece of reasoning, or one whole tool call."""

    content: str = ""
    reasoning_content: str = ""
    tool_call: dict[str, Any] | None = None


class TurnGrammar:
    """A response template, compiled for the two passes in which a turn is read.

    The first pass streams, and ends where a call opens. The second reads all the rest at the
    turn's end. So no call is handed out before it is known that none is malformed.
    """

    def __init__(self, template: Mapping[str, Any]) -> None:
        # transformers has this package only since the releases that the engine needs.
        from transformers.utils.chat_parsing.response_templates import load_response_template

        def load(fields: Mapping[str, Any]) -> Any:
            return load_response_template({**template, "defaults": {}, "fields": fields})

        try:
            given = load_response_template(template).fields
            self.calls = given.get(_CALLS)
            if "content" not in given or (self.calls and not self.calls.open_re):
                raise ValueError("it needs a field 'content', and an opening for 'tool_calls'.")
            # Text is taken as it streams, so nothing is kept that could fail when a field closes.
            texts = {
                name: {key: field[key] for key in field if key.startswith(("open", "close"))}
                | {"transform": "{content}"}
                for name, field in template["fields"].items()
                if name in _TEXT_FIELDS
            }
            self.strips = {name: given[name].content_args.get("strip", True) for name in texts}
            self.whole = self.until_calls = self.without_calls = load(texts)
            if self.calls:
                self.whole = load({**texts, _CALLS: template["fields"][_CALLS]})
                rest = {
                    "open_pattern": f"(?P<opening>{self.calls.open_re.pattern})",
                    "content_args": {"strip": False},
                    "transform": ["{opening}", "{content}"],
                }
                self.until_calls = load({**texts, _CALLS: rest})
        except _PARSING_ERRORS as error:
            raise LowrollError(
                f"The response template is not valid: {short_message(error)}"
            ) from error

    @property
    def has_reasoning(self) -> bool:
        return any(_TEXT_FIELDS.get(name) == "reasoning_content" for name in self.whole.fields)


class ResponseStream:
    """Reads one turn's text. However that is cut into pieces, the deltas add up to the response.

    Args:
        grammar: how the turn is written.
        prompt: the end of the prompt, which may have opened the reasoning or begun the content.
        tools: the schemas that give arguments their types. If None, calls stay in the content.
        echo: whether the response includes what the prompt has written of the turn.
    """

    def __init__(
        self, grammar: TurnGrammar, prompt: str, tools: Sequence[Any] | None, echo: bool = False
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._grammar = grammar
        self._tools = list(tools or ())
        self._pieces: dict[str, list[str]] = {name: [] for name in _TEXT_FIELDS.values()}
        self._held_space: dict[str, str] = {}  # for each field that has begun
        template = grammar.without_calls if tools is None else grammar.until_calls
        # Without an anchor, the parser would read the user's text as the assistant's.
        is_anchored = template.start_anchor_re.search(prompt)
        self._parser = ResponseParser(template, prefix=prompt if is_anchored else "")
        self._text_deltas(self._parser.initial_events)
        if not echo:
            self._pieces = {name: [] for name in self._pieces}
            self._held_space = dict.fromkeys(self._held_space, "")

    def feed(self, text: str) -> list[Delta]:
        """Take more text, which shows special tokens, but not the one that ends the turn."""
        chunks = (text[i : i + _CHUNK_CHARS] for i in range(0, len(text), _CHUNK_CHARS))
        return self._text_deltas(event for chunk in chunks for event in self._parser.feed(chunk))

    def finish(self, *, is_cut: bool = False) -> tuple[list[Delta], Response]:
        """End the turn. If it `is_cut` short, a call that is still open is malformed."""
        parsed, events = self._parser.finalize()
        deltas = self._text_deltas(events)
        rest = "".join(parsed.get(_CALLS, ()))
        before = "".join(self._pieces["content"]) + self._held_space.get("content", "")
        calls: list[dict[str, Any]] = []
        error = None
        if rest:
            try:
                calls, events = self._read_calls(rest, is_cut)
            except _PARSING_ERRORS as cause:
                error = f"The tool call is malformed: {_reason(cause)}"
                deltas += self._add("content", rest, strips=False)
            else:
                deltas += self._text_deltas(events) + [Delta(tool_call=call) for call in calls]
        texts = {name: "".join(pieces) for name, pieces in self._pieces.items()}
        message = {"role": "assistant", **texts, _CALLS: calls}
        message = {name: value for name, value in message.items() if value or name == "content"}
        return deltas, Response(message, error, before + rest if rest else texts["content"])

    def _read_calls(self, text: str, is_cut: bool) -> tuple[list[dict[str, Any]], list[Any]]:
        """Parse a text that begins with a call, for its calls and the parser's events."""
        from transformers.utils.chat_parsing import ResponseParser

        field = self._grammar.calls
        if is_cut and field.close_re:
            *_, last = field.open_re.finditer(text)
            if not field.close_re.search(text, last.end()):
                raise ValueError("the turn ends before the call does.")
        parser = ResponseParser(self._grammar.whole, prefix="", tools=self._tools)
        events = parser.feed(text) + parser.finalize()[1]
        found = [
            event["value"] for event in events if "value" in event and event["field"] == _CALLS
        ]
        calls = [call for each in found for call in (each if isinstance(each, list) else [each])]
        if not calls:
            raise ValueError("it names no tool.")
        return list(map(_checked_call, calls)), events

    def _text_deltas(self, events: Iterable[Mapping[str, Any]]) -> list[Delta]:
        deltas = []
        for event in events:
            if event["type"] == "region_chunk" and (name := _TEXT_FIELDS.get(event["field"])):
                deltas += self._add(name, event["text"], self._grammar.strips[event["field"]])
        return deltas

    def _add(self, name: str, text: str, strips: bool) -> list[Delta]:
        """Add to a field. One that `strips` holds whitespace back until more text follows it."""
        if name in self._held_space:
            text = self._held_space[name] + text
        elif strips:
            text = text.lstrip()
        if not text:
            return []
        piece = text.rstrip() if strips else text
        self._held_space[name] = text[len(piece) :]
        self._pieces[name].append(piece)
        delta = Delta(content=piece) if name == "content" else Delta(reasoning_content=piece)
        return [delta] if piece else []


def _checked_call(call: Any) -> dict[str, Any]:
    """Bring a parsed call to the usual shape, if it has a name and arguments that JSON can hold."""
    function = call.get("function", call) if isinstance(call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(function, dict) or not isinstance(name, str) or not name:
        raise ValueError("it names no tool.")
    arguments = function.get("arguments", {} if len(function) == 1 else None)
    if not isinstance(arguments, dict) or "" in arguments:
        raise ValueError("its arguments are not pairs of a name and a value.")
    if exceeds_depth(arguments, MAX_ARGUMENT_DEPTH):
        raise RecursionError
    checked = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    checked |= {"type": "function", "function": {"name": name, "arguments": arguments}}
    json.dumps(checked, ensure_ascii=False, allow_nan=False).encode()
    return checked


def exceeds_depth(value: Any, depth: int) -> bool:
    """Tell whether lists and dictionaries are nested more than `depth` levels deep."""
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return depth == 0 or any(exceeds_depth(item, depth - 1) for item in items)


def _reason(error: Exception) -> str:
    """Word a parsing error for the model, which knows nothing of response templates."""
    if isinstance(error, RecursionError):
        return f"its arguments are nested more than {MAX_ARGUMENT_DEPTH} levels deep."
    if isinstance(error.__cause__, json.JSONDecodeError):
        return f"it is not valid JSON: {error.__cause__}."
    if isinstance(error, KeyError) or "transform" in str(error):
        return "it lacks a name or arguments, or they are not in the required form."
    return short_message(error)
