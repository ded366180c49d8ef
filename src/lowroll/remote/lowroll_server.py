"""The client for `lowroll serve`, and the transport that carries updates to it."""

import base64
import io
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.chat import ChatOptions, is_chat
from lowroll.errors import LowrollError, Unreachable
from lowroll.remote.base import GenerateRequest, RemoteEngine, ServerInfo, chat_request
from lowroll.remote.http import HttpClient, retry
from lowroll.remote.top_logprobs import completion_pairs, completion_settings, with_top_logprobs
from lowroll.rollout import Rollout, Sampling
from lowroll.sync import OutgoingUpdate, ReceiverState, Sender, Transport, UpdateInfo, frames
from lowroll.utils.batching import token_batches
from lowroll.weights import Policy

# One request holds at most this many samples, and this many tokens or characters of prompts.
_MAX_SEQUENCES = 1024
_CHUNK_BYTES = 2**20  # small enough that its copies on the way to the socket stay in the cache
_MAX_ITEMS = 2**20
_MAX_TOP_LOGPROBS = 2**22  # in one answer, which is the server's limit
_EXTRA_OUTPUTS = ("token_ids", "tokens_as_token_ids", "routed_experts", "weight_version")


@dataclass(frozen=True)
class HttpTransport(Transport):
    """The transport to a lowroll server, on which an update is one request."""

    http: HttpClient

    def state(self) -> ReceiverState:
        return ReceiverState.from_document(self.http.fetch("/weights"))

    def plan_document(self) -> dict[str, Any]:
        return self.http.fetch("/weights/plan")

    def send(self, update: OutgoingUpdate) -> int:
        options = {
            "content": update.buckets(_CHUNK_BYTES),
            "headers": {"Content-Type": frames.MEDIA_TYPE},
        }
        try:
            return self.http.fetch("/weights", "POST", **options)["version"]
        except Unreachable as error:
            if update.digest is None:  # the end was never sent, so the update cannot have landed
                raise
            # Perhaps only the answer was lost, so ask rather than send the update again.
            try:
                state = self.wait_until_idle(self.http.timeout)
            except Unreachable:
                raise Unreachable(f"{error} The update may or may not have landed.") from error
            if not state.holds(update):
                raise
            return state.version


class LowrollClient(RemoteEngine):
    """A client for a lowroll server, whose rollouts have the bits of an `Engine`'s."""

    def __init__(self, http: HttpClient, card: dict[str, Any]) -> None:
        self._http = http
        self._sender = Sender(HttpTransport(http))
        self._max_sequences = min(_MAX_SEQUENCES, card["max_queued_seqs"])
        self._card = card

    @property
    def max_model_len(self) -> int | None:
        return self._card.get("max_model_len")

    @property
    def max_open_episodes(self) -> int | None:
        return self._card.get("max_open_episodes")

    @property
    def about(self) -> ServerInfo:
        match self._http.fetch("/v1/models"):
            case {"data": [{"owned_by": "lowroll"} as card]}:
                version = card["weight_version"]
                return ServerInfo(card["id"], card["format"], card["fingerprint"], version)
        raise LowrollError(f"{self._http.url} is not a lowroll server.")

    @property
    def last_update(self) -> UpdateInfo | None:
        """The latest update from this connection that landed, if one has."""
        return self._sender.last_update

    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """Replace the server's weights, as `Sender.sync` describes, and return their version."""
        return self._sender.sync(policy, running=running, delta=delta)

    def close(self) -> None:
        self._http.close()

    def _generate(self, request: GenerateRequest) -> None:
        prompts = (self._render_chat(prompt, request.chat) for prompt in request.prompts)
        num_top = request.sampling.max_tokens * request.sampling.top_logprobs
        max_sequences = min(self._max_sequences, _MAX_TOP_LOGPROBS // max(1, num_top))
        max_prompts = max(1, max_sequences // request.n)

        def cost(prompt: Any) -> int:
            """Count a short prompt as so long that at most `max_prompts` fit in the budget."""
            return max(len(prompt), _MAX_ITEMS // max_prompts)

        first = 0
        for batch in token_batches(prompts, cost, _MAX_ITEMS, padded=False):
            retry(partial(self._sample_batch, request, first, batch, set()), self._http.timeout)
            first += len(batch)

    def _render_chat(self, prompt: Any, chat: ChatOptions) -> Any:
        """Have the server turn a chat into token ids. Any other prompt is sent as it is."""
        if not is_chat(prompt):
            return prompt
        return self._http.post("/tokenize", chat_request(prompt, chat))["tokens"]

    def _sample_batch(
        self, request: GenerateRequest, first: int, batch: list[Any], done: set[int]
    ) -> None:
        """Stream the samples of the prompts from `first` on, except those that are `done`.

        A batch that is tried again draws the same samples, so each is passed on only once.
        """
        body = completion_settings(request.sampling)
        body |= {f"return_{name}": True for name in _EXTRA_OUTPUTS}
        body |= {"prompt": batch, "first_prompt_index": request.first_index + first}
        body |= {"n": request.n, "stream": True}
        if request.sampling.skip_special_tokens:  # the default, which an older server may not know
            del body["skip_special_tokens"]
        chunks: dict[int, list[dict[str, Any]]] = {}
        with closing(self._http.events("/v1/completions", body)) as events:
            for choice in (choice for event in events for choice in event["choices"]):
                if (index := first * request.n + choice["index"]) in done:
                    continue
                chunks.setdefault(index, []).append(choice)
                tokens = len(choice["token_ids"])
                if choice["finish_reason"]:
                    rollout = _join_chunks(chunks.pop(index), request.sampling)
                    # Progress counts `max_tokens` for each sample, however early it ends.
                    tokens += request.sampling.max_tokens - len(rollout.token_ids)
                    done.add(index)
                    request.finished(index, rollout)
                request.progress(tokens)


def decode_experts(encoded: str | None) -> Tensor | None:
    """Decode routed experts from a .npy file in base64, as both lowroll and vLLM send them."""
    if not encoded:
        return None
    array = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    return torch.from_numpy(array.astype(np.int16))


def _join_chunks(chunks: list[dict[str, Any]], sampling: Sampling) -> Rollout:
    """Build a rollout from the streamed chunks of one choice."""
    last = chunks[-1]
    logprobs = [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]]
    rollout = Rollout(
        prompt_ids=chunks[0]["prompt_token_ids"],
        token_ids=[token for chunk in chunks for token in chunk["token_ids"]],
        logprobs=torch.tensor(logprobs, dtype=torch.float32),
        text="".join(chunk["text"] for chunk in chunks),
        finish_reason=last["finish_reason"],
        experts=decode_experts(last["routed_experts"]),
        version=last["weight_version"],
        later_versions=tuple(map(tuple, last["later_versions"])),
        sampling=sampling,
        suppressed_ids=tuple(last["suppressed_ids"]) if sampling.min_tokens else (),
    )
    if not sampling.top_logprobs:
        return rollout
    rows = (row for chunk in chunks for row in chunk["logprobs"]["top_logprobs"])
    return with_top_logprobs(rollout, list(map(completion_pairs, rows)), sampling.top_logprobs)
