"""What the clients for vLLM and SGLang share: a request for each prompt, and a checked sync."""

import hashlib
import json
import os
import shutil
import tempfile
import threading
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator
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
from lowroll.planning.routers import find_expert_sets
from lowroll.policy.trainer_model import decoder_layers
from lowroll.remote import sync_check
from lowroll.remote.base import GenerateRequest, RemoteEngine, ServerInfo, chat_request
from lowroll.remote.http import HttpClient, retry
from lowroll.rollout import RUNNING_MODES, Rollout, Sampling
from lowroll.sync import DiskWeightStore, UpdateInfo, one_update_at_a_time
from lowroll.utils.files import translate_io_errors
from lowroll.utils.isolation import isolated
from lowroll.weights import Policy, WeightShard, shards_of
from lowroll.weights.merge_error import ENGINE_REMEDY, RoundingLoss
from lowroll.weights.policy import NamedTensors, send_once

_MAX_OPEN_REQUESTS = 128


@dataclass(frozen=True)
class SyncOptions:
    """The arguments of `connect` that only vLLM and SGLang need, as described there."""

    model: str | os.PathLike[str] | None
    folder: Path | None
    tolerance: float | None


def derive_seed(*numbers: int) -> int:
    """Hash numbers into a seed of 31 bits, which leaves a server room to count on from it."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4]) >> 1


def parse_version(label: object) -> int:
    """Read a server's weight version, which may be any text. What is not a number counts as 0."""
    return int(label) if isinstance(label, str) and label.isdecimal() else 0


def logprobs_tensor(values: Iterable[float | None]) -> Tensor:
    """Gather logprobs from JSON, where one that is not finite is null, into an fp32 tensor."""
    return torch.tensor([torch.nan if x is None else x for x in values], dtype=torch.float32)


class _RequestGate:
    """A gate that holds this connection's requests back during an update."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._in_flight = 0
        self._is_closed = False

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Wait until the gate is open, and count a request as in flight."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_closed)
            self._in_flight += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    @contextmanager
    def closed(self, drain: bool) -> Iterator[None]:
        """Admit no request. With `drain`, first wait for those in flight."""
        try:
            with self._changed:
                self._is_closed = True
                self._changed.wait_for(lambda: not (drain and self._in_flight))
            yield
        finally:
            with self._changed:
                self._is_closed = False
                self._changed.notify_all()


class ExternalEngine(RemoteEngine):
    """A client for another project's server. A subclass speaks that server's routes.

    Such a server loads weights in place and has no checks of its own. So a sync quantizes and
    checks the whole policy first, loads it while the server is paused, and then compares logprobs.

    Args:
        http: the connection to the server.
        card: the server's entry in /v1/models.
        options: how to sync.
    """

    def __init__(self, http: HttpClient, card: dict[str, Any], options: SyncOptions) -> None:
        self.last_update: UpdateInfo | None = None
        self._http = http
        self._card = card
        self._options = options
        self._gate = _RequestGate()
        self._sync_lock = threading.Lock()
        self._meta_model_lock = threading.Lock()
        self._known_version = 0
        self._sync_error = ""  # why the server's weights cannot be trusted, until a sync succeeds
        self._checkpoints: list[Path] = []
        self._rounding_loss = RoundingLoss()

    # What a subclass provides.

    @property
    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The server's `model` path, its `format`, and whatever else bears on its results."""

    @abstractmethod
    def _fetch_version(self) -> int:
        """Ask for the version of the server's weights."""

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
    def _prompt_logprobs(self, ids: list[int]) -> Tensor:
        """Ask for the logprob of each of the tokens but the first."""

    @abstractmethod
    def _pause(self, running: str) -> None:
        """Stop generation, and treat running requests as told."""

    @abstractmethod
    def _resume(self) -> None:
        """Resume generation, with no cached prefix left."""

    @abstractmethod
    def _load_checkpoint(self, path: str, version: int) -> None:
        """Have the paused server load a checkpoint from the shared folder."""

    @abstractmethod
    def _push_weights(self, tensors: NamedTensors, running: str, delta: bool, version: int) -> Plan:
        """Check all of an update, load it within `_paused`, and return its plan."""

    def _is_paused(self) -> bool:
        """Say whether the server is known to be paused, so that it would answer no request."""
        return False

    # The connection.

    @property
    def about(self) -> ServerInfo:
        settings = self._settings
        digest = hashlib.sha256(json.dumps([self._http.url, settings]).encode()).hexdigest()
        return ServerInfo(settings["model"], settings["format"], digest[:32], self._fetch_version())

    def close(self) -> None:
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
        self._known_version = retry(self._fetch_version)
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

    def _sample_prompt(self, request: GenerateRequest, index: int) -> list[Rollout]:
        """Sample one of the prompts, and label its rollouts with the version that drew them."""
        with self._gate.admit(), self._translate_parse_errors():
            if self._sync_error:
                raise LowrollError(f"{self._sync_error} Sync again before sampling.")
            version = self._known_version
            ids = self._encode(request.prompts[index], request.chat)
            seed = derive_seed(request.sampling.seed, request.first_index + index)
            rollouts = self._sample(ids, seed, request.n, request.sampling)
        if not all(rollout.logprobs.isfinite().all() for rollout in rollouts):
            raise LowrollError(f"{self._http.url} gives logprobs that are not finite.")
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
        with self._meta_model_lock:  # or each of the first requests' threads would build one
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
        """Replace the weights, in the server's own dialect, and then check its logprobs."""
        check_choice("running", running, RUNNING_MODES)
        with one_update_at_a_time(self._sync_lock):
            expected = self._sync_check.policy_logprobs(policy)
            send = partial(self._send, running=running, delta=delta, expected=expected)
            return send_once(policy, send, self._rounding_loss)

    def _send(
        self, tensors: NamedTensors, running: str, delta: bool, expected: Tensor | None
    ) -> int:
        """Load whole tensors into the server, from this rank alone, and verify the result."""
        version = self._fetch_version() + 1
        if not (self._sync_error or self._is_paused()):
            self._sync_check.record_baseline()
        if self._options.folder:
            path = self._write_checkpoint(tensors, self._options.folder, version)
            with self._paused(running, version):
                self._load_checkpoint(str(path), version)
            plan = self._layout.plan
        else:
            plan = self._push_weights(tensors, running, delta, version)
        try:
            self._sync_check.verify(expected, plan)
        except sync_check.WrongWeights as error:
            self._sync_error = str(error)
            raise
        self._sync_error = ""
        self._rounding_loss.warn(plan, ENGINE_REMEDY)
        return version

    @cached_property
    def _sync_check(self) -> sync_check.SyncCheck:
        def fetch_logprobs(ids: list[int]) -> Tensor:
            with self._translate_parse_errors():
                return retry(partial(self._prompt_logprobs, ids))

        # A few tokens are left for the sample that a server insists on drawing.
        max_model_len = self._card.get("max_model_len") or 2**31
        max_tokens = min(sync_check.MAX_TOKENS, max_model_len - 8)
        with self._translate_parse_errors():
            ids = self._tokenize({"prompt": sync_check.TEXT})[:max_tokens]
        return sync_check.SyncCheck(self._http.url, ids, fetch_logprobs, self._options.tolerance)

    @contextmanager
    def _paused(self, running: str, version: int) -> Iterator[None]:
        """Pause the server for a load. If that fails it stays paused, as it may hold half of it."""
        with self._gate.closed(drain=running == "wait"):
            self._pause(running)
            try:
                yield
            except BaseException as error:
                url = self._http.url
                self._sync_error = f"An update of {url} broke off, so it was left paused."
                if isinstance(error, LowrollError):
                    raise type(error)(f"{error} {self._sync_error}") from error
                raise
            self._known_version = version
            self._resume()

    def _commit(self, path: str, body: dict[str, Any], version: int) -> None:
        """Post the request that sets the version. If no answer comes, ask rather than repeat it."""
        try:
            self._http.post(path, body)
        except Unreachable:
            if retry(self._fetch_version) != version:
                raise

    @cached_property
    def _layout(self) -> Layout:
        try:
            return Layout.load(self._model_path)
        except LowrollError as error:
            raise LowrollError(
                f"An update is laid out like the checkpoint that {self._http.url} loaded. {error} "
                "If it has another path here, connect with model=."
            ) from error

    def _stage(self, tensors: NamedTensors) -> Iterator[WeightShard]:
        """Quantize and check a whole model on disk, and only then return its shards."""
        store = DiskWeightStore(self._layout.plan)
        swap = store.stage(shards_of(store.plan, tensors))
        swap()
        return store.shards()

    def _write_checkpoint(self, tensors: NamedTensors, shared: Path, version: int) -> Path:
        """Write a checkpoint into `shared`. The one before it stays, as a server may go back."""
        shards = self._stage(tensors)
        configs = (fetch(self._model_path, name) for name in ("config.json", modelopt.FILE))
        with translate_io_errors(shared):
            shared.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"version-{version}-", dir=shared))
            try:
                folder.chmod(shared.stat().st_mode)
                for path in filter(None, configs):
                    shutil.copyfile(path, folder / path.name)
                self._layout.write(shards, folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
            self._checkpoints.append(folder)
            while len(self._checkpoints) > 2:
                shutil.rmtree(self._checkpoints.pop(0))
        return folder
