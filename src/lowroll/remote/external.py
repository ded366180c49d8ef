"""What vLLM and SGLang have in common: a request for each prompt, and a sync that is checked."""

import hashlib
import json
import os
import shutil
import tempfile
import threading
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowroll.chat import ChatOptions, is_chat
from lowroll.checkpoint.dialects import modelopt
from lowroll.checkpoint.writer.layout import Layout
from lowroll.errors import LowrollError, Unreachable, check_choice, short_message
from lowroll.planning import Plan, fetch, meta_model, read_config
from lowroll.policy.trainer_model import layers_of
from lowroll.remote import sync_check
from lowroll.remote.base import GenerateRequest, Remote, ServerInfo, chat_request
from lowroll.remote.http import Http, retried
from lowroll.rollout import RUNNING, Rollout, Sampling
from lowroll.sync.sender import BUSY, Sent
from lowroll.sync.spool import Spool
from lowroll.utils.files import translate_io_errors
from lowroll.utils.isolation import isolated
from lowroll.weights import Policy, shards_of
from lowroll.weights.merge_error import IN_AN_ENGINE, RoundingLoss
from lowroll.weights.policy import Named, send_once

_REQUESTS = 128  # the most that are open at once


@dataclass(frozen=True)
class Options:
    """As `connect` describes them."""

    model: str | os.PathLike[str] | None
    folder: Path | None
    tolerance: float | None


def seed_of(*numbers: int) -> int:
    """31 bits, which leaves a server room to count on from it."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4]) >> 1


def version_in(label: object) -> int:
    """Servers take any text. Whatever is not one of our numbers counts as 0."""
    return int(label) if isinstance(label, str) and label.isdecimal() else 0


class _Gate:
    """Holds this connection's requests back during an update."""

    def __init__(self) -> None:
        self._changed, self._inside, self._shut = threading.Condition(), 0, False

    @contextmanager
    def passed(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._shut)
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    @contextmanager
    def shut(self, drained: bool) -> Iterator[None]:
        try:
            with self._changed:
                self._shut = True
                self._changed.wait_for(lambda: not (drained and self._inside))
            yield
        finally:
            with self._changed:
                self._shut = False
                self._changed.notify_all()


class ExternalEngine(Remote):
    """A subclass speaks its server's routes. `card` is its entry in /v1/models."""

    def __init__(self, http: Http, card: dict[str, Any], options: Options) -> None:
        self._http, self._card, self._options = http, card, options
        self._gate, self._syncing = _Gate(), threading.Lock()
        self._known_version, self._doubt = 0, ""
        self._written: list[Path] = []
        self._rounding_loss = RoundingLoss()
        self.last_update: Sent | None = None

    @property
    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Its `model` path, its `format`, and whatever else bears on its results."""

    @abstractmethod
    def _version(self) -> int: ...

    @abstractmethod
    def _check(self, sampling: Sampling) -> None:
        """Refuse, or warn, if it cannot give the logprobs as sampled, or the experts."""

    @abstractmethod
    def _reworded(self, body: dict[str, Any]) -> dict[str, Any]:
        """Adapt `chat_request`'s body, so that the server renders the chat as it is written."""

    @abstractmethod
    def _samples(self, ids: list[int], seed: int, n: int, sampling: Sampling) -> list[Rollout]: ...

    @abstractmethod
    def _logprobs(self, ids: list[int]) -> Tensor: ...

    @abstractmethod
    def _deliver(self, tensors: Named, running: str, delta: bool, version: int) -> Plan:
        """Check all of an update, and only then load it, within `_updating`."""

    @property
    def about(self) -> ServerInfo:
        digest = hashlib.sha256(json.dumps([self._http.url, self._settings]).encode()).hexdigest()
        return ServerInfo(
            self._settings["model"], self._settings["format"], digest[:32], self._version()
        )

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise LowrollError(
                f"{self._http.url} does not answer as the tested releases do "
                f"({type(error).__name__}: {short_message(error)})."
            ) from error

    def _tokenized(self, body: dict[str, Any], special: bool = False) -> list[int]:
        body = body | {"model": self._card["id"], "add_special_tokens": special}
        return self._http.post("/tokenize", body)["tokens"]

    def _ids(self, prompt: Any, chat: ChatOptions) -> list[int]:
        if is_chat(prompt):
            return self._tokenized(self._reworded(chat_request(prompt, chat)))
        if isinstance(prompt, list):
            return prompt
        # As in `Engine`, text gets the tokenizer's BOS token unless it begins with that.
        ids = self._tokenized({"prompt": prompt}, special=True)
        if len(ids) > 1 and ids[0] == ids[1]:
            return self._tokenized({"prompt": prompt})
        return ids

    def _fill(self, order: GenerateRequest) -> None:
        self._check(order.sampling)
        self._known_version = retried(self._version)

        def request(index: int) -> list[Rollout]:
            with self._gate.passed(), self._understood():
                if self._doubt:
                    raise LowrollError(f"{self._doubt} Sync again before sampling.")
                version, ids = self._known_version, self._ids(order.prompts[index], order.chat)
                seed = seed_of(order.sampling.seed, order.first + index)
                samples = self._samples(ids, seed, order.n, order.sampling)
            if not all(each.logprobs.isfinite().all() for each in samples):
                raise LowrollError(f"{self._http.url} gives logprobs that are not finite.")
            return [replace(each, version=version, sampling=order.sampling) for each in samples]

        threads = ThreadPoolExecutor(_REQUESTS)
        try:
            indices = range(len(order.prompts))
            jobs = {threads.submit(retried, partial(request, i)): i for i in indices}
            for job in as_completed(jobs):
                for index, rollout in enumerate(job.result(), start=jobs[job] * order.n):
                    order.finished(index, rollout)
                order.progress(order.n * order.sampling.max_tokens)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _has_experts(self) -> list[bool]:
        """For each layer of the model."""
        layers = layers_of(meta_model(read_config(self._source)).get_decoder())
        return [any(".experts." in name for name in layer.state_dict()) for layer in layers]

    def _of_moe_layers(self, experts: Tensor | None) -> Tensor | None:
        """Both servers leave a row of zeros for each dense layer."""
        if experts is None:
            return None
        is_padded = experts.shape[1] == len(self._has_experts)
        return (experts[:, self._has_experts] if is_padded else experts).to(torch.int16)

    def _lacks_experts(self, remedy: str) -> None:
        warnings.warn(
            f"{self._http.url} gives no routed experts, so its rollouts cannot be replayed. "
            + remedy,
            stacklevel=1,
        )

    @cached_property
    def _probe(self) -> sync_check.Probe:
        def ask(ids: list[int]) -> Tensor:
            with self._understood():
                return retried(partial(self._logprobs, ids))

        most = min(sync_check.MOST_TOKENS, (self._card.get("max_model_len") or 2**31) - 8)
        with self._understood():
            ids = self._tokenized({"prompt": sync_check.TEXT})[:most]
        return sync_check.Probe(self._http.url, ids, ask, self._options.tolerance)

    @isolated()
    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """As `Engine.sync`, in the server's own dialect. Its logprobs are checked afterwards."""
        check_choice("running", running, RUNNING)
        if not self._syncing.acquire(blocking=False):
            raise LowrollError(BUSY)
        try:
            expected = self._probe.expected(policy)
            update = partial(self._update, running, delta, expected)
            return send_once(policy, update, self._rounding_loss)
        finally:
            self._syncing.release()

    def _update(self, running: str, delta: bool, expected: Tensor | None, tensors: Named) -> int:
        version = self._version() + 1
        if not (self._doubt or self._is_paused()):
            self._probe.start()
        try:
            plan = self._deliver(tensors, running, delta, version)
            self._probe.verify(expected, plan)
        except sync_check.WrongWeights as error:
            self._doubt = str(error)
            raise
        self._doubt = ""
        self._rounding_loss.warn(plan, IN_AN_ENGINE)
        return version

    def _is_paused(self) -> bool:
        return False

    @abstractmethod
    def _pause(self, running: str) -> None: ...

    @abstractmethod
    def _resume(self) -> None:
        """With no cached prefix left."""

    @contextmanager
    def _updating(self, running: str, version: int) -> Iterator[None]:
        """A server whose update fails stays paused, rather than sample from half of it."""
        with self._gate.shut(drained=running == "wait"):
            self._pause(running)
            try:
                yield
            except BaseException as error:
                self._doubt = f"An update of {self._http.url} broke off, so it was left paused."
                if isinstance(error, LowrollError):
                    raise type(error)(f"{error} {self._doubt}") from error
                raise
            self._known_version = version
            self._resume()

    def _commit(self, path: str, body: dict[str, Any], version: int) -> None:
        """Only the answer may have been lost, so ask rather than send it again."""
        try:
            self._http.post(path, body)
        except Unreachable:
            if retried(self._version) != version:
                raise

    @property
    def _source(self) -> str | os.PathLike[str]:
        return self._options.model or self._settings["model"]

    @cached_property
    def _layout(self) -> Layout:
        try:
            return Layout.of(self._source)
        except LowrollError as error:
            raise LowrollError(
                f"An update is laid out like the checkpoint that {self._http.url} loaded. {error} "
                "If it has another path here, connect with model=."
            ) from error

    def _spooled(self, tensors: Named) -> Spool:
        spool = Spool(self._layout.plan)
        spool.stage(shards_of(spool.plan, tensors))()
        return spool

    def _on_disk(self, tensors: Named, version: int) -> str:
        """A checkpoint in the shared folder. The one before it stays, as a server may go back."""
        spool, shared = self._spooled(tensors), self._options.folder
        assert shared
        configs = filter(None, (fetch(self._source, n) for n in ("config.json", modelopt.FILE)))
        with translate_io_errors(shared):
            shared.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"version-{version}-", dir=shared))
            try:
                folder.chmod(shared.stat().st_mode)
                for path in configs:
                    shutil.copyfile(path, folder / path.name)
                self._layout.write(spool.parts(), folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
            self._written.append(folder)
            while len(self._written) > 2:
                shutil.rmtree(self._written.pop(0))
        return str(folder)
