"""A conversation that grows in tokens: sampled ones stay, and only new messages are tokenized."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

from lowroll.chat import ChatOptions
from lowroll.conversation.chat_template import (
    ANSWER,
    ANSWERED,
    ASKED,
    QUESTION,
    RESULT,
    THOUGHT,
    Message,
)
from lowroll.conversation.response_format import ResponseFormat
from lowroll.conversation.stream import Response, exceeds_depth
from lowroll.errors import LowrollError

MAX_MESSAGE_DEPTH = 100


class Conversation:
    """One episode's messages, and the tokens that the model saw and sampled.

    Call `add_turn`, `bridge` and `add_messages` in turn.

    Attributes:
        messages: the conversation so far.
        ids: its tokens, beginning with the prompt's.
    """

    def __init__(
        self,
        format: ResponseFormat,
        messages: Sequence[Message],
        prompt_ids: Sequence[int],
        chat: ChatOptions,
    ) -> None:
        self.messages = [dict(message) for message in messages]
        self.ids = list(prompt_ids)
        self._format = format
        self._template = format.template
        self._chat = chat
        self._continues = chat.continue_final_message and messages[-1]["role"] == "assistant"
        self._has_reasoned = False
        # A system message may hold switches that the template reads.
        self._opening = [*(first for first in messages[:1] if first["role"] == "system"), ASKED]

    def add_turn(self, token_ids: Sequence[int]) -> Response:
        """Append sampled tokens as they are, and the message that they spell."""
        response = self._format.parse(self.ids, token_ids, self._chat.tools, echo=self._continues)
        self.ids += token_ids
        if self._continues:
            response = _from_beginning(response, self.messages.pop().get("content"))
            self._continues = False
        message = copy.deepcopy(response.message)  # a tool may change its arguments
        if not self._template.written_call:
            message["content"] = response.raw_content  # the template shows calls nowhere else
        self.messages.append(message)
        self._has_reasoned |= "reasoning_content" in message
        return response

    def bridge(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens that close the last turn, hold these messages and open the next turn.

        The messages are rendered after a stand-in for the history, so the cost does not grow with
        it, and it does not matter how the template would rewrite it. Nothing is changed.
        """
        if any(exceeds_depth(message, MAX_MESSAGE_DEPTH) for message in messages):
            raise LowrollError(f"A message is nested more than {MAX_MESSAGE_DEPTH} levels deep.")
        tokens = self._template.control_tokens
        new = tokens.hide(messages)
        for turn in self._stand_ins():
            text = self._template.render([*self._opening, turn, *new], self._chat)
            if (rest := self._after_turn(text, turn)) is not None:
                self._check_shown(turn, new, rest)
                self._warn_if_rewritten(text)
                return tokens.encode(self._without_sampled_closing(rest), follows=self.ids[-1])
        raise LowrollError(
            "The chat template does not show an assistant's content, so no turn can follow one."
        )

    def add_messages(self, messages: Sequence[Message], ids: Sequence[int]) -> None:
        """Append messages, with the tokens that `bridge` gave for them."""
        self.messages += map(dict, messages)
        self.ids += ids

    def tool_message(self, call: Message | None, content: str) -> dict[str, Any]:
        """Build the message that shows a call's result, or the error of a malformed call (None)."""
        if call is None:
            return {"role": self._template.error_role, "content": content}
        link = {"tool_call_id": call["id"]} if "id" in call else {}
        name = call["function"]["name"]
        return {"role": self._template.result_role, "name": name, **link, "content": content}

    def _stand_ins(self) -> list[Message]:
        """List messages that can take the last turn's place, the most faithful first."""
        thought = {self._template.reasoning_key: THOUGHT} if self._has_reasoned else {}
        plain = {**ANSWERED, **thought}
        if not (self._template.written_call and "tool_calls" in self.messages[-1]):
            return [plain]
        # Some templates head a result with the name of its call.
        calls = [
            {**call, "function": {"name": call["function"]["name"], "arguments": {"text": ANSWER}}}
            for call in self._template.control_tokens.hide(self.messages[-1]["tool_calls"])
        ]
        return [self._template.with_calls(thought, calls), plain]

    def _after_turn(self, text: str, turn: Message) -> str | None:
        """Return the rendered text that follows what a model would write of a stand-in."""
        _, found, rest = text.rpartition(ANSWER)
        if not found or "tool_calls" not in turn:
            return rest if found else None
        ends = {*self._format.end_tokens.values(), self._template.inner_closing}
        tokens = self._template.control_tokens.pattern.finditer(rest)
        end = next((token.start() for token in tokens if token[0] in ends), len(rest))
        # Where no token closes a turn, the first that could lies beyond some new message.
        is_only_call = self._template.written_call.rpartition(ANSWER)[2].startswith(rest[:end])
        return rest[end:] if is_only_call else None

    def _check_shown(self, turn: Message, messages: Sequence[Message], text: str) -> None:
        """Refuse a message that the template has left out of `text`."""
        for index, message in enumerate(messages):
            content = message.get("content")
            if isinstance(content, str) and content.strip() not in text:  # or it was only escaped
                marked = [*messages[:index], {**message, "content": RESULT}, *messages[index + 1 :]]
                if RESULT not in self._template.probe([*self._opening, turn, *marked], self._chat):
                    raise LowrollError(
                        f"The chat template leaves out a message with the role "
                        f"{message.get('role')!r:.40} here. Give it another role, such as 'user'."
                    )

    def _without_sampled_closing(self, text: str) -> str:
        """Leave out the token that closes the turn, if the model has sampled it."""
        sampled = self._format.end_tokens.get(self.ids[-1])
        if sampled is None:
            return text
        # gpt-oss ends an answer with one token, which its template replaces later on.
        is_final = sampled == self._template.final_closing
        for closing in (sampled, self._template.inner_closing if is_final else None):
            if closing and text.lstrip().startswith(closing):
                return text.partition(closing)[2]
        return text

    def _warn_if_rewritten(self, text: str) -> None:
        """Warn once if `text`, in which messages follow a stand-in, shows that turn changed."""
        if self._template.is_known_to_rewrite:
            return
        prompt = self._template.probe(self._opening, self._chat).rpartition(QUESTION)[2]
        keeps_prompt = text.rpartition(QUESTION)[2].startswith(prompt.rstrip())
        if not keeps_prompt or (self._has_reasoned and THOUGHT not in text):
            self._template.is_known_to_rewrite = True
            warnings.warn(
                "This chat template rewrites earlier turns, as by dropping their reasoning. "
                "Episodes keep the tokens that were sampled, so the model sees more of its "
                "earlier turns than apply_chat_template would show it.",
                stacklevel=1,
            )


def _from_beginning(response: Response, beginning: Any) -> Response:
    """Drop what a template has written before the content with which a message was begun."""

    def trimmed(content: str) -> str:
        return content[max(content.find(beginning), 0) :] if isinstance(beginning, str) else content

    message = {**response.message, "content": trimmed(response.message["content"])}
    return Response(message, response.error, trimmed(response.raw_content))
