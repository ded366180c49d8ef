"""What every engine elsewhere has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from lowroll.ambient import isolated
from lowroll.errors import LowrollError, check_integer
from lowroll.rollout import Rollout, Sampling, check_samples, listed, sampling_for
from lowroll.sync import Policy


@dataclass(frozen=True)
class About:
    """What a server serves. The `fingerprint` changes with whatever could change its results."""

    model: str
    format: str
    fingerprint: str
    version: int


@dataclass(frozen=True)
class Order:
    """The arguments of `generate`, checked. Each prompt is text or a list."""

    prompts: list[Any]
    first: int
    n: int
    sampling: Sampling
    progress: Callable[[int], object]
    finished: Callable[[int, Rollout], object]


class Generator(ABC):
    @abstractmethod
    def _fill(self, order: Order) -> None:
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
        first_prompt_index: int = 0,
        progress: Callable[[int], object] | None = None,
        finished: Callable[[int, Rollout], object] | None = None,
    ) -> list[Rollout]:
        """As `Engine.generate`. It may take several requests, and a sync may land between them."""
        check_samples(n)
        check_integer("first_prompt_index", first_prompt_index, least=0)
        settings = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop}
        sampling = sampling_for(max_tokens=max_tokens, seed=seed, ignore_eos=ignore_eos, **settings)  # type: ignore[arg-type]
        given, rollouts = [_sendable(prompt) for prompt in listed(prompts)], dict[int, Rollout]()

        def note(index: int, rollout: Rollout) -> None:
            rollouts[index] = rollout
            if finished:
                finished(index, rollout)

        self._fill(Order(given, first_prompt_index, n, sampling, progress or int, note))
        if len(rollouts) != len(given) * n:
            raise LowrollError(f"The server gave {len(rollouts)} of {len(given) * n} samples.")
        return [rollouts[index] for index in sorted(rollouts)]


class Remote(Generator):
    @property
    @abstractmethod
    def about(self) -> About: ...

    @abstractmethod
    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int: ...

    @property
    def version(self) -> int:
        return self.about.version


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def _sendable(prompt: Any) -> str | list[Any]:
    prompt = prompt.tolist() if isinstance(prompt, Tensor | np.ndarray) else prompt
    if not isinstance(prompt, str | list | tuple):
        raise LowrollError(f"A prompt is text, messages or token ids, not {type(prompt).__name__}.")
    return prompt if isinstance(prompt, str) else list(prompt)
