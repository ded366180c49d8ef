"""Engines as Ray actors. Updates reach them through the object store."""

import json
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from lowroll.engine import Engine, core_of
from lowroll.errors import LowrollError, short_message
from lowroll.remote.base import GenerateRequest, Generator, ServerInfo
from lowroll.remote.pool import EnginePool
from lowroll.rollout import Rollout
from lowroll.sync import Sender, State
from lowroll.sync.frames import reading
from lowroll.weights import Policy

_RESTARTS = 3  # of one replica, within one call


def result(reference: Any) -> Any:
    """With a refusal as it was raised, rather than wrapped in a traceback."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, LowrollError | MemoryError):
            raise error.cause from None
        raise


@dataclass(frozen=True)
class _Update:
    """A whole update, never a delta, so that it can also fill a replica that has just started."""

    version: int
    buckets: list[Any]


class _Actor:
    def start(self, build: Callable[[], Engine], folder: Path) -> None:
        os.chdir(folder)  # the model's path may be relative
        self._engine, self._version = build(), 0
        self._receiver = core_of(self._engine).receiver

    def state(self) -> State:
        return self._receiver.state

    def plan(self) -> bytes:
        return self._receiver.plan_document

    def receive(self, update: _Update) -> None:
        if update.version > self._version:
            self._receiver.receive(reading(map(ray.get, update.buckets)))
            self._version = update.version

    def generate(self, prompts: list[Any], options: dict[str, Any]) -> list[Rollout]:
        rollouts = self._engine.generate(prompts, **options)
        return [replace(rollout, version=self._version) for rollout in rollouts]


class Replica(Generator):
    """One actor. If it dies, a new one takes the latest update, and repeats the call."""

    def __init__(self, build: Callable[[], Engine], resources: dict[str, Any]) -> None:
        self._build, self._kind = build, ray.remote(_Actor).options(**resources)
        self.latest: _Update | None = None
        self._replacing = threading.Lock()
        self._start()

    def _start(self) -> None:
        """An actor takes its calls in order, so these come before any other."""
        actor = self._kind.remote()
        self._setup = [actor.start.remote(self._build, Path.cwd())]
        self._setup += [actor.receive.remote(self.latest)] if self.latest else []
        self.actor = actor

    def call(self, method: str, *arguments: Any) -> Any:
        restarts_left = _RESTARTS
        while True:
            with self._replacing:
                actor, setup = self.actor, self._setup
            try:
                result(setup)
                return result(getattr(actor, method).remote(*arguments))
            except RayActorError as error:
                if not restarts_left:
                    raise LowrollError(
                        f"A rollout replica keeps dying: {short_message(error)}"
                    ) from error
                restarts_left -= 1
                with self._replacing:
                    if actor is self.actor:
                        warnings.warn("A rollout replica died, and is restarted.", stacklevel=1)
                        self._start()

    def _fill(self, order: GenerateRequest) -> None:
        options = order.settings_for(order.prompts) | {"first_prompt_index": order.first}
        for index, rollout in enumerate(self.call("generate", order.prompts, options)):
            order.finished(index, rollout)

    def close(self) -> None:
        ray.kill(self.actor)


class Replicas(Sender, EnginePool):
    """An update is quantized and stored once, however many replicas read it."""

    _members: Any

    def __init__(self, count: int, build: Callable[[], Engine], resources: dict[str, Any]) -> None:
        Sender.__init__(self)
        replicas: Any = [Replica(build, resources) for _ in range(count)]
        EnginePool.__init__(self, replicas)
        self._version = 0

    @property
    def about(self) -> ServerInfo:
        plan = self._plan_document()
        return ServerInfo(plan["model_type"], plan["format"], self._state().plan, self._version)

    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = False) -> int:
        return super().sync(policy, running=running, delta=False)

    def _state(self) -> State:
        return self._members[0].call("state")

    def _plan_document(self) -> dict[str, Any]:
        return json.loads(self._members[0].call("plan"))

    def _send(self, buckets: Iterator[bytes]) -> int:
        update = _Update(self._version + 1, [ray.put(bucket) for bucket in buckets])
        for replica in self._members:
            replica.latest = update
            replica.actor.receive.remote(update)  # so that all read it at once
        for replica in self._members:
            replica.call("receive", update)
        self._version = update.version
        return update.version
