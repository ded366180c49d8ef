"""What every engine elsewhere has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lowroll.chat import ChatOptions, Tool, is_chat
from lowroll.engine.prompts import plain, prompts_in
from lowroll.errors import LowrollError, check_integer
from lowroll.rollout import Rollout, Sampling, check_samples, sampling_for
from lowroll.utils.isolation import isolated
from lowroll.weights import Policy


@dataclass(frozen=True)
class ServerInfo:
    """What a server serves. The `fingerprint` changes with whatever could change its results."""

    model: str
    format: str
    fingerprint: str
    version: int


@dataclass(frozen=True)
class GenerateRequest:
    """The arguments of `generate`, checked. Each prompt is text or a list."""

    prompts: list[Any]
    first: int
    n: int
    sampling: Sampling
    chat: ChatOptions
    progress: Callable[[int], object]
    finished: Callable[[int, Rollout], object]

    def settings_for(self, prompts: list[Any]) -> dict[str, Any]:
        """Give the keywords with which another `generate` samples some of the prompts alike."""
        chat = self.chat.document() if any(map(is_chat, prompts)) else {}
        return {"n": self.n} | self.sampling.document() | chat


class Generator(ABC):
    @abstractmethod
    def _fill(self, order: GenerateRequest) -> None:
        """Give each rollout to `order.finished`, once, with its place in the result."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @isolated()
    def generate(
        self,
        prompts: Iterable[Any],
        *,
        n: int = 1,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = 0,
        stop: str | Iterable[str] | None = None,
        ignore_eos: bool = False,
        skip_special_tokens: bool = True,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        first_prompt_index: int = 0,
        progress: Callable[[int], object] | None = None,
        finished: Callable[[int, Rollout], object] | None = None,
    ) -> list[Rollout]:
        """As `Engine.generate`. It may take several requests, and a sync may land between them."""
        check_samples(n)
        check_integer("first_prompt_index", first_prompt_index, least=0)
        sampling = sampling_for(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            stop=stop,
            ignore_eos=ignore_eos,
            skip_special_tokens=skip_special_tokens,
        )
        chat = ChatOptions(
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
        )
        given, rollouts = list(map(_sendable, prompts_in(prompts, chat))), dict[int, Rollout]()

        def note(index: int, rollout: Rollout) -> None:
            rollouts[index] = rollout
            if finished:
                finished(index, rollout)

        self._fill(
            GenerateRequest(given, first_prompt_index, n, sampling, chat, progress or int, note)
        )
        if len(rollouts) != len(given) * n:
            raise LowrollError(f"The server gave {len(rollouts)} of {len(given) * n} samples.")
        return [rollouts[index] for index in sorted(rollouts)]


class Remote(Generator):
    @property
    @abstractmethod
    def about(self) -> ServerInfo: ...

    @abstractmethod
    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int: ...

    @property
    def version(self) -> int:
        return self.about.version


def chat_request(messages: list[Any], chat: ChatOptions) -> dict[str, Any]:
    """Give the body that asks /tokenize for a chat's ids, with only the options that are set."""
    body = {"messages": messages} | chat.document()
    body.pop("continue_final_message", None)
    if chat.continues(messages):
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def _sendable(prompt: Any) -> str | list[Any]:
    prompt = plain(prompt)
    if not isinstance(prompt, str | list | tuple):
        raise LowrollError(f"A prompt is text, messages or token ids, not {type(prompt).__name__}.")
    return prompt if isinstance(prompt, str) else list(prompt)
