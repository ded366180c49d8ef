"""GRPO's advantages and policy loss, as verl defines them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.offpolicy import correct
from lowroll.offpolicy.batch import clamp_log_ratio
from lowroll.offpolicy.centering import score_center
from lowroll.offpolicy.correction import ImportanceSampling
from lowroll.train.config import GrpoConfig, MismatchConfig
from lowroll.train.objectives import OBJECTIVES, Tokens


def advantages(rewards: Tensor, by_std: bool) -> Tensor:
    """Center one group's rewards and, with `by_std`, divide them by their standard deviation.

    A lone sample has nothing to be compared with, so it gets verl's mean of 0 and deviation of 1.
    """
    if len(rewards) == 1:
        return rewards / (1 + 1e-6 if by_std else 1)
    if (rewards == rewards[0]).all():  # their mean may differ from them by a rounding error
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6 if by_std else 1)


def overlong_reward(length: int, max_tokens: int, grpo: GrpoConfig) -> float:
    """Compute DAPO's length penalty, which grows over the last tokens that a sample may have."""
    if not grpo.overlong_buffer:
        return 0.0
    excess = length - (max_tokens - grpo.overlong_buffer)
    return min(0.0, -grpo.overlong_penalty * excess / grpo.overlong_buffer)


@dataclass(frozen=True)
class LossSums:
    """A micro-batch's loss as sums, which add up over micro-batches and ranks.

    Attributes:
        total: the summed loss, which is differentiable.
        denominator: what `total` is divided by: a count of tokens or of sequences.
        tokens: how many tokens were not rejected.
        metrics: each metric, summed over those tokens.
    """

    total: Tensor
    denominator: float
    tokens: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class PolicyLoss:
    """The loss of `grpo.loss_mode` or of REINFORCE, with rollout correction and a KL penalty.

    `seq-mean-token-sum-norm` divides by `max_tokens`.
    """

    grpo: GrpoConfig
    mismatch: MismatchConfig
    max_tokens: int

    def __call__(
        self,
        logprobs: Tensor,
        old_logprobs: Tensor,
        rollout_logprobs: Tensor,
        advantage: Tensor,
        mask: Tensor,
        reference_logprobs: Tensor | None = None,
        mean_weight: float = 1.0,
        top_logprobs: tuple[Tensor, Tensor] | None = None,
    ) -> LossSums:
        """Compute the loss of a micro-batch. Every tensor is [B, T], or broadcasts to that.

        Args:
            logprobs: the policy's, at its present weights.
            old_logprobs: the policy's, before this step's updates. Bypass mode ignores them.
            rollout_logprobs: the engine's.
            advantage: each token's.
            mask: true for the sampled tokens.
            reference_logprobs: the reference model's, if there is a KL penalty.
            mean_weight: what importance weights are divided by. It is the whole batch's mean.
            top_logprobs: for score centering, the policy's and the engine's logprobs of the
                engine's likeliest tokens, each [B, T, K].
        """
        bypass = self.mismatch.bypasses_old_logprobs
        options = self.mismatch.correct_kwargs
        # The weights are normalized below, over the whole batch rather than this micro-batch.
        options["rollout_is_batch_normalize"] = False
        trainer_logprobs = logprobs if bypass else old_logprobs
        weights, kept, _ = correct(trainer_logprobs, rollout_logprobs, mask, **options)
        anchor_logprobs = rollout_logprobs if bypass else old_logprobs
        tokens = Tokens(logprobs.where(kept, 0), anchor_logprobs.where(kept, 0), advantage, kept)
        metrics: dict[str, Tensor] = {}
        if self.mismatch.is_reinforce:
            losses = -advantage * tokens.logprobs
        else:
            losses, clipped, capped = OBJECTIVES[self.grpo.loss_mode](tokens, self.grpo)
            metrics = {"actor/pg_clipfrac": clipped, "actor/pg_clipfrac_lower": capped}
            if bypass:  # The loss's own ratio is then the importance weight
                weights = None
        if weights is not None:
            losses = losses * (weights / mean_weight)
        if top_logprobs:
            losses = losses + advantage * self._center(*top_logprobs)
        metrics["actor/ppo_kl"] = -tokens.log_ratio
        if reference_logprobs is not None:
            to_reference = clamp_log_ratio((reference_logprobs - logprobs).where(kept, 0))
            metrics["actor/kl_loss"] = k3 = (to_reference.expm1() - to_reference).clamp(max=10)
            losses = losses + self.grpo.kl_coef * k3
        counted = mask if self.mismatch.count_rejected else kept
        total, denominator = self._aggregate(losses.where(kept, 0).sum(1), counted.sum(1))
        sums = {name: float(values.detach()[kept].sum()) for name, values in metrics.items()}
        return LossSums(total, denominator, int(kept.sum()), sums)

    def _center(self, top_logprobs: Tensor, rollout_top_logprobs: Tensor) -> Tensor:
        """Compute what score centering takes from each token's weighted logprob."""
        if "tis" not in self.mismatch.handling:
            return score_center(top_logprobs, rollout_top_logprobs, torch.ones_like)
        tis = ImportanceSampling("token", self.mismatch.rollout_is_threshold, normalize=False)
        return score_center(top_logprobs, rollout_top_logprobs, tis.truncate)

    def _aggregate(self, seq_losses: Tensor, lengths: Tensor) -> tuple[Tensor, float]:
        """Reduce each sequence's summed loss to the total and denominator of `loss_agg_mode`."""
        mode = self.grpo.loss_agg_mode
        if mode == "token-mean":
            return seq_losses.sum(), float(lengths.sum())
        if mode == "seq-mean-token-mean":
            seq_losses = seq_losses / lengths.clamp(min=1)
        scale = self.max_tokens if mode == "seq-mean-token-sum-norm" else 1
        return seq_losses.sum(), float((lengths > 0).sum()) * scale
