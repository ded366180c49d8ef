"""The choices of /v1/chat/completions."""

import json
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lowroll.conversation import Delta, ResponseFormat, ResponseStream
from lowroll.rollout import Rollout
from lowroll.server.choices.base import ChoiceBuilder, openai_logprob
from lowroll.server.detokenizer import TextDelta
from lowroll.server.protocol import ChatCompletionRequest


class ChatChoiceBuilder(ChoiceBuilder):
    """A choice whose message is the sample's text, and whose logprobs are an object a token."""

    def _format(self, delta: TextDelta) -> dict[str, Any]:
        role = {"role": "assistant"} if delta.is_first else {}
        return {"delta" if self.body.stream else "message": role | self._message(delta)}

    def _message(self, delta: TextDelta) -> dict[str, Any]:
        """Return what a delta adds to the message."""
        return {"content": delta.text}

    def _format_logprobs(self, delta: TextDelta) -> dict[str, Any]:
        content = [
            openai_logprob(token) | {"top_logprobs": list(map(openai_logprob, top))}
            for token, top in self._token_logprobs(delta)
        ]
        return {"content": content}


@dataclass
class ParsedChatChoiceBuilder(ChatChoiceBuilder):
    """A choice whose text, special tokens included, is split into reasoning, content and calls.

    Calls come whole, in the last delta. A malformed one stays in the content.
    """

    body: ChatCompletionRequest
    format: ResponseFormat

    def __post_init__(self) -> None:
        super().__post_init__()
        self._has_calls = False

    @cached_property
    def _stream(self) -> ResponseStream:
        return self.format.stream(self._prompt_ids, self.body.callable_tools)

    def _message(self, delta: TextDelta) -> dict[str, Any]:
        parts = self._parse(delta)
        message: dict[str, Any] = {"content": "".join(part.content for part in parts)}
        reasoning = "".join(part.reasoning_content for part in parts)
        if reasoning and self.body.include_reasoning is not False:
            # vLLM's name for it is the first, and that of SGLang and DeepSeek the second.
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := [part.tool_call for part in parts if part.tool_call]:
            self._has_calls = True
            calls = calls if self.body.parallel_tool_calls else calls[:1]
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._call(*each) for each in enumerate(calls)]
        return message

    def _parse(self, delta: TextDelta) -> list[Delta]:
        if not delta.is_last:
            return self._stream.feed(delta.text)
        text = delta.text
        if self.body.include_stop_str_in_output:  # The parser takes a turn without its end.
            text = text.removesuffix(self.format.end_tokens.get(delta.ids[-1], ""))
        is_cut = self.sample.result.finish_reason != "stop"
        return self._stream.feed(text) + self._stream.finish(is_cut=is_cut)[0]

    def _call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        """Lay out a call as OpenAI does. Some models write the id themselves."""
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return ({"index": index} if self.body.stream else {}) | {
            "id": call.get("id") or f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": call["function"]["name"], "arguments": arguments},
        }

    def _final_fields(self, rollout: Rollout) -> dict[str, Any]:
        fields = super()._final_fields(rollout)
        if self._has_calls and rollout.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields
