"""What a chat template does with turns and tools, found by rendering small probe chats."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lowroll.chat import NO_OPTIONS, ChatOptions
from lowroll.conversation.control_tokens import ControlTokens, template_source
from lowroll.conversation.syntaxes import REASONING_TAGS
from lowroll.errors import LowrollError, short_message

Message = Mapping[str, Any]

# A chat template runs Python's operators and methods, so it can raise their errors too.
TEMPLATE_ERRORS = (
    TemplateError,
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)

# These texts stand in probe messages, so that their places can be found. No message can guess them.
QUESTION, THOUGHT, ANSWER, RESULT = (f"{letter}{uuid.uuid4().hex}" for letter in "qtar")
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
PROBE_FUNCTION = {"name": "probe_tool", "arguments": {"text": ANSWER}}
_PROBE_CALL = {"id": "functions.probe_tool:0", "type": "function", "function": PROBE_FUNCTION}
_PROBE_RESULT = {"name": "probe_tool", "tool_call_id": _PROBE_CALL["id"], "content": RESULT}
_PROBE_SCHEMA = {
    "name": "probe_tool",
    "description": "A tool.",
    "parameters": {
        "type": "object",
        "properties": {"text": {"type": "string", "description": "A text."}},
        "required": ["text"],
    },
}
_PROBE_TOOLS = ChatOptions(tools=[{"type": "function", "function": _PROBE_SCHEMA}])


class ChatTemplate:
    """A tokenizer's chat template. Where the tokenizer has none, every probe finds nothing.

    Attributes:
        reasoning_tags: the tags that open and close reasoning, if the template has any.
        is_known_to_rewrite: whether a conversation has warned that it rewrites earlier turns.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.control_tokens = ControlTokens(tokenizer)
        self.is_known_to_rewrite = False
        self._source = template_source(tokenizer)
        self.reasoning_tags = next(
            (tags for cue, tags in REASONING_TAGS.items() if cue in self._source), None
        )

    def render(
        self, messages: Sequence[Message], chat: ChatOptions = NO_OPTIONS, *, prompts: bool = True
    ) -> str:
        """Render messages, and the generation prompt if it `prompts` for another turn."""
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=chat.tools,
                add_generation_prompt=prompts,
                tokenize=False,
                **chat.chat_template_kwargs or {},
            )
        except TEMPLATE_ERRORS as error:
            raise LowrollError(
                f"The messages do not fit the chat template: {short_message(error)}"
            ) from error

    def probe(
        self, messages: Sequence[Message], chat: ChatOptions = NO_OPTIONS, *, prompts: bool = True
    ) -> str:
        """Render messages, or nothing if the template refuses them."""
        try:
            return self.render(messages, chat, prompts=prompts)
        except LowrollError:
            return ""

    @cached_property
    def tools_prompt(self) -> str:
        """A prompt that offers a tool, or nothing if the template does not show tools."""
        text = self.probe([ASKED], _PROBE_TOOLS)
        return text if "probe_tool" in text else ""

    @cached_property
    def turn_opening(self) -> str:
        """The text that opens an assistant's turn, without any reasoning that it begins."""
        asked = self.probe([ASKED], prompts=False).rpartition(QUESTION)[2]
        prompt = self.probe([ASKED]).rpartition(QUESTION)[2]
        added = prompt[len(commonprefix([asked, prompt])) :]  # noqa: RUF071, as these are no paths
        # Some templates have no generation prompt, as they open the turn with the user's message.
        return self._before_reasoning(added) or self._before_reasoning(prompt)

    def _before_reasoning(self, text: str) -> str:
        for tag in self.reasoning_tags or ():
            text = text.partition(tag)[0].rstrip("\n")
        return text

    @cached_property
    def final_closing(self) -> str | None:
        """The control token that closes the assistant's content at the end of a chat."""
        return self._token_after_answer(self.probe([ASKED, ANSWERED], prompts=False))

    @cached_property
    def inner_closing(self) -> str | None:
        """The control token that follows the assistant's content if the user answers it."""
        return self._token_after_answer(self.probe([ASKED, ANSWERED, ASKED]))

    def _token_after_answer(self, text: str) -> str | None:
        match = self.control_tokens.pattern.match(text.partition(ANSWER)[2].lstrip())
        return match[0] if match else None

    @cached_property
    def written_call(self) -> str:
        """A turn that calls the probe's tool, or nothing if the template does not write calls."""
        called = self.with_calls({}, [_PROBE_CALL])
        text = self.probe([ASKED, called], _PROBE_TOOLS, prompts=False).rpartition(QUESTION)[2]
        return text if ANSWER in text else ""

    def with_calls(self, message: Message, calls: Sequence[Message]) -> dict[str, Any]:
        """Give an assistant's message these calls, in the form that the template takes."""
        return _with_calls(message, calls, as_json=self._takes_json_arguments)

    @cached_property
    def _takes_json_arguments(self) -> bool:
        """Whether a dictionary of arguments fails, or comes out as Python prints it."""
        as_dict, as_json = (
            self.probe([ASKED, _with_calls({}, [_PROBE_CALL], as_json)], _PROBE_TOOLS)
            for as_json in (False, True)
        )
        takes_dict = ANSWER in as_dict and str(PROBE_FUNCTION["arguments"]) not in as_dict
        return ANSWER in as_json and not takes_dict

    @cached_property
    def result_role(self) -> str:
        """The role of the message that holds a call's result."""
        called = self.with_calls({}, [_PROBE_CALL])
        return self._role_after(called, _PROBE_RESULT)

    @cached_property
    def error_role(self) -> str:
        """The role of the message that answers a malformed call, which is content."""
        return self._role_after(ANSWERED, {"content": RESULT})

    def _role_after(self, turn: Message, result: Message) -> str:
        # Granite 3.1's template writes any role as it is. Its model knows this one.
        is_granite = "<|tool_call|>" in self.tools_prompt and not self.written_call
        role = "tool_response" if is_granite else "tool"
        text = self.probe([ASKED, turn, {"role": role, **result}], _PROBE_TOOLS)
        return role if RESULT in text else "user"

    @cached_property
    def reasoning_key(self) -> str:
        """The key under which the template looks for a message's reasoning."""
        keys = ("reasoning_content", "reasoning", "thinking")
        read = (key for key in keys if re.search(rf"""[.'"]{key}\b""", self._source))
        return next(read, keys[0])


def _with_calls(message: Message, calls: Sequence[Message], as_json: bool) -> dict[str, Any]:
    def converted(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    written = [converted(call) if as_json else call for call in calls]
    content = message.get("content") or ""
    return {**message, "role": "assistant", "content": content, "tool_calls": written}
