"""Converting between text and tokens: prompts on the way in, and samples on the way out."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lowroll.chat import NO_OPTIONS, ChatOptions, is_chat, is_tool_result
from lowroll.conversation import ControlTokens
from lowroll.conversation.chat_template import TEMPLATE_ERRORS
from lowroll.engine.decoding import Decoder
from lowroll.engine.prompts import to_list
from lowroll.errors import LowrollError, short_message
from lowroll.rollout import FinishReason, Sampling, check_token_ids

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Tensor

# No vocabulary's tokens average this many characters, so longer text is refused untokenized.
_MAX_CHARS_PER_TOKEN = 256
# Tokenizing takes hundreds of bytes a character, so longer text is first counted in such chunks.
_CHUNK_CHARS = 2**15
_CUT_SLACK = 64  # more tokens than cutting a text in two could add


class PromptTooLong(LowrollError):
    """A prompt that, with the tokens to follow it, does not fit the context or the KV cache."""


def context_length(config: PreTrainedConfig) -> int:
    """Return `max_position_embeddings`, or as far as YaRN or linear rotary scaling extends it.

    Where layers differ in their scaling, the one that extends it least decides.
    """
    stated: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [rope] if "rope_type" in rope else filter(None, rope.values())
    return max(stated, min((_scaled_length(each, stated) for each in per_layer_type), default=0))


def _scaled_length(rope: Mapping[str, Any], stated: int) -> int:
    """Return the context length that one set of rotary parameters extends `stated` to."""
    factor: Any = rope.get("factor")
    is_scaled = isinstance(factor, int | float) and math.isfinite(factor)
    if not is_scaled or rope["rope_type"] not in ("yarn", "linear"):
        return stated
    return int((rope.get("original_max_position_embeddings") or stated) * factor)


class TextProcessor:
    """Tokenizes and checks prompts, decides when a sample stops, and decodes its text."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        config: PreTrainedConfig,
        eos_token_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size: int = config.get_text_config().vocab_size
        self.context_length = context_length(config.get_text_config())
        self._eos_token_ids = eos_token_ids
        self._decoders: dict[bool, Decoder] = {}

    def require_tokenizer(self, purpose: str) -> PreTrainedTokenizerBase:
        """Return the tokenizer, or refuse `purpose` for the lack of one."""
        if self.tokenizer is None:
            raise LowrollError(
                f"{purpose} needs a tokenizer, and none is stored with this model. Save one "
                "beside it, or pass tokenizer= to Engine."
            )
        return self.tokenizer

    def encode(
        self,
        prompt: Prompt,
        max_tokens: int,
        what: str,
        chat: ChatOptions = NO_OPTIONS,
        max_length: int | None = None,
        *,
        add_special_tokens: bool = True,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """Return the ids of a prompt that up to `max_tokens` will follow. Errors call it `what`.

        A caller that takes fewer tokens than the context passes that `max_length`, so that text far
        beyond it is refused early. The exact check is the caller's. `add_special_tokens` is for
        text, and `add_generation_prompt` for a chat.
        """
        items: Any = to_list(prompt)
        limit = min(self.context_length, max_length or self.context_length)
        if not isinstance(items, str | list | tuple):
            raise LowrollError(
                f"{what} is of type {type(items).__name__}. Prompts are a list, each of them a "
                "string, a list of chat messages or a list of token ids."
            )
        if len(items) == 0:
            raise LowrollError(f"{what} is empty.")
        if isinstance(items, str):
            bos = self.require_tokenizer("A text prompt").bos_token
            self._check_text(items, what, limit)
            has_bos = bos and items.startswith(bos)
            items = self._tokenize(items, special=add_special_tokens and not has_bos)
        elif is_chat(items):
            items = self._chat_ids(items, what, chat, limit, add_generation_prompt)
        self.check_length(len(items), max_tokens, what)
        check_token_ids(items, self.vocab_size, what)
        return [int(token) for token in items]

    def check_length(self, num_prompt: int, num_new: int, what: str) -> None:
        """Refuse a prompt that does not fit the context with the new tokens."""
        if num_prompt + num_new > self.context_length:
            raise PromptTooLong(
                f"{what} is too long: its {num_prompt:,} tokens and {num_new:,} new ones exceed "
                f"the model's context of {self.context_length:,}. Shorten it, or lower max_tokens."
            )

    def _check_text(self, text: str, what: str, limit: int) -> None:
        """Refuse text that cannot be tokenized, or that is sure to give over `limit` tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LowrollError(f"{what} is not valid Unicode: {error.reason}.") from error
        if len(text) > _MAX_CHARS_PER_TOKEN * limit or self._exceeds(text, limit):
            raise PromptTooLong(
                f"{what} is too long: {len(text):,} characters, which make more than the "
                f"{limit:,} tokens that there is room for. Shorten it."
            )

    def _exceeds(self, text: str, limit: int) -> bool:
        """Tokenize a long text chunk by chunk, and stop as soon as it is past the limit."""
        starts = range(0, len(text), _CHUNK_CHARS) if len(text) > _CHUNK_CHARS else ()
        counts = (len(self._tokenize(text[i : i + _CHUNK_CHARS])) - _CUT_SLACK for i in starts)
        return any(total > limit for total in accumulate(counts))

    def _tokenize(self, text: str, special: bool = False) -> list[int]:
        tokenizer = self.require_tokenizer("A text prompt")
        return tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _chat_ids(
        self, messages: Sequence[Any], what: str, chat: ChatOptions, limit: int, opens_turn: bool
    ) -> list[int]:
        """Check a chat, put it in the template and tokenize it. Tools' results stay text."""
        tokenizer = self.require_tokenizer("A chat prompt")
        if not tokenizer.chat_template:
            raise LowrollError(f"{what} is a chat, but the model has no chat template; pass text.")
        if not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
            raise LowrollError(f"{what} has a message without a role.")
        if not any(str(message.get("content") or "").strip() for message in messages):
            raise LowrollError(f"{what} is empty: none of its messages has any content.")
        continues = (opens_turn or chat.continue_final_message) and chat.continues(messages)
        apply = partial(
            tokenizer.apply_chat_template,
            tools=chat.tools,
            add_generation_prompt=opens_turn and not continues,
            continue_final_message=continues,
            **chat.chat_template_kwargs or {},
        )
        try:
            self._check_text(text := apply(list(messages), tokenize=False), what, limit)
            # Such a tokenizer keeps control tokens inside messages as text, which `text` hides.
            if getattr(tokenizer, "sanitize_control_tokens", False):
                return apply(list(messages), return_dict=False)
            hidden = [self._control_tokens.hide(m) if is_tool_result(m) else m for m in messages]
            if hidden != list(messages):
                return self._control_tokens.encode(apply(hidden, tokenize=False))
        except TEMPLATE_ERRORS as error:
            raise LowrollError(
                f"{what} does not fit the chat template: {short_message(error)}"
            ) from error
        return self._tokenize(text)

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self.require_tokenizer("A chat prompt"))

    def decoder(self, skip_special_tokens: bool) -> Decoder:
        """Return the decoder for this setting. It is built at its first use."""
        if skip_special_tokens not in self._decoders:
            built = Decoder(self.require_tokenizer("Text"), self.vocab_size, skip_special_tokens)
            self._decoders[skip_special_tokens] = built
        return self._decoders[skip_special_tokens]

    def finish_reason(self, ids: list[int], start: int, sampling: Sampling) -> FinishReason | None:
        """Tell why the sample `ids[start:]` ends with its latest token, if it does."""
        if self.is_stop_token(ids[-1], sampling) or self._reached_stop(ids, start, sampling):
            return "stop"
        return "length" if len(ids) - start == sampling.max_tokens else None

    def is_eos(self, token: int, sampling: Sampling) -> bool:
        """Tell whether a token is an end-of-sequence token that these settings stop at."""
        return token in self._eos_token_ids and not sampling.ignore_eos

    def is_stop_token(self, token: int, sampling: Sampling) -> bool:
        """Tell whether a token ends a sample, as an end-of-sequence token or a stop token."""
        return self.is_eos(token, sampling) or token in sampling.stop_token_ids

    def suppressed_ids(self, sampling: Sampling) -> tuple[int, ...]:
        """Return the tokens that `min_tokens` rules out. As in vLLM, `ignore_eos` spares none."""
        if not sampling.min_tokens:
            return ()
        ids = self._eos_token_ids.union(map(int, sampling.stop_token_ids))
        return tuple(sorted(token for token in ids if 0 <= token < self.vocab_size))

    def check_stops(self, sampling: Sampling) -> None:
        """Refuse stop strings and stop tokens that this model cannot follow."""
        if sampling.stop:
            self.require_tokenizer("A stop string")
        if sampling.stop_token_ids:
            check_token_ids(sampling.stop_token_ids, self.vocab_size, "stop_token_ids")
        if len(self.suppressed_ids(sampling)) == self.vocab_size:
            raise LowrollError("Every token is a stop token, so min_tokens leaves none to sample.")

    def stop_reason(self, ids: list[int], start: int, sampling: Sampling) -> int | str | None:
        """Return the stop token or the stop string at which a sample ended. EOS is neither."""
        if len(ids) == start or self.is_eos(ids[-1], sampling):
            return None
        is_stop_token = ids[-1] in sampling.stop_token_ids
        return ids[-1] if is_stop_token else self._reached_stop(ids, start, sampling)

    def _reached_stop(self, ids: list[int], start: int, sampling: Sampling) -> str | None:
        """Return the stop string that the latest token completed, if it completed one.

        One may name a special token, or span one that the sample's text leaves out.
        """
        if not sampling.stop or len(ids) - start <= sampling.min_tokens:
            return None
        # A token is at least a byte, so a string that has just ended lies within this many.
        count = 4 * max(map(len, sampling.stop)) + 1
        for decoder in map(self.decoder, {False, sampling.skip_special_tokens}):
            first = decoder.tail_start(ids, count, start)
            tail = decoder.added_text(ids, first)
            exempt = decoder.num_chars(ids, first, start + sampling.min_tokens)
            if spans := _find_stops(tail, sampling.stop, exempt):
                return tail[spans[0].start : spans[0].stop]
        return None

    def decode(self, ids: list[int], start: int, sampling: Sampling) -> str:
        """Return what the sample `ids[start:]` adds to its prompt's text, up to a stop string."""
        if self.tokenizer is None or start == len(ids):
            return ""
        keeps_stop = sampling.include_stop_str_in_output
        hides_eos = not sampling.skip_special_tokens and self.is_eos(ids[-1], sampling)
        drops_last = not keeps_stop and (hides_eos or ids[-1] in sampling.stop_token_ids)
        end = len(ids) - 1 if drops_last else len(ids)
        decoder = self.decoder(sampling.skip_special_tokens)
        text = decoder.added_text(ids, start, end)
        exempt = decoder.num_chars(ids, start, start + sampling.min_tokens)
        return (through_stop if keeps_stop else before_stop)(text, sampling.stop, exempt)


def _find_stops(text: str, stops: tuple[str, ...], exempt: int) -> list[range]:
    """Find where each stop string first occurs, unless it ends within `exempt` characters."""
    found = ((text.find(stop, max(0, exempt - len(stop) + 1)), len(stop)) for stop in stops)
    return [range(at, at + length) for at, length in found if at >= 0]


def before_stop(text: str, stops: tuple[str, ...], exempt: int = 0) -> str:
    """Cut a text before its first stop string that ends after the first `exempt` characters."""
    return text[: min((span.start for span in _find_stops(text, stops, exempt)), default=None)]


def through_stop(text: str, stops: tuple[str, ...], exempt: int = 0) -> str:
    """Cut a text after its first stop string that ends after the first `exempt` characters."""
    return text[: min((span.stop for span in _find_stops(text, stops, exempt)), default=None)]
