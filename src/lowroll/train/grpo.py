"""GRPO's advantages and losses, as verl defines them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.offpolicy import correct
from lowroll.offpolicy.batch import CLIP
from lowroll.train.config import GrpoConfig, MismatchConfig


def advantages(rewards: Tensor, by_std: bool) -> Tensor:
    """For one prompt's rewards. A lone sample has nothing to be compared with."""
    if len(rewards) == 1:
        return rewards / (1 + 1e-6 * by_std)
    if (rewards == rewards[0]).all():  # their mean may differ from them by a rounding
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6 if by_std else 1)


def overlong_reward(length: int, limit: int, grpo: GrpoConfig) -> float:
    """DAPO's penalty, which grows over the last tokens that a sample may have."""
    if not grpo.overlong_buffer:
        return 0.0
    excess = length - (limit - grpo.overlong_buffer)
    return min(0.0, -grpo.overlong_penalty * excess / grpo.overlong_buffer)


@dataclass(frozen=True)
class Loss:
    """Sums, which add up over micro-batches. The loss is `total` / `count`.

    Attributes:
        total: differentiable.
        count: of tokens or sequences.
        tokens: how many were not rejected.
        figures: each metric, summed over those tokens.
    """

    total: Tensor
    count: float
    tokens: int
    figures: dict[str, float]


@dataclass(frozen=True)
class Objective:
    """`width` is what `seq-mean-token-sum-norm` divides by."""

    grpo: GrpoConfig
    mismatch: MismatchConfig
    width: int

    def __call__(
        self,
        logprobs: Tensor,
        old: Tensor,
        rollout: Tensor,
        advantage: Tensor,
        mask: Tensor,
        reference: Tensor | None = None,
        mean_weight: float = 1.0,
    ) -> Loss:
        """All are [B, T], or broadcast to that.

        Args:
            logprobs: the policy's now.
            old: its own before this step's updates. Bypass mode does without them.
            rollout: the engine's.
            advantage: of each token.
            mask: true for the sampled tokens.
            reference: the first model's logprobs, if there is a KL penalty.
            mean_weight: what importance weights are divided by. It is a whole batch's.
        """
        bypass, reinforce = self.mismatch.bypass, self.mismatch.loss_type == "reinforce"
        options = self.mismatch.correction
        options.pop("rollout_is_batch_normalize", None)
        weights, kept, _ = correct(logprobs if bypass else old, rollout, mask, **options)
        moved = (logprobs - (rollout if bypass else old)).where(kept, 0).clamp(-CLIP, CLIP)
        losses, figures = (
            (-advantage * logprobs, {}) if reinforce else self._clipped(moved, advantage)
        )
        if weights is not None and (reinforce or not bypass):  # else the ratio holds them already
            losses = losses * (weights / mean_weight)
        figures |= {"actor/ppo_kl": -moved}
        if reference is not None:
            gap = (reference - logprobs).where(kept, 0).clamp(-CLIP, CLIP)
            figures["actor/kl_loss"] = penalty = (gap.expm1() - gap).clamp(max=10)
            losses = losses + self.grpo.kl_coef * penalty
        counted = mask if self.mismatch.count_rejected else kept
        total, count = self._aggregated(losses.where(kept, 0).sum(1), counted.sum(1))
        sums = {name: float(values.detach()[kept].sum()) for name, values in figures.items()}
        return Loss(total, count, int(kept.sum()), sums)

    def _clipped(self, moved: Tensor, advantage: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        ratio, grpo = moved.exp(), self.grpo
        plain = -advantage * ratio
        bounded = -advantage * ratio.clamp(1 - grpo.clip_ratio_low, 1 + grpo.clip_ratio_high)
        losses, cap = plain.maximum(bounded), -advantage * grpo.clip_ratio_c
        capped = (advantage < 0) & (losses > cap)
        figures = {"actor/pg_clipfrac": bounded > plain, "actor/pg_clipfrac_lower": capped}
        return torch.where(capped, cap, losses), figures

    def _aggregated(self, rows: Tensor, lengths: Tensor) -> tuple[Tensor, float]:
        mode = self.grpo.loss_agg_mode
        if mode == "token-mean":
            return rows.sum(), float(lengths.sum())
        if mode == "seq-mean-token-mean":
            rows = rows / lengths.clamp(min=1)
        sequences = float((lengths > 0).sum())
        return rows.sum(), sequences * (self.width if mode.endswith("norm") else 1)
