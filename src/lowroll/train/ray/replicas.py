"""Engines as Ray actors. Updates reach them through the object store."""

import json
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from lowroll.engine import Engine
from lowroll.errors import LowrollError, short_message
from lowroll.remote.base import ServerInfo
from lowroll.remote.pool import EnginePool
from lowroll.sync import OutgoingUpdate, ReceiverState, Sender, Transport
from lowroll.sync.adapter_frames import OutgoingAdapters
from lowroll.train.ray.engine_actor import EngineActor, StoredUpdate
from lowroll.weights import Policy

_MAX_RESTARTS = 3  # of one replica, within one call
_MAX_CONCURRENT_CALLS = 256  # to one replica; further ones wait


def ray_get(reference: Any) -> Any:
    """Call `ray.get`, but raise a refusal as it was raised, not wrapped in a traceback."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, LowrollError | MemoryError):
            raise error.cause from None
        raise


class Replica:
    """A handle on one actor. If that dies, a new one takes the kept updates and the call."""

    def __init__(self, build: Callable[[], Engine], resources: dict[str, Any]) -> None:
        self._kept: list[StoredUpdate] = []  # the latest weights, and the latest adapters on them
        self._build = build
        self._actor_class = ray.remote(EngineActor).options(
            max_concurrency=_MAX_CONCURRENT_CALLS, **resources
        )
        self._restart_lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self.actor = self._actor_class.remote(self._build, Path.cwd(), self._kept)

    @property
    def max_model_len(self) -> int:
        return self.call("max_model_len")

    @property
    def max_open_episodes(self) -> int | None:
        return self.call("max_open_episodes")

    def receive(self, update: StoredUpdate) -> None:
        """Apply an update, and keep it for a restart unless it is refused."""
        self.call("receive", update)
        with self._restart_lock:
            weights = [old for old in self._kept if update.is_adapters and not old.is_adapters]
            self._kept = [*weights, update]
        self.call("receive", update)  # in case another thread has just restarted it

    def call(self, method: str, *arguments: Any) -> Any:
        """Call one of the actor's methods, restarting the actor if it has died."""
        restarts = 0
        while True:
            with self._restart_lock:
                actor = self.actor
            try:
                return ray_get(getattr(actor, method).remote(*arguments))
            except RayActorError as error:
                if restarts == _MAX_RESTARTS:
                    message = f"A rollout replica keeps dying: {short_message(error)}"
                    raise LowrollError(message) from error
                restarts += 1
                with self._restart_lock:
                    if actor is self.actor:  # or else another thread has restarted it
                        warnings.warn("A rollout replica died, and is restarted.", stacklevel=1)
                        self._start()

    def generate(self, prompts: list[Any], finished: Callable[..., object], **options: Any) -> None:
        for index, rollout in enumerate(self.call("generate", prompts, options)):
            finished(index, rollout)

    def close(self) -> None:
        ray.kill(self.actor)


@dataclass
class ObjectStoreTransport(Transport):
    """The transport to Ray replicas, which stores an update once, however many of them read it."""

    replicas: list[Replica]
    version: int = 0

    def state(self) -> ReceiverState:
        return self.replicas[0].call("state")

    def plan_document(self) -> dict[str, Any]:
        return json.loads(self.replicas[0].call("plan_document"))

    def send(self, update: OutgoingUpdate) -> int:
        buckets = [ray.put(bucket) for bucket in update.buckets()]
        stored = StoredUpdate(self.version + 1, buckets, isinstance(update, OutgoingAdapters))
        for replica in self.replicas:
            replica.actor.receive.remote(stored)  # not waited for, so that all read it at once
        for replica in self.replicas:
            replica.receive(stored)
        self.version = stored.version
        return self.version


class Replicas(EnginePool[Replica]):
    """A pool of `count` engines on Ray, each of which is made by `build`."""

    def __init__(self, count: int, build: Callable[[], Engine], resources: dict[str, Any]) -> None:
        self._transport = ObjectStoreTransport([Replica(build, resources) for _ in range(count)])
        self._sender = Sender(self._transport)
        super().__init__(self._transport.replicas)

    @property
    def about(self) -> ServerInfo:
        plan = self._transport.plan_document()
        fingerprint = self._transport.state().plan
        return ServerInfo(plan["model_type"], plan["format"], fingerprint, self._transport.version)

    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = False) -> int:
        """Sync every replica, never by a delta, as an update must also fill a restarted one."""
        return self._sender.sync(policy, running=running, delta=False)
