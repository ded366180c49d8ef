"""The Ray actor that holds an engine, and batches the calls that many threads make to it."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import ray

from lowroll.chat import ChatOptions
from lowroll.engine import Engine, core_of
from lowroll.engine.core import EngineCore
from lowroll.engine.requests import SampleRequest
from lowroll.rollout import Rollout, Sampling
from lowroll.sync import ReceiverState, frames


@dataclass(frozen=True)
class StoredUpdate:
    """An update whose buckets are references into the object store."""

    version: int
    buckets: list[Any]
    is_adapters: bool


class EngineActor:
    """An engine that is made by `build` in `folder`, and begins by taking some `updates`.

    Ray runs its calls on many threads and in any order. Each thread that ran kernels would have
    an OpenMP team of its own, so loading, steps and updates take turns on one further thread.

    It counts versions as the trainer does, since a restarted engine has missed earlier updates.
    """

    def __init__(
        self, build: Callable[[], Engine], folder: Path, updates: list[StoredUpdate]
    ) -> None:
        self._versions = {0: 0}  # the trainer's, by the engine's own
        self._is_stepping = False
        self._engine_thread = ThreadPoolExecutor(1)
        self._loading = self._engine_thread.submit(self._load, build, folder, updates)

    def _load(
        self, build: Callable[[], Engine], folder: Path, updates: list[StoredUpdate]
    ) -> EngineCore:
        os.chdir(folder)  # the model's path may be relative
        core = core_of(build())
        while updates:  # The list is emptied, as it would keep them in the object store.
            self._apply(core, updates.pop(0))
        return core

    @property
    def _core(self) -> EngineCore:
        """The engine's core, once it is loaded. If loading failed, every call raises its error."""
        return self._loading.result()

    def state(self) -> ReceiverState:
        return self._core.receiver.state

    def plan_document(self) -> bytes:
        return self._core.receiver.plan_document

    def max_model_len(self) -> int:
        return self._core.processor.max_model_len

    def max_open_episodes(self) -> int | None:
        return self._core.max_remote_episodes

    def receive(self, update: StoredUpdate) -> None:
        """Apply an update, unless it has been applied already."""
        self._engine_thread.submit(self._apply, self._core, update).result()

    def _apply(self, core: EngineCore, update: StoredUpdate) -> None:
        receiver = core.receiver
        if update.version > self._versions[receiver.version]:
            self._versions[receiver.version + 1] = update.version
            receiver.receive(frames.read_from(map(ray.get, update.buckets)))

    def generate(self, prompts: list[Any], options: dict[str, Any]) -> list[Rollout]:
        """Sample with the options that a pool passes on, in one batch with all other calls."""
        request = self._engine_thread.submit(self._submit, prompts, **options).result()
        request.done.wait()
        if request.error:
            raise request.error
        return [self._relabel(sample.result) for sample in request.samples]

    def _submit(
        self, prompts: list[Any], n: int, first_prompt_index: int, **options: Any
    ) -> SampleRequest:
        names = options.keys() & {field.name for field in fields(Sampling)}
        sampling = Sampling(**{name: options.pop(name) for name in names})
        request = self._core.processor.generation_request(
            prompts, n, sampling, first_prompt_index, chat=ChatOptions(**options)
        )
        self._core.submit(request)
        if not self._is_stepping:
            self._is_stepping = True
            self._engine_thread.submit(self._step)
        return request

    def _step(self) -> None:
        """Run one step, and queue the next behind the calls that have come in meanwhile."""
        with suppress(Exception):  # which the step has handed to its requests
            self._core.step()
        self._is_stepping = not self._core.is_idle
        if self._is_stepping:
            self._engine_thread.submit(self._step)

    def _relabel(self, rollout: Rollout) -> Rollout:
        later = tuple((index, self._versions[version]) for index, version in rollout.later_versions)
        return replace(rollout, version=self._versions[rollout.version], later_versions=later)
