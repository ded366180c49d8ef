"""The base of every engine that runs in another process."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from lowroll.chat import ChatOptions, Tool
from lowroll.engine.prompts import list_prompts, to_list
from lowroll.errors import LowrollError, check_integer
from lowroll.rollout import Rollout, Sampling, check_num_samples, make_sampling
from lowroll.utils.isolation import isolated
from lowroll.utils.progress import Advance, ignore_progress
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
    """The arguments of `generate`, checked. Each prompt is text, or a list of messages or ids."""

    prompts: list[Any]
    first_index: int
    n: int
    sampling: Sampling
    chat: ChatOptions
    progress: Advance
    finished: Callable[[int, Rollout], object]


class RemoteEngine(AbstractContextManager["RemoteEngine"]):
    """A `RolloutEngine` in another process, as `lowroll.connect` returns it for a URL."""

    @property
    @abstractmethod
    def about(self) -> ServerInfo:
        """What the engine serves now."""

    @abstractmethod
    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """Replace the weights, as `Engine.sync` does, and return their version.

        With a sharded policy, every rank calls this and the first one sends. With `delta`, only
        what has changed since the last sync travels, where the engine can take that. Of a LoRA
        policy only the adapters do.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the connection."""

    @abstractmethod
    def _generate(self, request: GenerateRequest) -> None:
        """Pass each rollout to `request.finished`, once, with its index in the result."""

    def sleep(self) -> None:
        """Free the server's GPU memory for a trainer, until `wake`, `generate` or `sync`."""
        raise LowrollError("Only vLLM and SGLang can sleep.")

    def wake(self) -> None:
        """Give the server its GPU memory back, if it is asleep."""

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def version(self) -> int:
        """The version of the weights that the engine holds."""
        return self.about.version

    @property
    def max_model_len(self) -> int | None:
        """The most tokens in a prompt with its sample, if the server tells."""
        return None

    @property
    def max_open_episodes(self) -> int | None:
        """How many episodes the server can keep a recurrent model's states for, if it tells."""
        return None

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
        stop_token_ids: Iterable[int] | None = None,
        include_stop_str_in_output: bool = False,
        min_tokens: int = 0,
        top_logprobs: int = 0,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        first_prompt_index: int = 0,
        progress: Advance | None = None,
        finished: Callable[[int, Rollout], object] | None = None,
    ) -> list[Rollout]:
        """Sample as `Engine.generate` does.

        This may take several requests, and a sync may land between them. Many threads may call it
        at once. A setting that the server's logprobs would not reflect is refused.
        """
        check_num_samples(n)
        check_integer("first_prompt_index", first_prompt_index, least=0)
        sampling = make_sampling(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            stop=stop,
            ignore_eos=ignore_eos,
            skip_special_tokens=skip_special_tokens,
            stop_token_ids=stop_token_ids,
            include_stop_str_in_output=include_stop_str_in_output,
            min_tokens=min_tokens,
            top_logprobs=top_logprobs,
        )
        chat = ChatOptions(
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
        )
        prompts = [_to_json(prompt) for prompt in list_prompts(prompts, chat)]
        rollouts: dict[int, Rollout] = {}

        def collect(index: int, rollout: Rollout) -> None:
            rollouts[index] = rollout
            if finished:
                finished(index, rollout)

        advance = progress or ignore_progress
        request = GenerateRequest(prompts, first_prompt_index, n, sampling, chat, advance, collect)
        self._generate(request)
        if len(rollouts) != len(prompts) * n:
            raise LowrollError(f"The server gave {len(rollouts)} of {len(prompts) * n} samples.")
        return [rollouts[index] for index in sorted(rollouts)]


def chat_request(messages: list[Any], chat: ChatOptions) -> dict[str, Any]:
    """Return the body that asks /tokenize for a chat's ids, with only the options that are set."""
    body = {"messages": messages} | chat.document()
    body.pop("continue_final_message", None)
    if chat.continues(messages):
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def _to_json(prompt: Any) -> str | list[Any]:
    """Turn a prompt into the text or the list that a request holds."""
    prompt = to_list(prompt)
    if not isinstance(prompt, str | list | tuple):
        raise LowrollError(f"A prompt is text, messages or token ids, not {type(prompt).__name__}.")
    return prompt if isinstance(prompt, str) else list(prompt)
