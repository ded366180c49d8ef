"""`lowroll.connect`."""

import base64
import io
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.remote.http import Http, Overloaded, Unreachable, as_json, is_url
from lowroll.rollout import Rollout, Sampling, check_samples, listed, sampling_for
from lowroll.sync import FolderSender, Sender, State
from lowroll.sync.frames import MEDIA_TYPE
from lowroll.sync.sender import state_in

_SEQUENCES, _PROMPT_ITEMS = 1024, 2**20  # the most in one request
_RETRY_SECONDS = 0.5


@overload
def connect(target: str, *, api_key: str | None = ..., timeout: float = ...) -> "RemoteEngine": ...
@overload
def connect(target: os.PathLike[str]) -> FolderSender: ...
def connect(
    target: str | os.PathLike[str], *, api_key: str | None = None, timeout: float = 3600
) -> Sender:
    """An engine elsewhere, with the same `generate` and `sync`.

    Args:
        target: the URL of `lowroll serve`; or, for `sync` alone, a folder that an engine watches.
        api_key: by default LOWROLL_API_KEY, if that is set.
        timeout: seconds to wait for the server's next byte, or for room in its queue.
    """
    if is_url(target):
        return RemoteEngine(
            str(target), api_key or os.environ.get("LOWROLL_API_KEY") or None, timeout
        )
    if not isinstance(target, str | os.PathLike):
        raise LowrollError(f"Expected a URL or a folder, not {type(target).__name__}.")
    return FolderSender(target)


class RemoteEngine(Sender):
    """Its rollouts have the bits of an `Engine`'s."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        super().__init__()
        self._http, self._timeout = Http(url, api_key, timeout), timeout
        self._queue = min(_SEQUENCES, self._model()["max_queued_seqs"])

    def _model(self) -> dict[str, Any]:
        match self._http.document("GET", "/v1/models"):
            case {"data": [{"owned_by": "lowroll"} as model]}:
                return model
        raise LowrollError(f"{self._http.url} is not a lowroll server.")

    @property
    def version(self) -> int:
        return self._model()["weight_version"]

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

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
        progress: Callable[[int], object] | None = None,
        finished: Callable[[int, Rollout], object] | None = None,
    ) -> list[Rollout]:
        """As `Engine.generate`. A sync may land between the requests, of 1,024 sequences each."""
        check_samples(n)
        settings = {
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "ignore_eos": ignore_eos,
        }
        sampling = sampling_for(max_tokens=max_tokens, seed=seed, stop=stop, **settings)
        rollouts: dict[int, Rollout] = {}
        for first, batch in _batches(map(self._sendable, listed(prompts)), self._queue // n):
            pieces: dict[int, list[dict[str, Any]]] = {}
            with closing(self._choices(batch, first, n, sampling)) as choices:
                for choice in choices:
                    pieces.setdefault(index := first * n + choice["index"], []).append(choice)
                    settled = len(choice["token_ids"])
                    if choice["finish_reason"]:
                        rollout = rollouts[index] = _rollout(pieces.pop(index), sampling)
                        settled += max_tokens - len(rollout.token_ids)
                        if finished:
                            finished(index, rollout)
                    if progress:
                        progress(settled)
        return [rollouts[index] for index in sorted(rollouts)]

    def _sendable(self, prompt: Any) -> str | list[Any]:
        prompt = prompt.tolist() if isinstance(prompt, Tensor | np.ndarray) else prompt
        if isinstance(prompt, str):
            return prompt
        if not isinstance(prompt, list | tuple):
            raise LowrollError(
                f"A prompt is text, messages or token ids, not {type(prompt).__name__}."
            )
        if prompt and isinstance(prompt[0], Mapping):
            return self._http.document("POST", "/tokenize", **as_json({"messages": prompt}))[
                "tokens"
            ]
        return list(prompt)

    def _choices(
        self, prompts: list[Any], first: int, n: int, sampling: Sampling
    ) -> Generator[dict[str, Any], None, None]:
        wanted = ("token_ids", "tokens_as_token_ids", "routed_experts", "weight_version")
        body = {
            "prompt": prompts,
            "first_prompt_index": first,
            "n": n,
            "logprobs": 0,
            "stream": True,
        }
        body |= asdict(sampling)
        body |= {f"return_{name}": True for name in wanted}
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                for event in self._http.events("/v1/completions", body):
                    yield from event["choices"]
                return
            except Overloaded:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_SECONDS)

    def _state(self) -> State:
        return state_in(self._http.document("GET", "/weights"))

    def _plan_document(self) -> dict[str, Any]:
        return self._http.document("GET", "/weights/plan")

    def _send(self, buckets: Iterator[bytes]) -> int:
        try:
            options = {"content": buckets, "headers": {"Content-Type": MEDIA_TYPE}}
            return self._http.document("POST", "/weights", **options)["version"]
        except Unreachable as error:
            if self._digest is None:  # the seal was never sent
                raise
            return self._outcome(error)

    def _outcome(self, error: Unreachable) -> int:
        """Only the answer may have been lost, so ask rather than send the update again."""
        try:
            state = self._state_when_idle(self._timeout)
        except Unreachable:
            raise Unreachable(f"{error} The update may or may not have landed.") from error
        if state.digest != self._digest:
            raise error
        return state.version


def _batches(prompts: Iterable[Any], most: int) -> Iterator[tuple[int, list[Any]]]:
    """Each with the index of its first prompt."""
    first, batch, size = 0, list[Any](), 0
    for prompt in prompts:
        if batch and (len(batch) >= most or size + len(prompt) > _PROMPT_ITEMS):
            yield first, batch
            first, batch, size = first + len(batch), [], 0
        batch.append(prompt)
        size += len(prompt)
    if batch:
        yield first, batch


def _rollout(pieces: list[dict[str, Any]], sampling: Sampling) -> Rollout:
    last, experts = pieces[-1], None
    if last["routed_experts"]:
        file = io.BytesIO(base64.b64decode(last["routed_experts"]))
        experts = torch.from_numpy(np.load(file, allow_pickle=False))
    logprobs = [value for piece in pieces for value in piece["logprobs"]["token_logprobs"]]
    return Rollout(
        prompt_ids=pieces[0]["prompt_token_ids"],
        token_ids=[token for piece in pieces for token in piece["token_ids"]],
        logprobs=torch.tensor(logprobs, dtype=torch.float32),
        text="".join(piece["text"] for piece in pieces),
        finish_reason=last["finish_reason"],
        experts=experts,
        version=last["weight_version"],
        later_versions=tuple(map(tuple, last["later_versions"])),
        sampling=sampling,
    )
