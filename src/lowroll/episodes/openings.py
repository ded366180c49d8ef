"""How each episode begins: its prompt's tokens, and who answers it."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lowroll.chat import ChatOptions, Tool, is_chat
from lowroll.conversation import Conversation, ResponseFormat
from lowroll.engine.prompts import to_list
from lowroll.engine.text import PromptTooLong, TextProcessor
from lowroll.episodes.environments import (
    Message,
    PerEpisode,
    Responder,
    Setup,
    ToolEnvironment,
    UserEnvironment,
)
from lowroll.episodes.limits import Limits
from lowroll.episodes.tasks import Task, Worker, done, wait
from lowroll.errors import LowrollError, short_message

_CREATING = "Creating the environment"


@dataclass(frozen=True)
class Opening:
    """The start of an episode.

    Attributes:
        messages: its prompt.
        chat: the options that the prompt was rendered with.
        ids: the prompt's tokens.
        responder: who answers its turns, or why nobody does.
        finish: see `Setup`.
    """

    messages: list[Message]
    chat: ChatOptions
    ids: list[int]
    responder: Responder | LowrollError
    finish: Callable[[], object] | None = None


class Opener:
    """Checks and tokenizes a call's prompts, and gives each episode its environment.

    Attributes:
        max_length: the most tokens in an episode, its prompt included.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        environment: Callable[..., Any] | PerEpisode | None,
        tools: Sequence[Tool] | None,
        chat: ChatOptions,
        limits: Limits,
    ) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise LowrollError(
                f"tokenizer must be a transformers tokenizer, not {type(tokenizer).__name__}."
            )
        if not (environment is None or callable(environment) or type(environment) is PerEpisode):
            raise LowrollError(
                f"environment is of type {type(environment).__name__}. It must be a class or a "
                "function that takes a prompt, and returns a new object with step(message)."
            )
        self._chat = chat
        if environment is None and not tools:
            raise LowrollError("Episodes need an environment or tools. For one turn, use generate.")
        self.max_length = max_length
        # Prompts are checked as an engine checks them, though a server's config is not at hand.
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": max_length}
        self._text = TextProcessor(tokenizer, PreTrainedConfig.from_dict(sizes))
        self._format = ResponseFormat(tokenizer)
        self._environment = environment
        self._tools = tools
        self._limits = limits
        if tools:
            self._format.require_tools()
        self._responder = ToolEnvironment(tools if tools and not environment else [], limits)

    def prompt(self, messages: Any, what: str) -> Opening:
        """Check and tokenize one of the call's prompts. Errors call it `what`."""
        messages = to_list(messages)  # pandas reads a list as an array
        ids = self._encode(messages, self._chat, what)
        try:
            return Opening(deepcopy(list(messages)), self._chat, ids, self._responder)
        except (TypeError, RecursionError) as error:
            raise LowrollError(
                f"{what} cannot be copied for its episodes: {short_message(error)}"
            ) from error

    def open(self, prompt: Opening, workers: Mapping[int, Worker]) -> Task[list[Opening]]:
        """Open a prompt's episodes, given each one's worker by its index.

        Their environments are created side by side, and are waited for only if they may change the
        prompt. An episode whose setup fails keeps the plain one, so that it has a turn to return.
        """
        if (environment := self._environment) is None:
            return [prompt] * len(workers)
        calls = []
        for index, worker in workers.items():
            create = environment if callable(environment) else partial(environment.setup, index)
            calls.append(worker.call(_CREATING, partial(create, deepcopy(prompt.messages))))
        if callable(environment):
            return [replace(prompt, responder=UserEnvironment(c, self._limits)) for c in calls]
        openings = []
        for call in calls:
            try:
                openings.append(self._apply((yield from wait(call)), prompt))
            except LowrollError as error:
                openings.append(replace(prompt, responder=error))
        return openings

    def conversation(self, opening: Opening) -> Conversation:
        """Begin a conversation that shares nothing with the prompt's others."""
        messages = deepcopy(opening.messages)
        return Conversation(self._format, messages, list(opening.ids), opening.chat)

    def is_far_too_long(self, messages: list[Message], room: int) -> bool:
        """Tell whether messages are sure to exceed `room` tokens, without tokenizing megabytes."""
        text = "".join(str(message["content"]) for message in messages)
        try:
            if len(text) > room:
                self._text.encode(text, 0, "The environment's answer", max_length=room)
        except PromptTooLong:
            return True
        return False

    def _apply(self, setup: Setup, prompt: Opening) -> Opening:
        """Open an episode with what it has of its own, and otherwise the call's arguments."""
        tools = self._tools if setup.tools is None else setup.tools
        variables = setup.chat_template_kwargs or self._chat.chat_template_kwargs
        chat = replace(self._chat, tools=tools or None, chat_template_kwargs=variables)
        if tools:
            self._format.require_tools()
        responder: Responder
        if setup.environment is None:
            responder = ToolEnvironment(tools or [], self._limits)
        else:
            responder = UserEnvironment(done(setup.environment), self._limits)
        messages = prompt.messages if setup.messages is None else setup.messages
        ids = self._encode(messages, chat, "The environment's prompt")
        return Opening(deepcopy(list(messages)), chat, ids, responder, setup.finish)

    def _encode(self, messages: Any, chat: ChatOptions, what: str) -> list[int]:
        if not is_chat(messages):
            raise LowrollError(
                f"{what} is no chat. Episodes begin with a list of messages, such as "
                '[{"role": "user", "content": "..."}], and `chats` is a list of those, such as '
                'dataset["prompt"].'
            )
        try:
            return self._text.encode(messages, 1, what, chat)
        except PromptTooLong as error:  # whose remedy is for `generate`
            raise PromptTooLong(
                f"{what} is too long: it leaves no room for a turn within an episode's "
                f"{self.max_length:,} tokens. Shorten it. That limit is the least of max_length, "
                "the model's context and the KV cache."
            ) from error
