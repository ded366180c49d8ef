"""The base of the clients for vLLM and SGLang, which make a request for each prompt."""

import hashlib
import json
import os
import threading
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lowroll.chat import ChatOptions, is_chat
from lowroll.errors import LowrollError, short_message
from lowroll.planning import meta_model, read_config
from lowroll.planning.routers import find_expert_sets
from lowroll.policy.trainer_model import decoder_layers
from lowroll.remote.base import GenerateRequest, RemoteEngine, ServerInfo, chat_request
from lowroll.remote.external import sync_check
from lowroll.remote.external.updater import ServedModel, SyncOptions, WeightUpdater
from lowroll.remote.http import HttpClient, retry
from lowroll.rollout import Rollout, Sampling
from lowroll.sync import UpdateInfo
from lowroll.utils.isolation import isolated
from lowroll.weights import Policy

_MAX_OPEN_REQUESTS = 128


def derive_seed(*numbers: int) -> int:
    """Hash numbers into a seed of 31 bits, which leaves a server room to count on from it."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4]) >> 1


def logprobs_tensor(values: Iterable[float | None]) -> Tensor:
    """Gather logprobs from JSON, where one that is not finite is null, into an fp32 tensor."""
    return torch.tensor([torch.nan if x is None else x for x in values], dtype=torch.float32)


class ExternalEngine(RemoteEngine):
    """A client for another project's server. A subclass speaks its routes.

    Args:
        http: the connection to the server.
        card: the server's entry in /v1/models.
        options: how to sync.
    """

    def __init__(self, http: HttpClient, card: dict[str, Any], options: SyncOptions) -> None:
        self._http = http
        self._card = card
        self._options = options
        self._checkpoint_lock = threading.Lock()
        _ = self._updater  # Threads that all came to it first would each build their own.

    # What a subclass provides.

    @property
    @abstractmethod
    def _updater(self) -> WeightUpdater:
        """The part of the client that replaces the server's weights."""

    @property
    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The server's `model` path, its `format`, and whatever else bears on its results."""

    @abstractmethod
    def _check_sampling(self, sampling: Sampling) -> None:
        """Refuse, or warn, if the server cannot give the logprobs as sampled, or the experts."""

    @abstractmethod
    def _adapt_chat(self, body: dict[str, Any]) -> dict[str, Any]:
        """Adapt `chat_request`'s body, so that the server renders the chat as it is written."""

    @abstractmethod
    def _sample(self, ids: list[int], seed: int, n: int, sampling: Sampling) -> list[Rollout]:
        """Draw `n` samples for one prompt."""

    @abstractmethod
    def _prompt_logprobs(self, ids: list[int], replica: int = 0) -> Tensor:
        """Ask one replica for the logprob of each of the tokens but the first."""

    # The connection.

    @property
    def about(self) -> ServerInfo:
        settings = self._settings
        digest = hashlib.sha256(json.dumps([self._http.url, settings]).encode()).hexdigest()
        version = self._updater.fetch_version()
        return ServerInfo(settings["model"], settings["format"], digest[:32], version)

    @property
    def max_model_len(self) -> int | None:
        return self._card.get("max_model_len")

    def close(self) -> None:
        with suppress(LowrollError):  # No other client could tell that SGLang is asleep.
            self.wake()
        self._updater.close()
        self._http.close()

    @property
    def _model_path(self) -> str | os.PathLike[str]:
        """The served checkpoint, by its path on this side."""
        return self._options.model or self._settings["model"]

    @contextmanager
    def _translate_parse_errors(self) -> Iterator[None]:
        """Turn a failure to read an answer into a refusal that names the server."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise LowrollError(
                f"{self._http.url} does not answer as the tested releases do "
                f"({type(error).__name__}: {short_message(error)})."
            ) from error

    # Sampling.

    def _generate(self, request: GenerateRequest) -> None:
        self._check_sampling(request.sampling)
        self._refresh()
        threads = ThreadPoolExecutor(_MAX_OPEN_REQUESTS)
        try:
            jobs = {
                threads.submit(retry, partial(self._sample_prompt, request, index)): index
                for index in range(len(request.prompts))
            }
            for job in as_completed(jobs):
                for index, rollout in enumerate(job.result(), start=jobs[job] * request.n):
                    request.finished(index, rollout)
                request.progress(request.n * request.sampling.max_tokens)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _refresh(self) -> None:
        with self._updater.gate.admit(), self._translate_parse_errors():
            retry(self._updater.refresh)

    def _sample_prompt(self, request: GenerateRequest, index: int) -> list[Rollout]:
        """Sample one of the prompts, and label its rollouts with the version that drew them."""
        with self._updater.gate.admit(), self._translate_parse_errors():
            if error := self._updater.error:
                raise LowrollError(f"{error} Sync again before sampling.")
            self.wake()
            version = self._updater.version
            ids = self._encode(request.prompts[index], request.chat)
            seed = derive_seed(request.sampling.seed, request.first_index + index)
            rollouts = self._sample(ids, seed, request.n, request.sampling)
        if not all(rollout.logprobs.isfinite().all() for rollout in rollouts):
            raise LowrollError(f"{self._http.url} gives logprobs that are not finite.")
        version = max(version, rollouts[0].version)  # Adapters have a version of their own.
        return [replace(each, version=version, sampling=request.sampling) for each in rollouts]

    def _encode(self, prompt: Any, chat: ChatOptions) -> list[int]:
        """Turn any prompt into token ids, by the server's tokenizer."""
        if is_chat(prompt):
            return self._tokenize(self._adapt_chat(chat_request(prompt, chat)))
        if isinstance(prompt, list):
            return prompt
        # As in `Engine`, text gets the tokenizer's BOS token unless it begins with that.
        ids = self._tokenize({"prompt": prompt}, add_special_tokens=True)
        if len(ids) > 1 and ids[0] == ids[1]:
            return self._tokenize({"prompt": prompt})
        return ids

    def _tokenize(self, body: dict[str, Any], add_special_tokens: bool = False) -> list[int]:
        body = body | {"model": self._card["id"], "add_special_tokens": add_special_tokens}
        return self._http.post("/tokenize", body)["tokens"]

    @cached_property
    def _is_moe_layer(self) -> list[bool]:
        """A flag for each decoder layer, which says whether it has routed experts.

        This asks only the planner's test of shapes, as a whole plan takes seconds. A model whose
        experts are not stacks, such as DBRX, is taken to have no dense layer.
        """
        model = meta_model(read_config(self._model_path))
        layers = decoder_layers(model.get_decoder())
        flags = [any(map(find_expert_sets, layer.modules())) for layer in layers]
        return flags if any(flags) else [True] * len(flags)

    def _drop_dense_layers(self, experts: Tensor) -> Tensor:
        """Remove the rows of zeros that both servers leave in routed experts for dense layers.

        vLLM's come as [tokens, layers, top_k], and SGLang's as [tokens, layers * top_k].
        """
        with self._checkpoint_lock:  # or each of the first requests' threads would build one
            is_moe = self._is_moe_layer
        if experts.ndim == 2:
            experts = experts.unflatten(1, (len(is_moe), -1))
        if experts.shape[1] == len(is_moe):
            experts = experts[:, is_moe]
        return experts.to(torch.int16)

    def _warn_no_experts(self, remedy: str) -> None:
        problem = f"{self._http.url} gives no routed experts, so its rollouts cannot be replayed."
        warnings.warn(f"{problem} {remedy}", stacklevel=1)

    # Syncing.

    @isolated()
    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """Replace the weights, in the server's own dialect, and then verify every replica."""
        return self._updater.sync(policy, running, delta)

    @property
    def last_update(self) -> UpdateInfo | None:
        """The latest update that landed, unless it went through a folder."""
        return self._updater.last_update

    def sleep(self) -> None:
        self._updater.sleep()

    def wake(self) -> None:
        self._updater.wake()

    def _probe_ids(self) -> list[int]:
        """Tokenize the text whose logprobs are checked after a sync."""
        # A few tokens are left for the sample that a server insists on drawing.
        max_model_len = self._card.get("max_model_len") or 2**31
        max_tokens = min(sync_check.MAX_TOKENS, max_model_len - 8)
        with self._translate_parse_errors():
            return self._tokenize({"prompt": sync_check.TEXT})[:max_tokens]

    def _probe_logprobs(self, ids: list[int], replica: int) -> Tensor:
        with self._translate_parse_errors():
            return retry(partial(self._prompt_logprobs, ids, replica))

    @property
    def _served(self) -> ServedModel:
        return ServedModel(lambda: self._model_path, self._probe_ids, self._probe_logprobs)
