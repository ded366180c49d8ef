"""A lowroll server."""

import base64
import io
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.chat import is_chat
from lowroll.errors import LowrollError, Unreachable
from lowroll.remote.base import GenerateRequest, Remote, ServerInfo, chat_request
from lowroll.remote.http import Http, Overloaded, retried
from lowroll.rollout import Rollout, Sampling
from lowroll.sync import Sender, State
from lowroll.sync.frames import MEDIA_TYPE
from lowroll.sync.sender import state_in

_SEQUENCES, _PROMPT_ITEMS = 1024, 2**20  # the most in one request
_RETRY_SECONDS = 0.5


class RemoteEngine(Sender, Remote):
    """Its rollouts have the bits of an `Engine`'s."""

    def __init__(self, http: Http) -> None:
        super().__init__()
        self._http, self._timeout = http, http.timeout
        self._queue = min(_SEQUENCES, self._model()["max_queued_seqs"])

    def _model(self) -> dict[str, Any]:
        match self._http.document("GET", "/v1/models"):
            case {"data": [{"owned_by": "lowroll"} as model]}:
                return model
        raise LowrollError(f"{self._http.url} is not a lowroll server.")

    @property
    def about(self) -> ServerInfo:
        model = self._model()
        return ServerInfo(
            *(model[key] for key in ("id", "format", "fingerprint", "weight_version"))
        )

    def close(self) -> None:
        self._http.close()

    def _fill(self, order: GenerateRequest) -> None:
        prompts = (
            self._http.post("/tokenize", chat_request(p, order.chat))["tokens"] if is_chat(p) else p
            for p in order.prompts
        )
        for first, batch in _batches(prompts, self._queue // order.n):
            retried(partial(self._request, order, first, batch, set()))

    def _request(
        self, order: GenerateRequest, first: int, batch: list[Any], done: set[int]
    ) -> None:
        """`done` holds the samples that an earlier try has finished."""
        pieces: dict[int, list[dict[str, Any]]] = {}
        with closing(self._choices(batch, order.first + first, order.n, order.sampling)) as choices:
            for choice in choices:
                if (index := first * order.n + choice["index"]) in done:
                    continue
                pieces.setdefault(index, []).append(choice)
                settled = len(choice["token_ids"])
                if choice["finish_reason"]:
                    rollout = _rollout(pieces.pop(index), order.sampling)
                    settled += order.sampling.max_tokens - len(rollout.token_ids)
                    done.add(index)
                    order.finished(index, rollout)
                order.progress(settled)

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
        body |= sampling.document()
        if sampling.skip_special_tokens:  # the default, which an older server need not know of
            del body["skip_special_tokens"]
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


def experts_in(encoded: str | None) -> Tensor | None:
    """From a .npy file in base64."""
    if not encoded:
        return None
    array = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    return torch.from_numpy(array.astype(np.int16))


def _rollout(pieces: list[dict[str, Any]], sampling: Sampling) -> Rollout:
    last = pieces[-1]
    logprobs = [value for piece in pieces for value in piece["logprobs"]["token_logprobs"]]
    return Rollout(
        prompt_ids=pieces[0]["prompt_token_ids"],
        token_ids=[token for piece in pieces for token in piece["token_ids"]],
        logprobs=torch.tensor(logprobs, dtype=torch.float32),
        text="".join(piece["text"] for piece in pieces),
        finish_reason=last["finish_reason"],
        experts=experts_in(last["routed_experts"]),
        version=last["weight_version"],
        later_versions=tuple(map(tuple, last["later_versions"])),
        sampling=sampling,
    )
