"""Detokenizing: turning tokens into text in the context of the tokens before them.

A token's text is not fixed. Llama-style tokenizers drop the space that begins a text, a character
may span tokens, and byte fallback decodes a run of byte tokens as one: if any of it is not UTF-8,
every byte becomes U+FFFD. Everything here adds up to what decoding the whole sequence gives.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property, partial

from transformers import PreTrainedTokenizerBase

_CONTEXT_TOKENS = 8  # a character spans at most four
_REPLACEMENT = "\ufffd"


class Decoder:
    """Decodes parts of a sequence so that they add up to the text of the whole.

    Attributes:
        skipped: the tokens that decode as if they were not there. They are those that the
            tokenizer lacks and, if `skip_special_tokens`, its special ones.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._token_texts: dict[int, str] = {}
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        vocab, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
        self.skipped = set(range(vocab_size)).difference(vocab.values())
        if skip_special_tokens:
            special = {*tokenizer.all_special_ids, *(id for id in added if added[id].special)}
            self.skipped |= {t for t in special if not self._decode([t], skip_special_tokens=True)}
        self._byte_tokens = {vocab.get(f"<0x{byte:02X}>") for byte in range(256)}

    def text(self, tokens: list[int]) -> str:
        """Decode tokens that begin a text."""
        return self._decode([token for token in tokens if token not in self.skipped])

    def added_text(self, ids: list[int], start: int, end: int | None = None) -> str:
        """Return the text that `ids[start:end]` add to the ids before them.

        If they complete a character that was begun before them, that character is theirs.
        """
        return self._after(self._context(ids, start), ids[start:end])

    def num_chars(self, ids: list[int], start: int, end: int) -> int:
        """Count the whole characters that `ids[start:end]` add to the text."""
        return len(self.added_text(ids, start, end).rstrip(_REPLACEMENT)) if end > start else 0

    def tail_start(self, ids: list[int], count: int, start: int) -> int:
        """Find where the last `count` unskipped tokens of `ids[start:]` begin."""
        shown = (i for i in reversed(range(start, len(ids))) if ids[i] not in self.skipped)
        return next(itertools.islice(shown, count - 1, None), start)

    def stable_length(self, ids: list[int], start: int) -> int:
        """Count the leading ids whose text no later token can change, and at least `start`."""
        end = len(ids)
        while end > start and (ids[end - 1] in self._byte_tokens or ids[end - 1] in self.skipped):
            end -= 1
        return end if end > start and self._ends_whole(ids, end) else start

    def token_texts(self, ids: list[int], start: int) -> list[str]:
        """Split the text that `ids[start:]` add among them. A character goes to its last token."""
        texts = [""] * (len(ids) - start)
        for group in self._groups(ids, start):
            split = self._split_group(self._context(ids, group[0]), [ids[i] for i in group])
            for i, text in zip(group, split, strict=True):
                texts[i - start] = text
        return texts

    def token_text(self, token: int) -> str:
        """Decode a token as it reads in the middle of a text, even one that is skipped."""
        if token not in self._token_texts:
            is_skipped = token in self.skipped
            text = self._decode([token]) if is_skipped else self._after(self._probe_word, [token])
            self._token_texts[token] = text
        return self._token_texts[token]

    @cached_property
    def drops_first_space(self) -> bool:
        """Whether a word loses its leading space when it begins a text."""
        return self._after(self._probe_word, self._probe_word) == " " + self.text(self._probe_word)

    @cached_property
    def _probe_word(self) -> list[int]:
        """The tokens of a plain word, which stands for any text that comes before."""
        return self._tokenizer.encode("a", add_special_tokens=False)

    def _after(self, context: list[int], tokens: list[int]) -> str:
        """Decode tokens after a context, from the first character that they add or change."""
        before, whole = self.text(context), self.text(context + tokens)
        if whole.startswith(before):
            return whole[len(before) :]
        pairs = enumerate(zip(before, whole, strict=False))
        return next((whole[i:] for i, (old, new) in pairs if old != new), "")

    def _context(self, ids: list[int], end: int) -> list[int]:
        """Return enough of `ids[:end]` to decode what follows, and cut no run of byte tokens."""
        context: list[int] = []
        for i in reversed(range(end)):
            if ids[i] not in self.skipped:
                context.append(ids[i])
                if len(context) >= _CONTEXT_TOKENS and ids[i] not in self._byte_tokens:
                    break
        return context[::-1]

    def _ends_whole(self, ids: list[int], end: int) -> bool:
        """Tell whether a token that is not a byte token ends with a whole character."""
        if not self.token_text(ids[end - 1]).endswith(_REPLACEMENT):
            return True
        return not self.text(self._context(ids, end)).endswith(_REPLACEMENT)

    def _groups(self, ids: list[int], start: int) -> Iterator[list[int]]:
        """Group the indices of the unskipped tokens, cutting wherever the text so far is final."""
        indices = (i for i in range(start, len(ids)) if ids[i] not in self.skipped)
        for are_bytes, run in itertools.groupby(indices, lambda i: ids[i] in self._byte_tokens):
            group = []
            for i in run:
                group.append(i)
                if not are_bytes and self._ends_whole(ids, i + 1):
                    yield group
                    group = []
            if group:
                yield group

    def _split_group(self, context: list[int], tokens: list[int]) -> Iterator[str]:
        """Split a group's text among its tokens. What fits none of them is left to the last."""
        text = self._after(context, tokens)
        offset = start = 0  # the characters, and the tokens, that are accounted for
        for end in range(1, len(tokens)):
            new = self._after(context, tokens[start:end]) if end - start <= _CONTEXT_TOKENS else ""
            if new and text.startswith(new, offset):
                context = tokens[start:end]
                offset += len(new)
                start = end
                yield new
            else:
                yield ""
        yield text[offset:]
