"""Moonshot's tokenizer, built from its tiktoken vocabulary without running its remote code."""

import base64
import os
from pathlib import Path

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError
from lowroll.planning import fetch

_VOCABULARY = "tiktoken.model"
_REMOTE_CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
_RESERVED_TOKENS = 256
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")

# The rule for splitting text is in the remote code alone. Runs of Han characters stand apart, and
# other words are cut where a capital follows a small letter.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}", f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}")
_OTHERS = (r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")
_PATTERN = "|".join((r"[\p{Han}]+", *_WORDS, *_OTHERS))


class _Converter(TikTokenConverter):
    """transformers' converter, without its need for the tiktoken package."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        ranks = {}
        lines = Path(tiktoken_url).read_text("utf-8-sig", errors="replace").splitlines()
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    token, rank = line.split()
                    ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError as error:
                raise LowrollError(
                    f"Line {number} of {tiktoken_url} is not a token in base64 and its rank."
                ) from error
        if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
            raise LowrollError(f"The ranks in {tiktoken_url} do not count up from 0.")
        return ranks


def load_kimi_tokenizer(model: str | os.PathLike[str]) -> PreTrainedTokenizerBase | None:
    """Load a model's tokenizer if it is Moonshot's. Return None for any other."""
    vocabulary = fetch(model, _VOCABULARY)
    if vocabulary is None or (path := fetch(model, "tokenizer_config.json")) is None:
        return None
    settings = JsonSection.read(path)
    classes = settings.section("auto_map").get("AutoTokenizer", list, [])
    if not any(str(name).endswith(_REMOTE_CLASSES) for name in classes):
        return None

    backend = _Converter(os.fspath(vocabulary), _PATTERN).converted()
    first = backend.get_vocab_size()
    added = settings.section("added_tokens_decoder")
    ids = range(first, first + _RESERVED_TOKENS)
    if misplaced := added.values.keys() - set(map(str, ids)):
        raise added.error(min(misplaced), f"the ids after {_VOCABULARY} are {first} to {ids[-1]}")
    for index in ids:
        token = added.section(str(index))
        # The tokens of tool calls and of thinking are not special, so decoding keeps them.
        add = backend.add_special_tokens if token.get("special", bool, True) else backend.add_tokens
        add([token.get("content", str, f"<|reserved_token_{index}|>")])
    if backend.get_vocab_size() != ids.stop:
        raise LowrollError(f"In {path}, added_tokens_decoder repeats a token.")

    jinja = fetch(model, "chat_template.jinja")
    template = jinja.read_text("utf-8-sig") if jinja else settings.get("chat_template", str)
    named = {key: settings.get(key, str) for key in _NAMED_TOKENS}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)
