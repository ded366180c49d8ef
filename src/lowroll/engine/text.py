"""Between text and tokens: prompts on the way in, stop strings and samples on the way out."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lowroll.chat import NO_OPTIONS, ChatOptions, is_chat
from lowroll.engine.prompts import plain
from lowroll.errors import LowrollError, gist
from lowroll.rollout import FinishReason, Sampling, check_token_ids

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Tensor

# No vocabulary's tokens average this many characters, so longer text is refused untokenized.
_CHARACTERS_A_TOKEN = 256


class PromptTooLong(LowrollError):
    """A prompt that, with the tokens to follow it, does not fit the context or the KV cache."""


class Text:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        config: PreTrainedConfig,
        end_tokens: frozenset[int] = frozenset(),
    ) -> None:
        self.tokenizer, self._end_tokens = tokenizer, end_tokens
        self.vocabulary: int = config.get_text_config().vocab_size
        self.context: int = config.get_text_config().max_position_embeddings

    def require_tokenizer(self, purpose: str) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise LowrollError(
                f"{purpose} needs a tokenizer, and none is stored with this model. Save one "
                "beside it, or pass tokenizer= to Engine."
            )
        return self.tokenizer

    def encode(
        self, prompt: Prompt, new: int, what: str, chat: ChatOptions = NO_OPTIONS
    ) -> list[int]:
        """The ids of a prompt that `new` tokens will follow. `what` is its name in errors."""
        items: Any = plain(prompt)
        if not isinstance(items, str | list | tuple):
            raise LowrollError(
                f"{what} is of type {type(items).__name__}. Prompts are a list, each of them a "
                "string, a list of chat messages or a list of token ids."
            )
        if len(items) == 0:
            raise LowrollError(f"{what} is empty.")
        if isinstance(items, str):
            bos = self.require_tokenizer("A text prompt").bos_token
            items = self._tokenize(items, what, special=not (bos and items.startswith(bos)))
        elif is_chat(items):
            items = self._tokenize(self._render(items, what, chat), what, special=False)
        self.check_length(len(items), new, what)
        check_token_ids(items, self.vocabulary, what)
        return [int(token) for token in items]

    def check_length(self, prompt: int, new: int, what: str) -> None:
        if prompt + new > self.context:
            raise PromptTooLong(
                f"{what} is too long: its {prompt:,} tokens and {new:,} new ones exceed the "
                f"model's context of {self.context:,}. Shorten it, or lower max_tokens."
            )

    def _tokenize(self, text: str, what: str, special: bool) -> list[int]:
        if len(text) > _CHARACTERS_A_TOKEN * self.context:
            raise PromptTooLong(
                f"{what} is too long: {len(text):,} characters, for a context of "
                f"{self.context:,} tokens."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LowrollError(f"{what} is not valid Unicode: {error.reason}.") from error
        tokenizer = self.require_tokenizer("A text prompt")
        return tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _render(self, messages: Sequence[Any], what: str, chat: ChatOptions) -> str:
        tokenizer = self.require_tokenizer("A chat prompt")
        if not tokenizer.chat_template:
            raise LowrollError(f"{what} is a chat, but the model has no chat template; pass text.")
        if not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
            raise LowrollError(f"{what} has a message without a role.")
        if not any(str(message.get("content") or "").strip() for message in messages):
            raise LowrollError(f"{what} is empty: none of its messages has any content.")
        continues = chat.continues(messages)
        try:
            return tokenizer.apply_chat_template(
                list(messages),
                tools=chat.tools,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                tokenize=False,
                **chat.chat_template_kwargs or {},
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise LowrollError(f"{what} does not fit the chat template: {gist(error)}") from error

    def finish_reason(self, tokens: list[int], sampling: Sampling) -> FinishReason | None:
        if self._reached_end(tokens, sampling) or self._reached_stop(tokens, sampling.stop):
            return "stop"
        return "length" if len(tokens) == sampling.max_tokens else None

    def _reached_end(self, tokens: list[int], sampling: Sampling) -> bool:
        return bool(tokens) and tokens[-1] in self._end_tokens and not sampling.ignore_eos

    def _reached_stop(self, tokens: list[int], stops: tuple[str, ...]) -> bool:
        """Whether the latest token completed a stop string, which may be a special token."""
        if not stops:
            return False
        # A token is at least a byte, so a string that has just ended lies within these.
        tail = tokens[-(4 * max(map(len, stops)) + 1) :]
        text = self.require_tokenizer("A stop string").decode(
            tail, clean_up_tokenization_spaces=False
        )
        return any(stop in text for stop in stops)

    def decode(self, tokens: list[int], sampling: Sampling) -> str:
        """A sample's text, up to its first stop string."""
        if self.tokenizer is None:
            return ""
        skip = sampling.skip_special_tokens
        if not skip and self._reached_end(tokens, sampling):
            tokens = tokens[:-1]
        text = self.tokenizer.decode(
            tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False
        )
        return before_stop(text, sampling.stop)


def before_stop(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
