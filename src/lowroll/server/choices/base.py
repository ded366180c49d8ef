"""What the choices of all routes share: tokens, logprobs, and the fields of a sample's end."""

import base64
import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from lowroll.engine.processor import PromptLogprobs
from lowroll.engine.sampler import SampleState
from lowroll.engine.text import TextProcessor
from lowroll.rollout import Rollout
from lowroll.server.detokenizer import IncrementalDetokenizer, TextDelta
from lowroll.server.protocol import AnyCompletionRequest


@dataclass(frozen=True)
class Logprob:
    """A token as logprobs show it. A prompt's first token has no logprob."""

    id: int
    text: str
    logprob: float | None


@dataclass
class ChoiceBuilder(ABC):
    """The builder of one sample's choice. A subclass lays out its text and its logprobs.

    `prompt_scores` are given if the request asks for the prompt's logprobs.
    """

    index: int
    sample: SampleState
    body: AnyCompletionRequest
    text: TextProcessor
    prompt_scores: PromptLogprobs | None

    def __post_init__(self) -> None:
        self._detokenizer = IncrementalDetokenizer(self.sample, self.body, self.text)
        self.num_sent_tokens = 0

    @property
    def _prompt_ids(self) -> list[int]:
        return self.sample.ids[: self.sample.prompt_length]

    @abstractmethod
    def _format(self, delta: TextDelta) -> dict[str, Any]:
        """Return the fields of a delta that are particular to the route, such as its text."""

    @abstractmethod
    def _format_logprobs(self, delta: TextDelta) -> dict[str, Any]:
        """Return the choice's `logprobs` for a delta's tokens."""

    def response_fields(self) -> dict[str, Any]:
        """Return what the response says of its one prompt, outside of its choices."""
        ids = {"prompt_token_ids": self._prompt_ids} if self.body.return_token_ids else {}
        return ids | self._prompt_logprobs()

    def next_delta(self) -> dict[str, Any] | None:
        """Return what is new in the choice since the last call, if anything is."""
        if (delta := self._detokenizer.next_delta()) is None:
            return None
        choice = {"index": self.index, "finish_reason": None, **self._format(delta)}
        choice["logprobs"] = self._format_logprobs(delta) if self.body.wants_logprobs else None
        self.num_sent_tokens += len(delta.sampled_ids)
        if self.body.return_token_ids:
            choice["token_ids"] = delta.sampled_ids
            if delta.is_first:
                choice["prompt_token_ids"] = self._prompt_ids
        return choice | self._final_fields(self.sample.result) if delta.is_last else choice

    def _final_fields(self, rollout: Rollout) -> dict[str, Any]:
        """Return the fields that only a choice's last delta has."""
        reason = "length" if self.body.max_tokens == 0 else rollout.finish_reason
        fields: dict[str, Any] = {"finish_reason": reason}
        if rollout.sampling.stop_token_ids:
            fields["stop_reason"] = self._stop_reason()
        if rollout.sampling.min_tokens:
            fields["suppressed_ids"] = rollout.suppressed_ids
        if self.body.return_weight_version:
            fields |= {"weight_version": rollout.version, "later_versions": rollout.later_versions}
        if self.body.return_routed_experts:
            fields["routed_experts"] = None
            if rollout.experts is not None:
                start = self.body.sampling_params.routed_experts_prompt_start
                fields["routed_experts"] = self._format_experts(rollout.experts[start:].numpy())
        return fields

    def _format_experts(self, experts: np.ndarray) -> Any:
        """Lay out routed experts [tokens, layers, top_k] as vLLM does: a .npy file in base64."""
        np.save(file := io.BytesIO(), experts)
        return base64.b64encode(file.getvalue()).decode()

    def _stop_reason(self) -> int | str | None:
        sample = self.sample
        return self.text.stop_reason(sample.ids, sample.prompt_length, sample.sampling)

    def _prompt_logprobs(self) -> dict[str, Any]:
        """Return vLLM's `prompt_logprobs`, if asked for: at each position, its tokens by id."""
        scores, count = self.prompt_scores, self.body.sampling_params.prompt_logprobs
        if scores is None or count is None:
            return {}
        positions: list[dict[str, Any] | None] = [None]
        for index, logprob in enumerate(scores.logprobs):
            ranked = {self.sample.ids[index + 1]: (logprob, scores.ranks[index])}
            for rank, (token, value) in enumerate(islice(scores.top_logprobs[index], count), 1):
                ranked[token] = value, rank
            positions.append(
                {
                    str(token): {"logprob": value, "rank": rank, "decoded_token": self._name(token)}
                    for token, (value, rank) in ranked.items()
                }
            )
        return {"prompt_logprobs": positions}

    def _token_logprobs(self, delta: TextDelta) -> Iterator[tuple[Logprob, list[Logprob]]]:
        """Yield each of a delta's tokens, with the likeliest tokens at its position."""
        for position, token_text in zip(delta.positions, delta.token_texts, strict=True):
            chosen = delta.ids[position]
            logprob, top_ids = self._logprobs_at(position)
            text = self._name(chosen, token_text)
            top = [
                Logprob(token, text if token == chosen else self._name(token), value)
                for token, value in islice(top_ids, self.body.top_logprobs)
            ]
            yield Logprob(chosen, text, logprob), top

    def _logprobs_at(self, position: int) -> tuple[float | None, Iterable[tuple[int, float]]]:
        """Return the logprob at a position of the prompt or the sample, and the top ones there."""
        sample = self.sample
        if (index := position - sample.prompt_length) >= 0:
            return sample.logprobs[index], sample.top_logprobs[index] if sample.num_top else []
        scores = self.prompt_scores
        if scores and 0 < position <= len(scores.logprobs):  # An abort may cut the prefill short.
            return scores.logprobs[position - 1], scores.top_logprobs[position - 1]
        return None, []

    def _name(self, token: int, text: str | None = None) -> str:
        """Show a token as the `text` that it added. A skipped special token keeps its name."""
        decoder = self._detokenizer.decoder
        if self.body.return_tokens_as_token_ids or decoder is None:
            return f"token_id:{token}"
        return decoder.token_text(token) if text is None or token in decoder.skipped else text


def openai_logprob(token: Logprob) -> dict[str, Any]:
    """Lay out a token as a chat's logprobs do."""
    utf8 = None if "\ufffd" in token.text else list(token.text.encode())
    return {"token": token.text, "logprob": token.logprob, "bytes": utf8}
