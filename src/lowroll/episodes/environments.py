"""What answers the model's turns: the user's environment, or Python functions as tools."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from lowroll.chat import ChatOptions, Tool, is_tool_result
from lowroll.conversation import Conversation, Response
from lowroll.episodes.limits import MAX_CALLS, MAX_MESSAGES, Limits
from lowroll.episodes.tasks import Task, Worker, wait
from lowroll.errors import LowrollError, short_list, short_message

Message = dict[str, Any]

_JSON_TYPES = {
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "boolean": (bool,),
    "array": (list,),
}


class Environment(Protocol):
    """One episode's environment."""

    def step(self, message: Message, /) -> Any:
        """Answer the assistant's message with the next ones, or with None to end. May be async."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What one episode has of its own. Where a field is None, the call's argument holds.

    `finish` is called as `step` is, once the episode has ended, unless with `error` or `abort`.
    """

    environment: Environment | None = None
    messages: list[Message] | None = None
    tools: Sequence[Tool] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    finish: Callable[[], object] | None = None


@dataclass(frozen=True)
class PerEpisode:
    """An `environment` for `run_episodes` that also chooses each episode's prompt and tools.

    Attributes:
        setup: takes an episode's index in the result and its prompt, and returns its `Setup`. It
            may be async.
    """

    setup: Callable[[int, list[Message]], Any]


class Responder(Protocol):
    """An environment as an episode sees it."""

    def answer(
        self, response: Response, conversation: Conversation, worker: Worker
    ) -> Task[list[Message]]:
        """Return the messages that follow a turn, or none to end. A `LowrollError` ends it too."""


class UserEnvironment:
    """The user's environment, which may still be in creation. Its answers are checked."""

    def __init__(self, environment: Future[Any], limits: Limits) -> None:
        self._environment = environment
        self._max_output = limits.max_tool_output

    def answer(
        self, response: Response, conversation: Conversation, worker: Worker
    ) -> Task[list[Message]]:
        environment = yield from wait(self._environment)
        if not callable(getattr(environment, "step", None)):
            raise LowrollError(
                f"The environment is of type {type(environment).__name__}, which has no method "
                "step(message)."
            )
        step = partial(environment.step, deepcopy(response.message))
        answer = yield from wait(worker.call("The environment's step", step))
        if answer is None:
            return []
        messages = _copy_messages([answer] if isinstance(answer, Mapping) else answer)
        if messages is None or len(messages) > MAX_MESSAGES:
            raise LowrollError(
                f"The environment's step returned {type(answer).__name__}, and must return None "
                f"or a list of at most {MAX_MESSAGES:,} messages, each with a role and content."
            )
        for message in messages:
            content = message["content"]
            if is_tool_result(message):
                message["content"] = _tool_output(content, self._max_output)
            elif not isinstance(content, str | list):
                # A template would print it, and special tokens in that would not stay text.
                raise LowrollError(
                    "The environment's step returned a message whose content is of type "
                    f"{type(content).__name__}. It must be a string, or a list of parts."
                )
        return messages


class ToolEnvironment:
    """The environment that runs a turn's tool calls in order, and ends at a turn that has none.

    Whatever goes wrong with a call is told to the model, in the place of its result.
    """

    def __init__(self, tools: Sequence[Tool], limits: Limits) -> None:
        schemas = ChatOptions(tools=tools).tools or []
        self._tools: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {}
        for index, (tool, schema) in enumerate(zip(tools, schemas, strict=True)):
            if not callable(tool):
                raise LowrollError(
                    f"Tool {index} is a schema, which cannot be called. Pass a function, or an "
                    "environment that answers its calls."
                )
            function = schema["function"]
            self._tools[function["name"]] = tool, function["parameters"]["properties"]
        names = Counter(schema["function"]["name"] for schema in schemas)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise LowrollError(f"Several tools are named {short_list(repeated)}. Rename them.")
        self._max_output = limits.max_tool_output

    def answer(
        self, response: Response, conversation: Conversation, worker: Worker
    ) -> Task[list[Message]]:
        calls = response.message.get("tool_calls") or []
        if response.error:
            return [conversation.tool_message(None, _error(response.error))]
        if len(calls) > MAX_CALLS:
            problem = f"A turn may make at most {MAX_CALLS} calls, and none was run."
            return [conversation.tool_message(None, _error(problem))]
        messages = []
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            try:
                result = yield from wait(worker.call(name, self._bind(name, arguments)))
                content = _tool_output(result, self._max_output)
            except LowrollError as error:
                content = _error(str(error))
            messages.append(conversation.tool_message(call, content))
        return messages

    def _bind(self, name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Look a tool up and give it its arguments, or refuse in words that the model can use."""
        if name not in self._tools:
            raise LowrollError(f"There is no tool {name!r:.80}. Use {', '.join(self._tools)}.")
        tool, properties = self._tools[name]
        try:
            inspect.signature(tool).bind(**arguments)
        except TypeError as error:
            raise LowrollError(f"Wrong arguments for {name}: {short_message(error)}.") from error
        for key, value in arguments.items():
            if rule := _broken_rule(value, properties.get(key, {})):
                raise LowrollError(f"Wrong arguments for {name}: {key} must be {rule}.")
        return partial(tool, **deepcopy(arguments))


def _broken_rule(value: Any, schema: Mapping[str, Any]) -> str | None:
    """Say what an argument should be, if it is not. Python would add "1" and "2" to "12"."""
    if value is None and "nullable" in schema:
        return None
    types = _JSON_TYPES.get(str(schema.get("type")))
    if types and type(value) not in types:
        return f"of type {schema['type']}"
    if "enum" in schema and value not in schema["enum"]:
        return f"one of {json.dumps(schema['enum'], ensure_ascii=False, default=str)}"
    return None


def _error(problem: str) -> str:
    return "Error: " + _valid_unicode(problem)


def _copy_messages(messages: Any) -> list[Message] | None:
    """Copy a list of messages, which its owner may go on changing. Return None for all else."""
    if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
        return None
    try:
        return deepcopy(list(map(dict, messages)))
    except (TypeError, RecursionError):
        return None


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
    return has_role and "content" in message


def _tool_output(result: Any, max_characters: int) -> str:
    """Put a tool's result as text, which is JSON for a list or a dictionary, and bound it."""
    try:
        if isinstance(result, dict | list | tuple):
            text = json.dumps(result, ensure_ascii=False, default=str)
        else:
            text = str(result)
    except Exception as error:  # `__str__` is the user's code
        raise LowrollError(f"A tool's result is not text: {short_message(error)}") from error
    if len(text) > max_characters:
        text = (
            f"{text[:max_characters]}\nError: The output has {len(text):,} characters, and only "
            f"the first {max_characters:,} are shown."
        )
    return _valid_unicode(text)


def _valid_unicode(text: str) -> str:
    """Escape lone surrogates, which no tokenizer takes."""
    return text.encode(errors="backslashreplace").decode()
