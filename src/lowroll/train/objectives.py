"""Each token's policy loss, for every `grpo.loss_mode`. docs/training.md gives the formulas."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.offpolicy.batch import EPSILON, clamp_log_ratio
from lowroll.train.config import GrpoConfig

_MAX_SEQUENCE_LOG_RATIO = 10.0


@dataclass(frozen=True)
class Tokens:
    """A micro-batch's tokens. Every tensor is [B, T], or broadcasts to that.

    Attributes:
        logprobs: the policy's at its present weights, and zero outside the mask.
        anchor_logprobs: those that the ratio is taken against, likewise.
        advantage: each token's.
        mask: true for the tokens that count.
    """

    logprobs: Tensor
    anchor_logprobs: Tensor
    advantage: Tensor
    mask: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return clamp_log_ratio(self.logprobs - self.anchor_logprobs)


Losses = tuple[Tensor, Tensor, Tensor]
"""Each token's loss, whether the trust region clipped it, and whether `clip_ratio_c` capped it."""


def _clip(ratio: Tensor, grpo: GrpoConfig) -> Tensor:
    return ratio.clamp(1 - grpo.clip_ratio_low, 1 + grpo.clip_ratio_high)


def _pessimistic(ratio: Tensor, advantage: Tensor, grpo: GrpoConfig) -> tuple[Tensor, Tensor]:
    """Take the larger of the losses with and without the clip, and mark where it is the former."""
    unclipped, clipped = -advantage * ratio, -advantage * _clip(ratio, grpo)
    return unclipped.maximum(clipped), clipped > unclipped


def _dual_clip_ppo(tokens: Tokens, grpo: GrpoConfig) -> Losses:
    losses, is_clipped = _pessimistic(tokens.log_ratio.exp(), tokens.advantage, grpo)
    cap = -tokens.advantage * grpo.clip_ratio_c
    is_capped = (tokens.advantage < 0) & (losses > cap)
    return torch.where(is_capped, cap, losses), is_clipped, is_capped


def _gspo(tokens: Tokens, grpo: GrpoConfig) -> Losses:
    """Clip a sequence as a whole: each token's ratio has the value of their geometric mean."""
    constant = tokens.logprobs.detach()
    lengths = tokens.mask.sum(1, keepdim=True).clamp(min=1)
    mean = (constant - tokens.anchor_logprobs).sum(1, keepdim=True) / lengths
    ratio = (tokens.logprobs - constant + mean).clamp(max=_MAX_SEQUENCE_LOG_RATIO).exp()
    return *_pessimistic(ratio, tokens.advantage, grpo), torch.zeros_like(tokens.mask)


def _cispo(tokens: Tokens, grpo: GrpoConfig) -> Losses:
    """Clip the ratio as a weight, so that a clipped token keeps a gradient."""
    ratio = tokens.log_ratio.detach().exp()
    weight = _clip(ratio, grpo)
    losses = -tokens.advantage * weight * tokens.logprobs
    return losses, weight != ratio, torch.zeros_like(tokens.mask)


def _dppo(tokens: Tokens, grpo: GrpoConfig, divergence: Tensor) -> Losses:
    """Drop a token that has diverged past its bound, unless its update would bring it back."""
    has_risen = tokens.logprobs > tokens.anchor_logprobs
    is_dropped = torch.where(
        tokens.advantage > 0,
        has_risen & (divergence > grpo.clip_ratio_high),
        ~has_risen & (divergence > grpo.clip_ratio_low),
    )
    ratio = tokens.log_ratio.detach().exp()
    weight = ratio.clamp(max=grpo.clip_ratio_c).masked_fill(is_dropped, 0)
    is_capped = (ratio > grpo.clip_ratio_c) & ~is_dropped
    return -tokens.advantage * weight * tokens.logprobs, is_dropped, is_capped


def _dppo_tv(tokens: Tokens, grpo: GrpoConfig) -> Losses:
    """Bound the total variation between the two chances of drawing this token or another."""
    p, q = tokens.logprobs.detach().exp(), tokens.anchor_logprobs.exp()
    return _dppo(tokens, grpo, (p - q).abs())


def _dppo_kl(tokens: Tokens, grpo: GrpoConfig) -> Losses:
    """Bound the KL divergence between the two chances of drawing this token or another."""
    log_p, log_q = tokens.logprobs.detach(), tokens.anchor_logprobs
    p, q = log_p.exp(), log_q.exp()
    of_others = (1 - q) * ((1 - q + EPSILON) / (1 - p + EPSILON)).log()
    return _dppo(tokens, grpo, q * (log_q - log_p) + of_others)


OBJECTIVES: dict[str, Callable[[Tokens, GrpoConfig], Losses]] = {
    "vanilla": _dual_clip_ppo,
    "gspo": _gspo,
    "cispo": _cispo,
    "dppo_tv": _dppo_tv,
    "dppo_kl": _dppo_kl,
}
