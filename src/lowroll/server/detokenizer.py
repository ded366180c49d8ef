"""Incremental detokenization: a growing sample's text, in deltas that no later token changes."""

from dataclasses import dataclass
from itertools import accumulate

from lowroll.engine.sampler import SampleState
from lowroll.engine.text import TextProcessor, before_stop
from lowroll.server.protocol import AnyCompletionRequest


@dataclass(frozen=True)
class TextDelta:
    """The part of a sample that is new.

    Attributes:
        text: all deltas' texts add up to the choice's.
        ids: the prompt, and the sample so far.
        sampled_ids: the sample's tokens that are new.
        positions: which of `ids` are new. The first delta's include an echoed prompt.
        token_texts: if asked for, what each of those adds to the text.
        offsets: where each of these texts begins in the choice's.
        is_first: whether no delta came before.
        is_last: whether the sample has ended.
    """

    text: str
    ids: list[int]
    sampled_ids: list[int]
    positions: range
    token_texts: list[str]
    offsets: list[int]
    is_first: bool
    is_last: bool


@dataclass
class IncrementalDetokenizer:
    """A detokenizer of a sample that the engine's thread is still adding to."""

    sample: SampleState
    body: AnyCompletionRequest
    text: TextProcessor

    def __post_init__(self) -> None:
        skip_special = self.sample.sampling.skip_special_tokens
        has_text = self.body.wants_text and self.text.tokenizer is not None
        self.decoder = self.text.decoder(skip_special) if has_text else None
        self._read_offset = self.sample.prompt_length  # The first token that is in no delta yet.
        self._stable_text = ""
        self._num_sent_chars = 0
        self._text_offset = 0
        self._has_started = False
        self._has_ended = False

    def next_delta(self) -> TextDelta | None:
        """Return what has become stable since the last call, if anything has."""
        sample = self.sample
        # The rollout is read before the tokens, so that a finished sample is seen with all of them.
        rollout = sample.rollout
        start = self._read_offset
        echo_only = self.body.max_tokens == 0  # The engine samples a token all the same.
        end = sample.prompt_length + (0 if echo_only else len(sample.logprobs))
        if self._has_ended or (rollout is None and end == start):
            return None
        ids = sample.ids[:end]
        if rollout:
            full_text = "" if echo_only else rollout.text
        else:
            if self.decoder:
                del ids[self.decoder.stable_length(ids, start) :]
            if len(ids) == start or self.text.is_stop_token(ids[-1], sample.sampling):
                return None
            self._stable_text += self.decoder.added_text(ids, start) if self.decoder else ""
            full_text = _hold_back_stops(self._stable_text, sample.sampling.stop, self._exempt(ids))
        full_text = self._strip_first_space(full_text)
        text = full_text[self._num_sent_chars :]
        self._num_sent_chars = len(full_text)
        is_first = not self._has_started
        sampled_ids = ids[start:]
        if self.body.echo and is_first:
            text = self._prompt_text(ids) + text
            start = 0
        token_texts = self._token_texts(ids, start) if self.body.wants_logprobs else []
        *offsets, self._text_offset = accumulate(map(len, token_texts), initial=self._text_offset)
        self._read_offset = len(ids)
        self._has_started = True
        self._has_ended = rollout is not None
        positions = range(start, len(ids))
        return TextDelta(
            text, ids, sampled_ids, positions, token_texts, offsets, is_first, self._has_ended
        )

    def _exempt(self, ids: list[int]) -> int:
        """Count the characters in which, because of `min_tokens`, no stop string counts."""
        start, sampling = self.sample.prompt_length, self.sample.sampling
        if not (self.decoder and sampling.stop):
            return 0
        return self.decoder.num_chars(ids, start, start + sampling.min_tokens)

    def _strip_first_space(self, text: str) -> str:
        """Drop the space that Llama-style tokenizers put before a new message's first word."""
        strips = self.body.starts_text and self.decoder and self.decoder.drops_first_space
        return text.removeprefix(" ") if strips else text

    def _prompt_text(self, ids: list[int]) -> str:
        """Return the prompt's text, without a character that only the sample completes."""
        if self.decoder is None:
            return ""
        return self.decoder.text(ids).removesuffix(self.decoder.added_text(ids, self._read_offset))

    def _token_texts(self, ids: list[int], start: int) -> list[str]:
        """Return what each token from `start` on adds to the text."""
        if self.decoder is None:
            return [""] * (len(ids) - start)
        texts = self.decoder.token_texts(ids, start)
        first = next((index for index, text in enumerate(texts) if text), None)
        if first is not None and not self._has_started:
            texts[first] = self._strip_first_space(texts[first])
        return texts


def _hold_back_stops(text: str, stops: tuple[str, ...], exempt: int) -> str:
    """Cut a text before its first stop string, or before an ending that may grow into one."""
    text = before_stop(text, stops, exempt)
    end = len(text)
    for stop in stops:
        at = text.find(stop[0], max(0, len(text) - len(stop) + 1), end)
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1, end)
        end = end if at < 0 else at
    return text[:end]
