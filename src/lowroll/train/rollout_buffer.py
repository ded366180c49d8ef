"""The source of each step's rollouts, which may be sampled ahead of the trainer."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from lowroll.engine import Engine
from lowroll.remote import RemoteEngine
from lowroll.sync import RolloutEngine
from lowroll.train.config import Config
from lowroll.train.ranks import Ranks, Value
from lowroll.train.sampling import GroupSampler, Metrics, RolloutGroup
from lowroll.train.task import Task
from lowroll.utils.progress import Advance, ignore_progress


class _RolloutBatch(NamedTuple):
    """One step's groups, with the syncs before its sampling and the prompts drawn by its end."""

    groups: list[RolloutGroup]
    metrics: Metrics
    syncs: int
    drawn: int


@dataclass
class RolloutBuffer:
    """The trainer's link to its engine: it hands out batches, and syncs the policy back.

    An engine in the trainer's process is each rank's own, and samples that rank's share. Any other
    is shared: the first rank samples for all, up to `rollout.staleness` steps ahead.

    `drawn` counts the prompts in the batches taken so far, without those that are sampled ahead.
    """

    config: Config
    task: Task
    engine: RolloutEngine
    ranks: Ranks
    progress: Advance
    drawn: int

    def __post_init__(self) -> None:
        self._staleness = self.config.rollout.staleness
        ranks = Ranks() if self.config.samples_elsewhere else self.ranks
        report = ignore_progress if self._staleness else self.progress  # the bar shows other work
        self._sampler = GroupSampler(self.config, self.task, self.engine, ranks, report, self.drawn)
        self._syncs = 0
        self._pending: deque[Future[_RolloutBatch]] = deque()
        self._thread = ThreadPoolExecutor(1, "lowroll-sampling")

    def next_batch(self, step: int) -> tuple[list[RolloutGroup], Metrics]:
        """Return the groups and the metrics of the batch that follows `step` steps."""
        batch = self._on_sampling_ranks(self._wait_for_batch, step)
        self.drawn = batch.drawn
        staleness = {"train/staleness": self._syncs - batch.syncs} if self._staleness else {}
        return batch.groups, batch.metrics | staleness

    def evaluate(self, step: int) -> Metrics:
        """Return the engine's mean rewards on the held-out problems."""
        return self._on_sampling_ranks(self._sampler.evaluate, step)

    def sync(self, policy: nn.Module) -> None:
        """Give the engine the policy's weights. Every rank must call this."""
        # A shared engine needs every rank only to gather a sharded policy.
        if self.ranks.is_rank_zero or self.config.lora.merge or not self.config.samples_elsewhere:
            self.engine.sync(policy)
        self._syncs += 1
        if isinstance(self.engine, Engine):
            self.engine.trim()  # frees the replaced weights, as the gradients need that memory

    def close(self) -> None:
        """Stop sampling ahead, and close the engine if it is a connection."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        if isinstance(self.engine, RemoteEngine):
            self.engine.close()

    def _on_sampling_ranks(self, work: Callable[[int], Value], step: int) -> Value:
        """Run work on every rank, or for a shared engine on the first. All get the result."""
        if not self.config.samples_elsewhere:
            return work(step)
        return self.ranks.all_gather([work(step)] if self.ranks.is_rank_zero else [])[0]

    def _wait_for_batch(self, step: int) -> _RolloutBatch:
        if not self._staleness:
            batch = self._sample(step)
            if self.config.rollout.colocate and isinstance(self.engine, RemoteEngine):
                self.engine.sleep()  # until the sync that ends this step
            return batch
        # A batch is submitted at most `staleness` syncs before it is taken.
        while len(self._pending) < min(self.config.steps - step, self._staleness + 1):
            self._pending.append(self._thread.submit(self._sample, step + len(self._pending)))
        return self._pending.popleft().result()

    def _sample(self, step: int) -> _RolloutBatch:
        syncs = self._syncs  # read first, as a sync may land during the sampling
        groups, metrics = self._sampler.sample(step)
        return _RolloutBatch(groups, metrics, syncs, self._sampler.drawn)
