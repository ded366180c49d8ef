"""Between text and tokens: prompts on the way in, stop strings and samples on the way out."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lowroll.chat import NO_OPTIONS, ChatOptions, is_chat
from lowroll.engine.context import context_length
from lowroll.engine.decoding import Decoder
from lowroll.engine.prompts import plain
from lowroll.errors import LowrollError, short_message
from lowroll.rollout import FinishReason, Sampling, check_token_ids

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Tensor

# No vocabulary's tokens average this many characters, so longer text is refused untokenized.
_CHARACTERS_A_TOKEN = 256
# Tokenizing takes hundreds of bytes a character, so longer text is first counted in such chunks.
_CHUNK = 2**15
_TOKENS_A_CUT = 64  # more than cutting a text in two could add


class PromptTooLong(LowrollError):
    """A prompt that, with the tokens to follow it, does not fit the context or the KV cache."""


class TextProcessor:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        config: PreTrainedConfig,
        end_tokens: frozenset[int] = frozenset(),
    ) -> None:
        self.tokenizer, self._end_tokens = tokenizer, end_tokens
        self.vocabulary: int = config.get_text_config().vocab_size
        self.context = context_length(config)
        self._decoders: dict[bool, Decoder] = {}

    def require_tokenizer(self, purpose: str) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise LowrollError(
                f"{purpose} needs a tokenizer, and none is stored with this model. Save one "
                "beside it, or pass tokenizer= to Engine."
            )
        return self.tokenizer

    def encode(
        self,
        prompt: Prompt,
        new: int,
        what: str,
        chat: ChatOptions = NO_OPTIONS,
        room: int | None = None,
    ) -> list[int]:
        """Give the ids of a prompt that `new` tokens will follow.

        `what` is its name in errors. A caller that takes fewer tokens than the context gives
        that `room`, so that text far beyond it is refused early; the exact check is the caller's.
        """
        items: Any = plain(prompt)
        most = min(self.context, room or self.context)
        if not isinstance(items, str | list | tuple):
            raise LowrollError(
                f"{what} is of type {type(items).__name__}. Prompts are a list, each of them a "
                "string, a list of chat messages or a list of token ids."
            )
        if len(items) == 0:
            raise LowrollError(f"{what} is empty.")
        if isinstance(items, str):
            bos = self.require_tokenizer("A text prompt").bos_token
            self._check_text(items, what, most)
            items = self._tokenize(items, special=not (bos and items.startswith(bos)))
        elif is_chat(items):
            items = self._chat_ids(items, what, chat, most)
        self.check_length(len(items), new, what)
        check_token_ids(items, self.vocabulary, what)
        return [int(token) for token in items]

    def check_length(self, prompt: int, new: int, what: str) -> None:
        if prompt + new > self.context:
            raise PromptTooLong(
                f"{what} is too long: its {prompt:,} tokens and {new:,} new ones exceed the "
                f"model's context of {self.context:,}. Shorten it, or lower max_tokens."
            )

    def _check_text(self, text: str, what: str, most: int) -> None:
        """Refuse text that cannot be tokenized, or that is sure to give over `most` tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LowrollError(f"{what} is not valid Unicode: {error.reason}.") from error
        if len(text) > _CHARACTERS_A_TOKEN * most or self._counts_beyond(text, most):
            raise PromptTooLong(
                f"{what} is too long: {len(text):,} characters, which make more than the "
                f"{most:,} tokens that there is room for. Shorten it."
            )

    def _counts_beyond(self, text: str, most: int) -> bool:
        starts = range(0, len(text), _CHUNK) if len(text) > _CHUNK else ()
        counts = (len(self._tokenize(text[at : at + _CHUNK])) - _TOKENS_A_CUT for at in starts)
        return any(total > most for total in accumulate(counts))

    def _tokenize(self, text: str, special: bool = False) -> list[int]:
        tokenizer = self.require_tokenizer("A text prompt")
        return tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _chat_ids(
        self, messages: Sequence[Any], what: str, chat: ChatOptions, most: int
    ) -> list[int]:
        tokenizer = self.require_tokenizer("A chat prompt")
        if not tokenizer.chat_template:
            raise LowrollError(f"{what} is a chat, but the model has no chat template; pass text.")
        if not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
            raise LowrollError(f"{what} has a message without a role.")
        if not any(str(message.get("content") or "").strip() for message in messages):
            raise LowrollError(f"{what} is empty: none of its messages has any content.")
        continues = chat.continues(messages)
        apply = partial(
            tokenizer.apply_chat_template,
            list(messages),
            tools=chat.tools,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            **chat.chat_template_kwargs or {},
        )
        try:
            self._check_text(text := apply(tokenize=False), what, most)
            # Such a tokenizer keeps control tokens inside messages as text, which `text` hides.
            if getattr(tokenizer, "sanitize_control_tokens", False):
                return apply(return_dict=False)
        except (
            TemplateError,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise LowrollError(
                f"{what} does not fit the chat template: {short_message(error)}"
            ) from error
        return self._tokenize(text)

    def decoder(self, skip_special_tokens: bool) -> Decoder:
        if skip_special_tokens not in self._decoders:
            tokenizer = self.require_tokenizer("Text")
            self._decoders[skip_special_tokens] = Decoder(
                tokenizer, self.vocabulary, skip_special_tokens
            )
        return self._decoders[skip_special_tokens]

    def finish_reason(self, ids: list[int], start: int, sampling: Sampling) -> FinishReason | None:
        """Tell why the sample `ids[start:]` ends with its latest token, if it does."""
        if self.ends_turn(ids[-1], sampling) or self._reached_stop(ids, start, sampling):
            return "stop"
        return "length" if len(ids) - start == sampling.max_tokens else None

    def ends_turn(self, token: int, sampling: Sampling) -> bool:
        return token in self._end_tokens and not sampling.ignore_eos

    def _reached_stop(self, ids: list[int], start: int, sampling: Sampling) -> bool:
        """Tell whether the latest token completed a stop string.

        One may name a special token, or span one that the sample's text leaves out.
        """
        if not sampling.stop:
            return False
        # A token is at least a byte, so a string that has just ended lies within this many.
        count = 4 * max(map(len, sampling.stop)) + 1
        decoders = map(self.decoder, {False, sampling.skip_special_tokens})
        tails = (each.added(ids, each.back(ids, len(ids), count, start)) for each in decoders)
        return any(stop in tail for tail in tails for stop in sampling.stop)

    def decode(self, ids: list[int], start: int, sampling: Sampling) -> str:
        """Give what the sample `ids[start:]` adds to its prompt's text, up to a stop string."""
        if self.tokenizer is None or start == len(ids):
            return ""
        drops_last = not sampling.skip_special_tokens and self.ends_turn(ids[-1], sampling)
        text = self.decoder(sampling.skip_special_tokens).added(ids, start, len(ids) - drops_last)
        return before_stop(text, sampling.stop)


def before_stop(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
