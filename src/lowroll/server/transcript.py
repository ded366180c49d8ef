"""A growing sample's text, in pieces that no later token can change."""

from dataclasses import dataclass
from itertools import accumulate

from lowroll.engine.sampler import Sample
from lowroll.engine.text import TextProcessor, before_stop


@dataclass(frozen=True)
class Piece:
    """What is new in a sample.

    Attributes:
        text: all pieces' texts add up to the choice's.
        ids: the prompt, and the sample so far.
        places: which of `ids` are new. The first piece's include an echoed prompt.
        spellings: if asked for, what each of those adds to the text.
        offsets: where each spelling begins in the choice's text.
        is_last: whether the sample has ended.
    """

    text: str
    ids: list[int]
    places: range
    spellings: list[str]
    offsets: list[int]
    is_last: bool


@dataclass(kw_only=True)
class Transcript:
    """Reads a sample that the engine's thread is still adding to.

    Attributes:
        echoes: begin with the prompt.
        only_echoes: leave the sample out. The engine draws a token even if none is wanted.
        spells: split the text among its tokens.
        begins_text: the sample is a text of its own, as a new chat message is. So it does not
            begin with the space that Llama-style tokenizers put before a first word.
    """

    sample: Sample
    text: TextProcessor
    echoes: bool
    only_echoes: bool
    spells: bool
    begins_text: bool

    def __post_init__(self) -> None:
        skips = self.sample.sampling.skip_special_tokens
        self.decoder = None if self.text.tokenizer is None else self.text.decoder(skips)
        self._read, self._settled_text = self.sample.prompt_length, ""
        self._sent = self._offset = 0
        self._begun = self._ended = False

    def take(self) -> Piece | None:
        """Give what has settled since the last call, if anything has."""
        sample, rollout, start = self.sample, self.sample.rollout, self._read
        end = sample.prompt_length + (0 if self.only_echoes else len(sample.logprobs))
        if self._ended or (rollout is None and end == start):
            return None
        ids = sample.ids[:end]
        if rollout:
            whole = "" if self.only_echoes else rollout.text
        else:
            del ids[self.decoder.settled(ids, start) if self.decoder else end :]
            if len(ids) == start or self.text.ends_turn(ids[-1], sample.sampling):
                return None
            self._settled_text += self.decoder.added(ids, start) if self.decoder else ""
            whole = _without_stops(self._settled_text, sample.sampling.stop)
        whole = self._trimmed(whole)
        text, self._sent = whole[self._sent :], len(whole)
        if self.echoes and not self._begun:
            text, start = self._echo(ids) + text, 0
        spellings = self._spellings(ids, start) if self.spells else []
        *offsets, self._offset = accumulate(map(len, spellings), initial=self._offset)
        self._read, self._begun, self._ended = len(ids), True, rollout is not None
        return Piece(text, ids, range(start, len(ids)), spellings, offsets, self._ended)

    def _trimmed(self, text: str) -> str:
        trims = self.begins_text and self.decoder and self.decoder.drops_first_space
        return text.removeprefix(" ") if trims else text

    def _echo(self, ids: list[int]) -> str:
        """Give the prompt's text, without a character that only the sample completes."""
        if self.decoder is None:
            return ""
        return self.decoder.text(ids).removesuffix(self.decoder.added(ids, self._read))

    def _spellings(self, ids: list[int], start: int) -> list[str]:
        if self.decoder is None:
            return [""] * (len(ids) - start)
        spellings = self.decoder.spellings(ids, start)
        first = next((at for at, spelling in enumerate(spellings) if spelling), None)
        if first is not None and not self._begun:
            spellings[first] = self._trimmed(spellings[first])
        return spellings


def _without_stops(text: str, stops: tuple[str, ...]) -> str:
    """Cut a text before its first stop string, or before an ending that may grow into one."""
    text = before_stop(text, stops)
    end = len(text)
    for stop in stops:
        at = text.find(stop[0], max(0, len(text) - len(stop) + 1), end)
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1, end)
        end = end if at < 0 else at
    return text[:end]
