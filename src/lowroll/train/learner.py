"""The trainer's half of a step: scoring rollouts, and updating the policy on them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lowroll.offpolicy import correct, mismatch
from lowroll.policy import score
from lowroll.policy.scoring import BATCH_TOKENS
from lowroll.rollout import Rollout
from lowroll.train.config import Config
from lowroll.train.grpo import Objective
from lowroll.train.optimizer import AdamW
from lowroll.train.ranks import Ranks
from lowroll.train.sampling import Group, Metrics
from lowroll.utils.batching import token_batches


@dataclass(eq=False)
class Sample:
    """A rollout with what is known of it beforehand.

    Attributes:
        rollout: as it was sampled.
        advantage: within its group.
        old: the policy's logprobs at the start of the step, once a pass has measured them.
        reference: the first model's, if there is a KL penalty.
    """

    rollout: Rollout
    advantage: float
    old: Tensor | None = None
    reference: Tensor | None = None


class Learner:
    """`reference` is the first model, where there is a KL penalty and no adapter to switch off."""

    def __init__(
        self,
        config: Config,
        policy: nn.Module,
        reference: nn.Module | None,
        ranks: Ranks,
        progress: Callable[[int], object],
    ) -> None:
        self._config, self._reference, self._progress = config, reference, progress
        self.policy: Any = policy
        trained = {name: each for name, each in policy.named_parameters() if each.requires_grad}
        self.optimizer = AdamW(trained, config.optimizer, ranks)
        self.ranks, self._filler = ranks, list[Rollout]()
        self._objective = Objective(config.grpo, config.mismatch, config.rollout.max_tokens)
        self._replay = "replay" in config.mismatch.handling

    def score(self, groups: list[Group]) -> list[list[Sample]]:
        """This rank's mini-batches, with the logprobs that must be taken before a weight moves.

        The first mini-batch's own pass gives its old logprobs, and an exact policy's are the
        engine's. So with one mini-batch, or in exact mode, there is no pass for them.
        """
        config, count = self._config, min(self._config.grpo.mini_batches, len(groups))
        batches = [
            [
                Sample(*pair)
                for g in groups[i::count]
                for pair in zip(g.rollouts, g.advantages, strict=True)
            ][self.ranks.index :: self.ranks.count]
            for i in range(count)
        ]
        self._filler = groups[0].rollouts[:1]
        every = [sample for batch in batches for sample in batch]
        later = [] if config.is_exact or config.mismatch.bypass else every[len(batches[0]) :]
        normalizes = config.mismatch.correction.get("rollout_is_batch_normalize")
        for sample, logprobs in self._scored(self.policy, every if normalizes else later):
            sample.old = logprobs
        if config.grpo.kl_coef:
            for sample, logprobs in self._of_the_first_model(every):
                sample.reference = logprobs
        return batches

    def _of_the_first_model(self, samples: list[Sample]) -> list[tuple[Sample, Tensor]]:
        if self._reference:
            return self._scored(self._reference, samples)
        with self.policy.disable_adapter():
            return self._scored(self.policy, samples)

    @torch.no_grad()
    def _scored(self, model: nn.Module, samples: list[Sample]) -> list[tuple[Sample, Tensor]]:
        return [
            pair
            for micro in self._micro_batches(samples)
            for pair in zip(micro, self._forward(model, micro), strict=False)
        ]

    def _forward(self, model: nn.Module, micro: list[Sample]) -> list[Tensor]:
        return score(model, [s.rollout for s in micro] or self._filler, replay=self._replay)

    def _micro_batches(self, samples: Iterable[Sample]) -> list[list[Sample]]:
        """By their size when padded. A sample longer than the limit goes alone.

        Ranks run each pass together, so each micro-batch is then one pass, and all have as many.
        """
        limit = self._config.optimizer.micro_batch_tokens
        limit = limit if self.ranks.count == 1 else min(limit, BATCH_TOKENS)
        micros = list(token_batches(samples, lambda s: len(s.rollout.fed_ids), limit, padded=True))
        return micros + [[]] * (max(self.ranks.gather([len(micros)])) - len(micros))

    def update(self, batches: list[list[Sample]], step: int) -> Metrics:
        config, figures = self._config.optimizer, defaultdict[str, list[float]](list)
        lr = config.lr * min(1.0, step / max(1, config.warmup_steps))
        mean_weight = 1.0
        if self._config.mismatch.correction.get("rollout_is_batch_normalize"):
            mean_weight = self._measured(batches)["rollout_corr/rollout_is_batch_norm_factor"]
        for batch in batches:
            count, metrics = self._accumulate(batch, batch is batches[0], mean_weight)
            metrics["actor/grad_norm"] = self.optimizer.step(lr, divisor=count / self.ranks.count)
            for name, value in metrics.items():
                figures[name].append(value)
        means = {name: fmean(values) for name, values in figures.items()}
        return means | {"actor/lr": lr} | self._measured(batches)

    def _accumulate(
        self, batch: list[Sample], is_first: bool, mean_weight: float
    ) -> tuple[float, Metrics]:
        """Leaves the gradient of the summed loss, averaged over the ranks.

        Returns the loss's denominator and the metrics, both over all ranks.
        """
        sums: Any = Counter()
        # A sample with no advantage has no gradient, but it counts and shows the mismatch.
        for teaches in (True, False):
            chosen = (s for s in batch if bool(s.advantage or self._config.grpo.kl_coef) == teaches)
            for micro in self._micro_batches(chosen):
                with torch.set_grad_enabled(teaches):
                    logprobs = self._forward(self.policy, micro)
                if not micro:
                    if teaches:
                        (0 * logprobs[0].sum()).backward()
                    continue
                for sample, own in zip(micro, logprobs, strict=True):
                    sample.old = own.detach() if is_first else sample.old
                loss = self._objective(
                    _padded(logprobs), *_columns(micro, logprobs[0].device), mean_weight
                )
                if teaches:
                    loss.total.backward()
                sums.update(
                    loss.figures, loss=loss.total.item(), count=loss.count, tokens=loss.tokens
                )
                self._progress(len(micro))
        totals = Counter[str]()
        for each in self.ranks.gather([sums]):
            totals.update(each)
        count, tokens, total = (totals.pop(name, 0) for name in ("count", "tokens", "loss"))
        metrics = {name: value / max(1, tokens) for name, value in totals.items()}
        return max(1.0, count), metrics | {"actor/pg_loss": total / max(1.0, count)}

    def _measured(self, batches: list[list[Sample]]) -> Metrics:
        """The mismatch, over the samples that were scored at the weights they came from."""
        own = [(s.old.cpu(), s.rollout.logprobs) for b in batches for s in b if s.old is not None]
        old, rollout = zip(*self.ranks.gather(own), strict=True)
        _, _, metrics = correct(old, rollout, **self._config.mismatch.correction)
        return mismatch(old, rollout) | metrics


def _padded(rows: Iterable[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True)


def _columns(
    micro: list[Sample], device: torch.device
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """What `Objective` takes between the logprobs and the mean weight."""
    rollout = [sample.rollout.logprobs.to(device) for sample in micro]
    references = [sample.reference for sample in micro if sample.reference is not None]
    return (
        _padded(own if s.old is None else s.old for s, own in zip(micro, rollout, strict=True)),
        _padded(rollout),
        torch.tensor([[sample.advantage] for sample in micro], device=device),
        _padded(torch.ones_like(own, dtype=torch.bool) for own in rollout),
        _padded(references) if references else None,
    )
