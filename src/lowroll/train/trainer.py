"""The trainer's half of a step: scoring rollouts with the policy, and updating it on them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lowroll.offpolicy import correct, mismatch
from lowroll.policy.scoring import BATCH_TOKENS, score_candidates
from lowroll.rollout import Rollout
from lowroll.train.config import Config
from lowroll.train.grpo import LossSums, PolicyLoss
from lowroll.train.optimizer import AdamW
from lowroll.train.ranks import Ranks
from lowroll.train.sampling import Metrics, RolloutGroup
from lowroll.utils.batching import token_batches
from lowroll.utils.progress import Advance


@dataclass(eq=False)
class TrainingSample:
    """A rollout, with all else that its loss needs.

    Attributes:
        rollout: as it was sampled.
        advantage: within its group.
        old_logprobs: the policy's at the start of the step, once a pass has computed them.
        reference_logprobs: the reference model's, if there is a KL penalty.
    """

    rollout: Rollout
    advantage: float
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None


Samples = list[TrainingSample]


def _own(logprobs: Tensor) -> Tensor:
    """Copy the sampled tokens' logprobs out of [tokens, 1 + K], so that the rest can be freed."""
    return logprobs.detach()[:, 0].clone()


@dataclass(eq=False)
class PolicyTrainer:
    """The policy with its optimizer and loss, which verl calls the actor. Each rank has one.

    Attributes:
        config: the run's settings.
        policy: the model that is trained.
        reference: the frozen model of the KL penalty. It is None without one, and with LoRA, where
            the policy serves with its adapters switched off.
        ranks: the processes that share the work.
        shards: those among which the policy is sharded: the same, or this one alone if each holds
            unmerged adapters whole.
        progress: is told how many samples each micro-batch of an update had.
    """

    config: Config
    policy: nn.Module
    reference: nn.Module | None
    ranks: Ranks
    progress: Advance

    def __post_init__(self) -> None:
        config = self.config
        trained = {name: p for name, p in self.policy.named_parameters() if p.requires_grad}
        self.shards = self.ranks if config.lora.merge else Ranks()
        self.optimizer = AdamW(trained, config.optimizer, self.shards)
        self._policy_loss = PolicyLoss(config.grpo, config.mismatch, config.rollout.max_tokens)

    @torch.no_grad()
    def score(self, groups: list[RolloutGroup]) -> list[Samples]:
        """Make this rank's mini-batches, with the logprobs that are needed before a weight moves.

        The first mini-batch's own pass gives its old logprobs, and an exact policy's are the
        engine's. So with one mini-batch, or in exact mode, there is no pass for them.
        """
        config = self.config
        groups = [group for group in groups if group.trained]
        self._dummy_rollout, _ = groups[0].trained[0]
        count = min(config.grpo.mini_batches, len(groups))
        mini_batches = [self._local_samples(groups[i::count]) for i in range(count)]
        samples = list(chain(*mini_batches))
        if config.mismatch.normalizes_weights:
            needs_old = samples
        elif config.is_exact or config.mismatch.bypasses_old_logprobs:
            needs_old = []
        else:
            needs_old = samples[len(mini_batches[0]) :]
        for sample, logprobs in self._score(self.policy, needs_old):
            sample.old_logprobs = logprobs
        if config.grpo.kl_coef:
            with nullcontext() if self.reference else self.policy.disable_adapter():  # type: ignore[operator]
                for sample, logprobs in self._score(self.reference or self.policy, samples):
                    sample.reference_logprobs = logprobs
        return mini_batches

    def update(self, mini_batches: list[Samples], step: int) -> Metrics:
        """Take an optimizer step on each mini-batch, and average their metrics."""
        config = self.config.optimizer
        lr = config.lr * min(1.0, step / max(1, config.warmup_steps))
        mean_weight = 1.0
        if self.config.mismatch.normalizes_weights:
            mean_weight = self._mismatch(mini_batches)["rollout_corr/rollout_is_batch_norm_factor"]
        history = []
        for index, mini_batch in enumerate(mini_batches):
            denominator, metrics = self._forward_backward(mini_batch, index == 0, mean_weight)
            if self.shards != self.ranks:  # or else FSDP has done it
                self.ranks.average_gradients(self.optimizer.parameters.values())
            grad_norm = self.optimizer.step(lr, divisor=denominator / self.ranks.world_size)
            history.append(metrics | {"actor/grad_norm": grad_norm})
        means = {name: fmean(metrics[name] for metrics in history) for name in history[0]}
        return means | {"actor/lr": lr} | self._mismatch(mini_batches)

    def _local_samples(self, groups: list[RolloutGroup]) -> Samples:
        """Deal the groups' samples out to the ranks in turn, and return this rank's."""
        samples = [TrainingSample(*pair) for group in groups for pair in group.trained]
        return samples[self.ranks.rank :: self.ranks.world_size]

    def _micro_batches(self, samples: Samples) -> list[Samples]:
        """Group samples by their padded size. One that is longer than the limit goes alone.

        FSDP's ranks must make the same number of passes. So a micro-batch is then no more than
        `score` takes in one, and a rank with fewer micro-batches than another gets empty ones.
        """
        limit = self.config.optimizer.micro_batch_tokens
        if self.shards.world_size > 1:
            limit = min(limit, BATCH_TOKENS)
        batches = list(token_batches(samples, lambda s: len(s.rollout.fed_ids), limit, padded=True))
        most = max(self.shards.all_gather([len(batches)]))
        return batches + [[] for _ in range(most - len(batches))]

    def _forward(self, model: nn.Module, micro_batch: Samples) -> list[Tensor]:
        """Score a micro-batch. An empty one scores a dummy, to join the others' collectives.

        A sample's logprobs are [tokens, 1 + K]: its own tokens', then any for score centering.
        """
        config = self.config.mismatch
        rollouts = [sample.rollout for sample in micro_batch] or [self._dummy_rollout]
        replay = "replay" in config.handling
        return score_candidates(model, rollouts, replay=replay, with_top=config.centers_scores)

    def _score(self, model: nn.Module, samples: Samples) -> Iterator[tuple[TrainingSample, Tensor]]:
        """Pair each sample with its logprobs under a model. A dummy's are left over."""
        for micro_batch in self._micro_batches(samples):
            yield from zip(micro_batch, map(_own, self._forward(model, micro_batch)), strict=False)

    def _forward_backward(
        self, mini_batch: Samples, is_on_policy: bool, mean_weight: float
    ) -> tuple[float, Metrics]:
        """Accumulate the gradient of a mini-batch's summed loss, which the ranks then average.

        While the mini-batch `is_on_policy`, no weight has moved, so this pass also gives its old
        logprobs. Returns the loss's denominator and the metrics, both over all ranks.
        """
        has_kl = self.config.grpo.kl_coef > 0
        sums: Any = Counter()  # of floats, which `update` adds
        # A sample with no advantage has no gradient, but it counts, and it shows the mismatch.
        for needs_grad in (True, False):
            samples = [s for s in mini_batch if (has_kl or s.advantage != 0) == needs_grad]
            for micro_batch in self._micro_batches(samples):
                with torch.set_grad_enabled(needs_grad):
                    logprobs = self._forward(self.policy, micro_batch)
                if not micro_batch:
                    if needs_grad:
                        (0 * logprobs[0].sum()).backward()  # to join the others' reduce-scatter
                    continue
                if is_on_policy:
                    for sample, row in zip(micro_batch, logprobs, strict=True):
                        sample.old_logprobs = _own(row)
                loss = self._loss(micro_batch, logprobs, mean_weight)
                if needs_grad:
                    loss.total.backward()
                sums.update(loss.metrics, loss=loss.total.item())
                sums.update(denominator=loss.denominator, tokens=loss.tokens)
                self.progress(len(micro_batch))
        totals = Counter[str]()
        for rank_sums in self.ranks.all_gather([sums]):
            totals.update(rank_sums)
        denominator = max(1.0, totals.pop("denominator", 0))
        tokens = max(1, totals.pop("tokens", 0))
        pg_loss = totals.pop("loss", 0) / denominator
        metrics = {name: total / tokens for name, total in totals.items()}
        return denominator, metrics | {"actor/pg_loss": pg_loss}

    def _loss(self, samples: Samples, logprobs: list[Tensor], mean_weight: float) -> LossSums:
        """Pad a micro-batch and compute its loss.

        A sample without old logprobs takes the engine's: exact mode's are the same, and bypass mode
        ignores them.
        """
        device = logprobs[0].device
        old = [s.rollout.logprobs if s.old_logprobs is None else s.old_logprobs for s in samples]
        reference = [s.reference_logprobs for s in samples if s.reference_logprobs is not None]

        def pad(rows: Iterable[Tensor]) -> Tensor:
            return pad_sequence([row.to(device) for row in rows], batch_first=True)

        padded = pad(logprobs)
        top = [s.rollout.top_logprobs for s in samples if s.rollout.top_logprobs is not None]
        return self._policy_loss(
            logprobs=padded[..., 0],
            old_logprobs=pad(old),
            rollout_logprobs=pad(sample.rollout.logprobs for sample in samples),
            advantage=torch.tensor([[sample.advantage] for sample in samples], device=device),
            mask=pad(sample.rollout.mask for sample in samples),
            reference_logprobs=pad(reference) if reference else None,
            mean_weight=mean_weight,
            top_logprobs=(padded[..., 1:], pad(top)) if self.config.top_logprobs else None,
        )

    def _mismatch(self, mini_batches: list[Samples]) -> Metrics:
        """Measure the mismatch on all ranks' samples that were scored before any weight moved."""
        scored = [
            (sample.old_logprobs.cpu(), sample.rollout.logprobs, sample.rollout.mask)
            for sample in chain(*mini_batches)
            if sample.old_logprobs is not None
        ]
        old, rollout, mask = zip(*self.ranks.all_gather(scored), strict=True)
        _, _, metrics = correct(old, rollout, mask, **self.config.mismatch.correct_kwargs)
        return mismatch(old, rollout, mask) | metrics
