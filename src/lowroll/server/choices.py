"""A sample as a choice of a reply: whole, or piece by piece as it grows."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowroll.engine.processor import PromptScores
from lowroll.engine.sampler import Alternatives, Sample
from lowroll.engine.text import TextProcessor
from lowroll.rollout import Rollout
from lowroll.server.schemas import Chat, Completion
from lowroll.server.transcript import Piece, Transcript


@dataclass(frozen=True)
class _Token:
    """A token as logprobs show it, with the likeliest ones at its position."""

    spelling: str
    logprob: float | None
    alternatives: list[tuple[str, float]]


class Choice:
    """`scores` are the prompt's, if it is echoed with logprobs. `tokens` counts those sent."""

    def __init__(
        self,
        index: int,
        sample: Sample,
        body: Completion | Chat,
        text: TextProcessor,
        scores: PromptScores | None,
    ) -> None:
        self._index, self._sample, self._body, self._scores = index, sample, body, scores
        self._transcript = Transcript(
            sample=sample,
            text=text,
            echoes=isinstance(body, Completion) and body.echo,
            only_echoes=body.max_tokens == 0,
            spells=body.logprobs is not None if isinstance(body, Completion) else body.logprobs,
            begins_text=isinstance(body, Chat) and not body.continue_final_message,
        )
        self._begun, self.tokens = False, 0

    def take(self) -> dict[str, Any] | None:
        """Give what is new since the last call, if anything is."""
        if (piece := self._transcript.take()) is None:
            return None
        sample, body, first = self._sample, self._body, not self._begun
        rollout = sample.result if piece.is_last else None
        reason = rollout and ("length" if body.max_tokens == 0 else rollout.finish_reason)
        choice: dict[str, Any] = {"index": self._index, "finish_reason": reason}
        spells = self._transcript.spells
        if isinstance(body, Completion):
            choice["text"] = piece.text
            choice["logprobs"] = self._completion_logprobs(piece) if spells else None
        else:
            role = {"role": "assistant"} if first else {}
            choice["delta" if body.stream else "message"] = {**role, "content": piece.text}
            choice["logprobs"] = self._chat_logprobs(piece) if spells else None
        drawn = piece.ids[sample.prompt_length + self.tokens :]
        if body.return_token_ids:
            choice["token_ids"] = drawn
            choice |= {"prompt_token_ids": piece.ids[: sample.prompt_length]} if first else {}
        self._begun, self.tokens = True, self.tokens + len(drawn)
        return choice | (self._on_request(rollout) if rollout else {})

    def _tokens(self, piece: Piece) -> Iterator[_Token]:
        for at, share in zip(piece.places, piece.spellings, strict=True):
            chosen, (logprob, alternatives) = piece.ids[at], self._scored(at)
            own = self._spelled(chosen, share)
            others = [(own if id == chosen else self._spelled(id), p) for id, p in alternatives]
            yield _Token(own, logprob, others)

    def _scored(self, at: int) -> tuple[float | None, Alternatives]:
        sample, scores = self._sample, self._scores
        if (index := at - sample.prompt_length) >= 0:
            return sample.logprobs[index], sample.alternatives[index] if sample.top else []
        if scores and 0 < at <= len(scores.logprobs):  # an abort may have cut the prefill short
            return scores.logprobs[at - 1], scores.alternatives[at - 1]
        return None, []

    def _spelled(self, token: int, share: str | None = None) -> str:
        """Spell a token by its share of the text. A skipped one has none, and keeps its name."""
        decoder = self._transcript.decoder
        if self._body.return_tokens_as_token_ids or decoder is None:
            return f"token_id:{token}"
        return decoder.piece(token) if share is None or token in decoder.skipped else share

    def _completion_logprobs(self, piece: Piece) -> dict[str, Any]:
        tokens = list(self._tokens(piece))
        return {
            "tokens": [token.spelling for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(_top, tokens)),
            "text_offset": piece.offsets,
        }

    def _chat_logprobs(self, piece: Piece) -> dict[str, Any]:
        content = [
            _entry(token.spelling, token.logprob)
            | {"top_logprobs": [_entry(*each) for each in token.alternatives]}
            for token in self._tokens(piece)
        ]
        return {"content": content}

    def _on_request(self, rollout: Rollout) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._body.return_weight_version:
            fields |= {"weight_version": rollout.version, "later_versions": rollout.later_versions}
        if self._body.return_routed_experts:
            fields["routed_experts"] = None
            if rollout.experts is not None:
                np.save(file := io.BytesIO(), rollout.experts.numpy())
                fields["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return fields


def _top(token: _Token) -> dict[str, float] | None:
    if token.logprob is None:
        return None
    top: dict[str, float] = {}
    for spelling, logprob in (*token.alternatives, (token.spelling, token.logprob)):
        top.setdefault(spelling, logprob)  # parts of characters are spelled alike
    return top


def _entry(spelling: str, logprob: float | None) -> dict[str, Any]:
    raw = None if "\ufffd" in spelling else list(spelling.encode())
    return {"token": spelling, "logprob": logprob, "bytes": raw}
