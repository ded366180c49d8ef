"""The steps of an update of another project's server: validate, pause, load, resume and verify."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowroll.checkpoint.writer.layout import Layout
from lowroll.errors import LowrollError, Unreachable, check_choice, short_message
from lowroll.planning import Plan
from lowroll.remote.external import sync_check
from lowroll.remote.external.buckets import BucketTransport, fill_buckets, send_buckets
from lowroll.remote.external.checksums import ChecksumCheck, Checksums
from lowroll.remote.external.folder import CheckpointFolder
from lowroll.remote.external.gate import RequestGate
from lowroll.remote.http import HttpClient, retry
from lowroll.rollout import RUNNING_MODES
from lowroll.sync import UpdateInfo, one_update_at_a_time
from lowroll.utils.isolation import warn
from lowroll.weights import Policy
from lowroll.weights.lora import Lora, lora_of
from lowroll.weights.merge_error import ENGINE_REMEDY, RoundingLoss
from lowroll.weights.policy import NamedTensors, send_once
from lowroll.weights.quantizing import check_finite_shard

TRANSPORTS = ("broadcast", "ipc", "http")
MEMORY_TAGS = ("weights", "kv_cache")
"""The parts of a server's memory that can sleep, under the names that both servers give them."""


@dataclass(frozen=True)
class SyncOptions:
    """The arguments of `connect` that only vLLM and SGLang need, as described there."""

    model: str | os.PathLike[str] | None
    folder: Path | None
    tolerance: float | None
    transport: str | None
    checksums: bool


@dataclass(frozen=True)
class ServedModel:
    """What an updater asks of the server's client.

    Attributes:
        path: returns the served checkpoint, by its path on this side.
        probe_ids: tokenizes the text whose logprobs are checked.
        probe_logprobs: asks one replica for the logprob of each of those tokens but the first.
    """

    path: Callable[[], str | os.PathLike[str]]
    probe_ids: Callable[[], list[int]]
    probe_logprobs: Callable[[list[int], int], Tensor]


def parse_version(label: object) -> int:
    """Read a server's weight version, which may be any text. What is not a number counts as 0."""
    return int(label) if isinstance(label, str) and label.isdecimal() else 0


class WeightUpdater(ABC):
    """The trainer's side of updates. A subclass speaks one server's routes.

    Such a server loads weights in place and has no checks of its own. So it is paused until a whole
    update has landed, and is then compared with the policy.

    Attributes:
        gate: holds the connection's own requests back during an update.
        version: the version of the server's weights, as last seen.
        error: why those weights cannot be trusted, until a sync succeeds.
        last_update: the latest update that landed, unless it went through a folder.
    """

    def __init__(self, http: HttpClient, served: ServedModel, options: SyncOptions) -> None:
        self.gate = RequestGate()
        self.version = 0
        self.error = ""
        self.last_update: UpdateInfo | None = None
        self._http = http
        self._served = served
        self._options = options
        self._folder = CheckpointFolder(options.folder) if options.folder else None
        self._transport: BucketTransport | None = None
        self._synced_version: int | None = None
        self._asleep: list[str] = []
        self._found_paused = False  # by someone else, at the start of this sync
        self._checksum_check = ChecksumCheck(http.url)
        self._rounding_loss = RoundingLoss()
        self._lock = threading.Lock()
        self._memory_lock = threading.Lock()

    # What a subclass provides.

    @property
    @abstractmethod
    def replicas(self) -> int:
        """The number of the server's data-parallel replicas."""

    @abstractmethod
    def fetch_version(self) -> int:
        """Ask for the version of the server's weights."""

    @abstractmethod
    def _check_server(self) -> None:
        """Refuse a server that cannot take an update in the way that the options ask for."""

    @abstractmethod
    def _open_transport(self) -> BucketTransport:
        """Connect to the server's ranks, which go on serving."""

    @abstractmethod
    def _is_paused(self) -> bool:
        """Say whether the server may be paused, in which case it would answer no request."""

    @abstractmethod
    def _pause(self, running: str) -> None:
        """Stop generation, and treat running requests as told."""

    @abstractmethod
    def _resume(self) -> None:
        """Resume generation, with no cached prefix left."""

    @abstractmethod
    def _begin_update(self, after_failure: bool) -> None:
        """Have the paused server prepare for buckets, and first end any update that broke off."""

    @abstractmethod
    def _end_update(self) -> None:
        """Have the server repack what it has loaded."""

    @abstractmethod
    def _load_checkpoint(self, path: str, version: int) -> None:
        """Have the paused server load a checkpoint from the shared folder, and set its version."""

    @abstractmethod
    def _set_version(self, version: int) -> None:
        """Label the server's weights."""

    @abstractmethod
    def _fetch_checksums(self) -> Checksums | None:
        """Ask for the checksums of every rank. Return None if the server offers none."""

    @abstractmethod
    def _release_memory(self, tags: Sequence[str]) -> None:
        """Have the server free these parts of its memory. Its weights wait on the host."""

    @abstractmethod
    def _resume_memory(self, tags: Sequence[str]) -> None:
        """Have the server take these parts of its memory back."""

    def refresh(self) -> None:
        """Find out what the server holds now. No update of this connection may be landing."""
        self.version = self.fetch_version()

    def _sync_adapters(self, policy: Policy, lora: Lora, running: str) -> int:
        """Replace the server's adapters with a policy's `lora`, and return the new version."""
        raise LowrollError(
            f"A LoRA policy holds only adapters, and {self._http.url} is sent only whole models. "
            "Sample with `lowroll serve` or vLLM, or train with the adapters merged."
        )

    @property
    def _uses_buckets(self) -> bool:
        """Whether updates go by `_open_transport`. If not, `_load` checks them whole itself."""
        return self._folder is None

    @property
    def _bucket_layout(self) -> Layout:
        """The tensors that the server expects in buckets."""
        return self._layout

    # Sharing devices.

    def sleep(self) -> None:
        """Free the server's device memory, once this connection's requests have ended."""
        with one_update_at_a_time(self._lock), self.gate.closed(drain=True), self._memory_lock:
            if tags := [tag for tag in MEMORY_TAGS if tag not in self._asleep]:
                self._release_memory(tags)
                self._asleep = list(MEMORY_TAGS)

    def wake(self, tags: Sequence[str] = MEMORY_TAGS) -> None:
        """Give the server those of these parts of its memory back that are asleep."""
        with self._memory_lock:
            if waking := [tag for tag in tags if tag in self._asleep]:
                torch.cuda.empty_cache()  # or the trainer's cached blocks would be in the way
                self._resume_memory(waking)
                self._asleep = [tag for tag in self._asleep if tag not in waking]

    # Syncing.

    def sync(self, policy: Policy, running: str, delta: bool) -> int:
        """Replace the weights, and verify them. Every rank of a sharded policy must call this."""
        check_choice("running", running, RUNNING_MODES)
        with one_update_at_a_time(self._lock):
            if lora := lora_of(policy):
                return self._sync_adapters(policy, lora, running)
            expected = sync_check.policy_logprobs(policy, self._probe_ids, self._http.url)
            if not (self._folder or isinstance(policy, Iterator)):
                send_once(policy, self._validate)
            send = partial(self._send, running=running, delta=delta, expected=expected)
            return send_once(policy, send, self._rounding_loss)

    def close(self) -> None:
        """Leave the group that updates travel in, if one was formed."""
        if transport := self._transport:
            self._transport = None
            with suppress(LowrollError):
                transport.close()

    def _validate(self, tensors: NamedTensors) -> int:
        """Refuse a policy that would fail halfway through its buckets."""
        self._check_server()
        if self._uses_buckets:
            for shard in self._layout.splitter.split(tensors):
                check_finite_shard(shard)
        return 0

    def _send(
        self, tensors: NamedTensors, running: str, delta: bool, expected: Tensor | None
    ) -> int:
        """Load whole tensors into the server, from this rank alone, and verify the result."""
        self._check_server()
        self.refresh()
        version = self.version
        self._found_paused = not self._asleep and self._is_paused()
        if version != self._synced_version:  # Another trainer has synced, or the server is new.
            self.close()
            self._checksum_check.forget()
        if not (self.error or self._found_paused or self._asleep):
            for check in self._sync_checks:
                check.record_baseline()
        plan = self._load(tensors, running, delta, version + 1)
        self._synced_version = version + 1
        try:
            self._verify(expected, plan)
        except sync_check.WrongWeights as error:
            self.error = str(error)
            raise
        self.error = ""
        self._rounding_loss.warn(plan, ENGINE_REMEDY)
        return version + 1

    def _load(self, tensors: NamedTensors, running: str, delta: bool, version: int) -> Plan:
        """Load an update within `_paused`, and return its plan."""
        if self._folder:
            path = self._folder.write(tensors, self._layout, self._served.path(), version)
            with self._paused(running, version):
                self._load_checkpoint(str(path), version)
            return self._layout.plan

        layout = self._bucket_layout
        transport = self._transport = self._transport or self._open_transport()
        quantized = layout.tensors(layout.quantize(tensors))
        buckets = fill_buckets(quantized, layout.headers, transport.device, transport.alignment)
        with self._paused(running, version):
            try:
                self._begin_update(after_failure=bool(self.error) or self._found_paused)
                nbytes = send_buckets(self._checksum_check.watch(buckets), transport)
                self._end_update()
            except BaseException:
                self._transport = None  # its ranks may be out of step
                raise
            self._set_version(version)
        self.last_update = UpdateInfo(version, False, nbytes)
        return self._layout.plan

    @contextmanager
    def _paused(self, running: str, version: int) -> Iterator[None]:
        """Pause the server for a load. If that fails it stays paused, as it may hold half of it."""
        with self.gate.closed(drain=running == "wait"):
            self.wake(["weights"])
            self._pause(running)
            try:
                yield
                self.wake()
                self._resume()
            except BaseException as error:
                self.error = f"An update of {self._http.url} broke off, so it was left paused."
                if isinstance(error, LowrollError):
                    raise type(error)(f"{error} {self.error}") from error
                raise
            self.version = version

    def _commit(self, path: str, body: dict[str, Any], version: int) -> None:
        """Post the request that sets the version. If no answer comes, ask rather than repeat it."""
        try:
            self._http.post(path, body)
        except Unreachable:
            if retry(self.fetch_version) != version:
                raise

    def _verify(self, expected: Tensor | None, plan: Plan) -> None:
        """Check every replica's logprobs, and its checksums if the server offers them."""
        for check in self._sync_checks:
            check.verify(expected, plan)
        if not self._options.checksums:
            return
        try:
            checksums = self._fetch_checksums()
        except (LowrollError, LookupError, TypeError, ValueError) as error:
            warn(f"Only logprobs were checked, as no checksums came: {short_message(error)}")
        else:
            if checksums:
                self._checksum_check.verify(checksums)

    @cached_property
    def _probe_ids(self) -> list[int]:
        return self._served.probe_ids()

    @cached_property
    def _sync_checks(self) -> list[sync_check.SyncCheck]:
        """A check of logprobs for each replica."""
        url = self._http.url
        return [
            sync_check.SyncCheck(
                url if self.replicas == 1 else f"Replica {replica} of {url}",
                partial(self._served.probe_logprobs, self._probe_ids, replica),
                self._options.tolerance,
            )
            for replica in range(self.replicas)
        ]

    @cached_property
    def _layout(self) -> Layout:
        try:
            return Layout.load(self._served.path())
        except LowrollError as error:
            raise LowrollError(
                f"An update is laid out like the checkpoint that {self._http.url} loaded. {error} "
                "If it has another path here, connect with model=."
            ) from error
