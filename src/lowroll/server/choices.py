"""A sample as a choice of a reply: whole, or piece by piece as it grows."""

import base64
import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowroll.engine.requests import PromptScores
from lowroll.engine.sampler import Alternatives, Sample
from lowroll.engine.text import Text, before_stop
from lowroll.rollout import Rollout, Sampling
from lowroll.server.schemas import Chat, Completion


@dataclass(frozen=True)
class _Token:
    id: int
    logprob: float | None
    alternatives: Alternatives


class _Transcript:
    """A growing sample's text, as far as no later token can change it."""

    def __init__(self, text: Text, sampling: Sampling) -> None:
        self._text, self._stops, self._sampling = text, sampling.stop, replace(sampling, stop=())
        self._so_far, self._context, self._read = "", 0, 0

    def settled(self, tokens: list[int]) -> str:
        # A token's text depends on the one before, and may end in the middle of a character.
        before, after = (
            self._text.decode(tokens[self._context : end], self._sampling)
            for end in (self._read, None)
        )
        if len(after) > len(before) and not after.endswith("\ufffd"):
            self._so_far += after[len(before) :]
            self._context, self._read = self._read, len(tokens)
        text = before_stop(self._so_far, self._stops)
        longest = max(map(len, self._stops), default=0)
        starts = range(max(0, len(text) - longest + 1), len(text))
        begun = (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops))
        return text[: next(begun, None)]


class Choice:
    """`scores` are the prompt's, if it is echoed with logprobs."""

    def __init__(
        self,
        index: int,
        sample: Sample,
        body: Completion | Chat,
        text: Text,
        scores: PromptScores | None,
    ) -> None:
        self._index, self._sample, self._body, self._text = index, sample, body, text
        self._scores, self._transcript = scores, _Transcript(text, sample.sampling)
        self._begun = self._ended = False
        self._characters = self._offset = self.tokens = 0

    def take(self) -> dict[str, Any] | None:
        """What is new since the last call, if anything is."""
        sample, body, rollout = self._sample, self._body, self._sample.rollout
        count = len(sample.logprobs)
        if self._ended or (count == self.tokens and rollout is None):
            return None
        prompt, drawn = sample.ids[: sample.prompt_length], sample.drawn[:count]
        whole = rollout.text if rollout else self._transcript.settled(drawn)
        reason = rollout and rollout.finish_reason
        if body.max_tokens == 0:  # the engine draws at least one
            count, whole, reason = 0, "", reason and "length"
        text, first = whole[self._characters :], not self._begun
        tokens = [
            _Token(drawn[i], sample.logprobs[i], sample.alternatives[i] if sample.top else [])
            for i in range(self.tokens, count)
        ]
        choice: dict[str, Any] = {"index": self._index, "finish_reason": reason}
        if isinstance(body, Completion):
            choice |= self._completion(body, text, tokens, prompt if first and body.echo else [])
        else:
            role = {"role": "assistant"} if first else {}
            choice["delta" if body.stream else "message"] = {**role, "content": text}
            choice["logprobs"] = (
                {"content": list(map(self._chat_token, tokens))} if body.logprobs else None
            )
        if body.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
            choice |= {"prompt_token_ids": prompt} if first else {}
        self._begun, self._ended, self.tokens = True, rollout is not None, count
        self._characters += len(text)
        return choice | (self._on_request(rollout) if rollout else {})

    def _spelled(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids or self._text.tokenizer is None:
            return f"token_id:{token}"
        return self._text.tokenizer.decode([token], clean_up_tokenization_spaces=False)

    def _completion(
        self, body: Completion, text: str, tokens: list[_Token], echoed: list[int]
    ) -> dict[str, Any]:
        whole = Sampling(ignore_eos=True, skip_special_tokens=body.skip_special_tokens)
        text = self._text.decode(echoed, whole) + text if echoed else text
        if body.logprobs is None:
            return {"text": text, "logprobs": None}
        if echoed and self._scores:
            rest = map(_Token, echoed[1:], self._scores.logprobs, self._scores.alternatives)
            tokens = [_Token(echoed[0], None, []), *rest, *tokens]
        spellings, offsets = [self._spelled(token.id) for token in tokens], []
        for spelling in spellings:
            offsets.append(self._offset)
            self._offset += len(spelling)
        logprobs = {
            "tokens": spellings,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(self._top, tokens)),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, token: _Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        top: dict[str, float] = {}
        for id, logprob in (*token.alternatives, (token.id, token.logprob)):
            top.setdefault(self._spelled(id), logprob)  # parts of characters are spelled alike
        return top

    def _chat_token(self, token: _Token) -> dict[str, Any]:
        def entry(id: int, logprob: float | None) -> dict[str, Any]:
            spelling = self._spelled(id)
            raw = None if "\ufffd" in spelling else list(spelling.encode())
            return {"token": spelling, "logprob": logprob, "bytes": raw}

        return entry(token.id, token.logprob) | {
            "top_logprobs": [entry(*each) for each in token.alternatives]
        }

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
