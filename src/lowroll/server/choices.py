"""Building a response's choices from samples: whole, or delta by delta as they grow."""

import base64
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowroll.engine.processor import PromptLogprobs
from lowroll.engine.sampler import SampleState, TopLogprobs
from lowroll.engine.text import TextProcessor
from lowroll.rollout import Rollout
from lowroll.server.detokenizer import IncrementalDetokenizer, TextDelta
from lowroll.server.protocol import AnyCompletionRequest


@dataclass(frozen=True)
class _TokenLogprobs:
    """A token as logprobs show it, with the likeliest ones at its position."""

    text: str
    logprob: float | None
    top: list[tuple[str, float]]


@dataclass
class ChoiceBuilder(ABC):
    """The builder of one sample's choice. A subclass lays out its text and its logprobs.

    `prompt_scores` are given if the prompt is echoed with logprobs.
    """

    index: int
    sample: SampleState
    body: AnyCompletionRequest
    text: TextProcessor
    prompt_scores: PromptLogprobs | None

    def __post_init__(self) -> None:
        self._detokenizer = IncrementalDetokenizer(self.sample, self.body, self.text)
        self.num_sent_tokens = 0

    @abstractmethod
    def _format_text(self, delta: TextDelta) -> dict[str, Any]:
        """Return the choice's fields that hold a delta's text."""

    @abstractmethod
    def _format_logprobs(self, delta: TextDelta) -> dict[str, Any]:
        """Return the choice's `logprobs` for a delta's tokens."""

    def next_delta(self) -> dict[str, Any] | None:
        """Return what is new in the choice since the last call, if anything is."""
        if (delta := self._detokenizer.next_delta()) is None:
            return None
        choice = {"index": self.index, "finish_reason": None, **self._format_text(delta)}
        choice["logprobs"] = self._format_logprobs(delta) if self.body.wants_logprobs else None
        prompt_length = self.sample.prompt_length
        new_ids = delta.ids[prompt_length + self.num_sent_tokens :]
        self.num_sent_tokens += len(new_ids)
        if self.body.return_token_ids:
            choice["token_ids"] = new_ids
            if delta.is_first:
                choice["prompt_token_ids"] = delta.ids[:prompt_length]
        return choice | self._final_fields(self.sample.result) if delta.is_last else choice

    def _final_fields(self, rollout: Rollout) -> dict[str, Any]:
        """Return the fields that only a choice's last delta has."""
        reason = "length" if self.body.max_tokens == 0 else rollout.finish_reason
        fields: dict[str, Any] = {"finish_reason": reason}
        if self.body.return_weight_version:
            fields |= {"weight_version": rollout.version, "later_versions": rollout.later_versions}
        if self.body.return_routed_experts:
            fields["routed_experts"] = None
            if rollout.experts is not None:
                np.save(file := io.BytesIO(), rollout.experts.numpy())
                fields["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return fields

    def _token_logprobs(self, delta: TextDelta) -> Iterator[_TokenLogprobs]:
        """Yield the text, the logprob and the top logprobs of each of a delta's tokens."""
        for position, token_text in zip(delta.positions, delta.token_texts, strict=True):
            chosen = delta.ids[position]
            logprob, top_ids = self._logprobs_at(position)
            text = self._display_text(chosen, token_text)
            top = [
                (text if token == chosen else self._display_text(token), value)
                for token, value in top_ids
            ]
            yield _TokenLogprobs(text, logprob, top)

    def _logprobs_at(self, position: int) -> tuple[float | None, TopLogprobs]:
        """Return the logprob at a position of the prompt or the sample, and the top ones there."""
        sample = self.sample
        if (index := position - sample.prompt_length) >= 0:
            return sample.logprobs[index], sample.top_logprobs[index] if sample.num_top else []
        scores = self.prompt_scores
        if scores and 0 < position <= len(scores.logprobs):  # An abort may cut the prefill short.
            return scores.logprobs[position - 1], scores.top_logprobs[position - 1]
        return None, []

    def _display_text(self, token: int, text: str | None = None) -> str:
        """Show a token as the `text` that it added. A skipped special token keeps its name."""
        decoder = self._detokenizer.decoder
        if self.body.return_tokens_as_token_ids or decoder is None:
            return f"token_id:{token}"
        return decoder.token_text(token) if text is None or token in decoder.skipped else text


class CompletionChoiceBuilder(ChoiceBuilder):
    """A choice of /v1/completions, whose logprobs are parallel lists."""

    def _format_text(self, delta: TextDelta) -> dict[str, Any]:
        return {"text": delta.text}

    def _format_logprobs(self, delta: TextDelta) -> dict[str, Any]:
        tokens = list(self._token_logprobs(delta))
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(_top_by_text, tokens)),
            "text_offset": delta.offsets,
        }


class ChatChoiceBuilder(ChoiceBuilder):
    """A choice of /v1/chat/completions, whose logprobs are an object for each token."""

    def _format_text(self, delta: TextDelta) -> dict[str, Any]:
        role = {"role": "assistant"} if delta.is_first else {}
        return {"delta" if self.body.stream else "message": {**role, "content": delta.text}}

    def _format_logprobs(self, delta: TextDelta) -> dict[str, Any]:
        content = []
        for token in self._token_logprobs(delta):
            top = [_chat_logprob(text, logprob) for text, logprob in token.top]
            content.append(_chat_logprob(token.text, token.logprob) | {"top_logprobs": top})
        return {"content": content}


def _top_by_text(token: _TokenLogprobs) -> dict[str, float] | None:
    """Map the texts of the top tokens, and of the chosen one, to their logprobs."""
    if token.logprob is None:
        return None
    top: dict[str, float] = {}
    for text, logprob in (*token.top, (token.text, token.logprob)):
        top.setdefault(text, logprob)  # Parts of characters look alike, and the likeliest wins.
    return top


def _chat_logprob(text: str, logprob: float | None) -> dict[str, Any]:
    utf8 = None if "\ufffd" in text else list(text.encode())
    return {"token": text, "logprob": logprob, "bytes": utf8}
