"""Each step's rollouts: sampled by all ranks, or by the first from elsewhere, perhaps ahead."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from torch import nn

from lowroll.engine import Engine
from lowroll.remote import Remote
from lowroll.train.config import Config
from lowroll.train.ranks import Ranks, Value
from lowroll.train.sampling import Group, Metrics, Sampler
from lowroll.train.task import Task


class _Batch(NamedTuple):
    """`syncs` were complete when its sampling began; `drawn` prompts were used when it ended."""

    groups: list[Group]
    metrics: Metrics
    syncs: int
    drawn: int


class RolloutBuffer:
    """`drawn` counts the prompts of the batches taken so far. Those sampled ahead do not count."""

    def __init__(
        self,
        config: Config,
        task: Task,
        engine: Engine | Remote,
        ranks: Ranks,
        progress: Callable[[int], object],
        drawn: int,
    ) -> None:
        self._engine, self._ranks, self._staleness = engine, ranks, config.rollout.staleness
        self._is_shared, self._steps = isinstance(engine, Remote), config.steps
        progress = int if self._staleness else progress  # the bar then shows other work
        self._sampler = Sampler(
            config, task, engine, Ranks() if self._is_shared else ranks, progress
        )
        self._sampler.drawn = self.drawn = drawn
        self._syncs, self._ahead = 0, deque[Future[_Batch]]()
        self._thread = ThreadPoolExecutor(1, "lowroll-sampling")

    def _sample(self, step: int) -> _Batch:
        syncs = self._syncs
        return _Batch(*self._sampler.sample(step), syncs, self._sampler.drawn)

    def _next(self, step: int) -> _Batch:
        if not self._staleness:
            return self._sample(step)
        # A batch is ordered at most `staleness` syncs before it is taken.
        while len(self._ahead) < min(self._steps - step, self._staleness + 1):
            self._ahead.append(self._thread.submit(self._sample, step + len(self._ahead)))
        return self._ahead.popleft().result()

    def take(self, step: int) -> tuple[list[Group], Metrics]:
        """Give the batch that follows `step` steps."""
        batch = self._once(lambda: self._next(step))
        self.drawn = batch.drawn
        stale = {"train/staleness": self._syncs - batch.syncs} if self._staleness else {}
        return batch.groups, batch.metrics | stale

    def evaluate(self, step: int) -> Metrics:
        return self._once(lambda: self._sampler.evaluate(step))

    def _once(self, work: Callable[[], Value]) -> Value:
        if not self._is_shared:
            return work()
        return self._ranks.gather([work()] if self._ranks.is_first else [])[0]

    def sync(self, policy: nn.Module) -> None:
        self._engine.sync(policy)
        self._syncs += 1
        if isinstance(self._engine, Engine):
            self._engine.trim()  # the gradients need that memory

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if isinstance(self._engine, Remote):
            self._engine.close()
