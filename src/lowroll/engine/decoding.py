"""Turning tokens into text in the context of the tokens before them.

A token's text is not fixed. Llama-style tokenizers drop the space that begins a text, a character
may span tokens, and byte fallback decodes a run of byte tokens as one: if any of it is not UTF-8,
every byte becomes U+FFFD. Everything here adds up to what decoding the whole sequence gives.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property, partial

from transformers import PreTrainedTokenizerBase

_CONTEXT = 8  # tokens; a character spans at most four
_BROKEN = "\ufffd"


class Decoder:
    """Decodes a model's tokens, of which there are `vocabulary`.

    Attributes:
        skipped: the tokens that decode as if they were not there. They are those that the
            tokenizer lacks and, if `skip_special_tokens`, its special ones.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: int, skip_special_tokens: bool
    ) -> None:
        self._tokenizer, self._pieces = tokenizer, dict[int, str]()
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        known, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
        self.skipped = set(range(vocabulary)).difference(known.values())
        if skip_special_tokens:
            marked = {*tokenizer.all_special_ids, *(id for id in added if added[id].special)}
            self.skipped |= {
                id for id in marked if not self._decode([id], skip_special_tokens=True)
            }
        self._bytes = {known.get(f"<0x{byte:02X}>") for byte in range(256)}

    def text(self, tokens: list[int]) -> str:
        """Decode tokens that begin a text."""
        return self._decode([token for token in tokens if token not in self.skipped])

    def added(self, ids: list[int], start: int, end: int | None = None) -> str:
        """Give the text that `ids[start:end]` add to the ids before them.

        If they complete a character that was begun before them, that character is theirs.
        """
        return self._after(self._context(ids, start), ids[start:end])

    def back(self, ids: list[int], end: int, count: int, least: int = 0) -> int:
        """Find where the last `count` unskipped tokens of `ids[least:end]` begin."""
        shown = (at for at in reversed(range(least, end)) if ids[at] not in self.skipped)
        return next(itertools.islice(shown, count - 1, None), least)

    def settled(self, ids: list[int], least: int) -> int:
        """Count the leading ids whose text no later token can change, or give `least`."""
        end = len(ids)
        while end > least and (ids[end - 1] in self._bytes or ids[end - 1] in self.skipped):
            end -= 1
        return end if end > least and self._ends_whole(ids, end) else least

    def spellings(self, ids: list[int], start: int) -> list[str]:
        """Split `added(ids, start)` among its tokens. A character goes to its last one."""
        found = [""] * (len(ids) - start)
        for group in self._groups(ids, start):
            context, tokens = self._context(ids, group[0]), [ids[at] for at in group]
            for at, spelling in zip(group, self._shares(context, tokens), strict=True):
                found[at - start] = spelling
        return found

    def piece(self, token: int) -> str:
        """Spell a token as it reads in the middle of a text, even one that is skipped."""
        if token not in self._pieces:
            is_skipped = token in self.skipped
            self._pieces[token] = (
                self._decode([token]) if is_skipped else self._after(self._word, [token])
            )
        return self._pieces[token]

    @cached_property
    def drops_first_space(self) -> bool:
        """Whether a word loses its leading space when it begins a text."""
        return self._after(self._word, self._word) == " " + self.text(self._word)

    @cached_property
    def _word(self) -> list[int]:
        return self._tokenizer.encode("a", add_special_tokens=False)

    def _after(self, context: list[int], tokens: list[int]) -> str:
        before, whole = self.text(context), self.text(context + tokens)
        kept = len(before)
        if not whole.startswith(before):
            pairs = enumerate(zip(before, whole, strict=False))
            kept = next((at for at, (old, new) in pairs if old != new), len(whole))
        return whole[kept:]

    def _context(self, ids: list[int], end: int) -> list[int]:
        """Give enough of `ids[:end]` to decode what follows. A run of byte tokens is never cut."""
        context: list[int] = []
        for at in reversed(range(end)):
            if ids[at] not in self.skipped:
                context.append(ids[at])
                if len(context) >= _CONTEXT and ids[at] not in self._bytes:
                    break
        return context[::-1]

    def _ends_whole(self, ids: list[int], end: int) -> bool:
        """Tell whether a token that is not a byte token ends with a whole character."""
        if not self.piece(ids[end - 1]).endswith(_BROKEN):
            return True
        return not self.text(self._context(ids, end)).endswith(_BROKEN)

    def _groups(self, ids: list[int], start: int) -> Iterator[list[int]]:
        """Split the places of the unskipped tokens wherever the text so far is settled."""
        places = (at for at in range(start, len(ids)) if ids[at] not in self.skipped)
        for are_bytes, run in itertools.groupby(places, lambda at: ids[at] in self._bytes):
            group = []
            for at in run:
                group.append(at)
                if not are_bytes and self._ends_whole(ids, at + 1):
                    yield group
                    group = []
            if group:
                yield group

    def _shares(self, context: list[int], tokens: list[int]) -> Iterator[str]:
        """Split a group's text among its tokens. What fits none of them is left to the last."""
        text, given, begun = self._after(context, tokens), 0, 0
        for end in range(1, len(tokens)):
            share = self._after(context, tokens[begun:end]) if end - begun <= _CONTEXT else ""
            if share and text.startswith(share, given):
                context, given, begun = tokens[begun:end], given + len(share), end
                yield share
            else:
                yield ""
        yield text[given:]
