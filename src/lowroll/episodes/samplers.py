"""Sampling turns without waiting for them, from an engine in this process or in another."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from lowroll.checkpoint import load_tokenizer
from lowroll.engine import Engine, core_of
from lowroll.engine.requests import SampleRequest
from lowroll.engine.sampler import SampleState
from lowroll.errors import LowrollError
from lowroll.rollout import MAX_SAMPLES, Rollout, Sampling

_MAX_REMOTE_REQUESTS = 256


class TurnSampler(Protocol):
    """An engine as episodes use it. Only the thread that runs them calls it."""

    @property
    def max_model_len(self) -> int | None:
        """The most tokens in a prompt with its sample, if that is known."""

    @property
    def max_group(self) -> int:
        """The most samples of one prompt to start together. Only later ones count from above 0."""

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Find the model's tokenizer, or refuse."""

    def capacity(self, tokens_each: int) -> int:
        """Count the episodes of this length that can be open without being computed again."""

    def sample(
        self, ids: list[int], samples: range, sampling: Sampling, prompt: int, after: Rollout | None
    ) -> list[Future[Rollout]]:
        """Start the samples with these indices of a numbered prompt, which may continue `after`."""

    def release(self, rollout: Rollout) -> None:
        """Say that nothing will continue a sample."""

    def step(self) -> bool:
        """Do some of the work, and return False if this thread has none to do."""

    def close(self) -> None:
        """Cancel the samples that have not ended."""


def sampler_for(engine: Any) -> TurnSampler:
    """Wrap an `Engine` or a remote engine."""
    if isinstance(engine, Engine):
        return LocalSampler(engine)
    if callable(getattr(engine, "generate", None)):
        return RemoteSampler(engine)
    raise LowrollError(
        f"Episodes need an Engine, or a server from lowroll.connect, not {type(engine).__name__}."
    )


class LocalSampler:
    """Submits turns to an engine's core, and runs its steps.

    They stay on the calling thread, because each thread that runs kernels has an OpenMP team.
    """

    def __init__(self, engine: Engine) -> None:
        self._core = core_of(engine)
        self._requests: set[SampleRequest] = set()
        self._endings: dict[Rollout | None, SampleState] = {}  # that may yet be continued
        self.max_model_len = self._core.processor.max_model_len
        self.max_group = self.capacity(tokens_each=1)
        self._core.scheduler.prefix_cache.expect_continuations()

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._core.text.require_tokenizer("An episode")

    def capacity(self, tokens_each: int) -> int:
        return self._core.max_open_episodes(tokens_each)

    def sample(
        self, ids: list[int], samples: range, sampling: Sampling, prompt: int, after: Rollout | None
    ) -> list[Future[Rollout]]:
        # A continuation goes first, so that its ending is not evicted while it waits.
        n, priority = len(samples), -1 if after else 0
        request = self._core.processor.generation_request(
            [ids], n, sampling, prompt, priority=priority, first_sample=samples.start
        )
        self._endings.pop(after, None)
        futures: list[Future[Rollout]] = [Future() for _ in samples]
        pending = dict(zip(request.samples, futures, strict=True))

        def deliver() -> None:
            for sample in request.finished[n - len(pending) :]:
                self._endings[sample.result] = sample
                _settle(pending.pop(sample), sample.result)
            if request.done.is_set():
                self._requests.discard(request)
            while request.error and pending:
                _settle(pending.popitem()[1], request.error)

        request.notify = deliver
        self._requests.add(request)
        self._core.submit(request)
        return futures

    def release(self, rollout: Rollout) -> None:
        if sample := self._endings.pop(rollout, None):
            self._core.drop_ending(sample)

    def step(self) -> bool:
        return bool(self._requests) and self._core.step()

    def close(self) -> None:
        for request in list(self._requests):
            request.cancelled = True
        while self._endings:
            self._core.drop_ending(self._endings.popitem()[1])


class RemoteSampler:
    """Calls a remote engine's `generate` for each turn, on a daemon thread."""

    max_group = MAX_SAMPLES  # as no server can be asked for a group's later samples alone

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._slots = threading.Semaphore(_MAX_REMOTE_REQUESTS)
        self._is_closed = False
        self.max_model_len: int | None = getattr(engine, "max_model_len", None)
        self._capacity = getattr(engine, "max_open_episodes", None) or _MAX_REMOTE_REQUESTS

    def tokenizer(self) -> PreTrainedTokenizerBase:
        model = self._engine.about.model
        with suppress(LowrollError):
            if (tokenizer := load_tokenizer(model)) is not None:
                return tokenizer
        raise LowrollError(
            f"The server calls its model {model!r}, and no tokenizer loads by that name here. "
            "Pass tokenizer=."
        )

    def capacity(self, tokens_each: int) -> int:
        return self._capacity

    def sample(
        self, ids: list[int], samples: range, sampling: Sampling, prompt: int, after: Rollout | None
    ) -> list[Future[Rollout]]:
        futures: list[Future[Rollout]] = [Future() for _ in samples]

        def generate() -> None:
            try:
                with self._slots:
                    self._check_open()
                    self._engine.generate(
                        [ids],
                        n=len(samples),
                        first_prompt_index=prompt,
                        progress=self._check_open,
                        finished=lambda index, rollout: _settle(futures[index], rollout),
                        **sampling.document(),
                    )
            except Exception as error:  # it is raised on the calling thread
                for future in futures:
                    _settle(future, error)

        threading.Thread(target=generate, name="lowroll-turn", daemon=True).start()
        return futures

    def _check_open(self, tokens: int = 0) -> None:
        """Break off a stream that nobody waits for, so that the server drops its samples."""
        if self._is_closed:
            raise LowrollError("The episodes were cancelled.")

    def release(self, rollout: Rollout) -> None:
        pass

    def step(self) -> bool:
        return False

    def close(self) -> None:
        self._is_closed = True


def _settle(future: Future[Rollout], outcome: Rollout | BaseException) -> None:
    """Give a future its outcome, unless it has one or was cancelled."""
    with suppress(InvalidStateError):
        if isinstance(outcome, Rollout):
            future.set_result(outcome)
        else:
            future.set_exception(outcome)
