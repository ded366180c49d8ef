"""Score centering: taking out the drift that sampling from another distribution gives a gradient.

Under the policy p, the mean of the score ∇log p is zero, so a constant reward teaches nothing.
Under the engine's q it is not, and the policy drifts towards the engine. Subtracting that mean at
every position restores this, and adds none of the variance of importance weights.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lowroll.offpolicy.batch import clamp_log_ratio

_LEAST_TAIL = 1e-6


def score_center(
    trainer_logprobs: Tensor, rollout_logprobs: Tensor, weigh: Callable[[Tensor], Tensor]
) -> Tensor:
    """Compute for each position a value whose gradient is the mean of weigh(p/q) ∇log p under q.

    Outside the engine's top K tokens, q is taken to be a multiple of p. The scores of that tail
    then add up to minus those of the top K, so the tail itself is never read.

    Args:
        trainer_logprobs: the policy's for those tokens, [..., K]. They are finite.
        rollout_logprobs: the engine's, which are -inf in the slots that hold no token.
        weigh: the function from a ratio to its importance weight.
    """
    with torch.no_grad():
        q = rollout_logprobs.exp()
        p = trainer_logprobs.exp().where(rollout_logprobs > -torch.inf, 0)
        q_tail, p_tail = ((1 - x.sum(-1, keepdim=True)).clamp(min=_LEAST_TAIL) for x in (q, p))
        ratios = clamp_log_ratio(trainer_logprobs - rollout_logprobs).exp()
        coefficients = q * weigh(ratios) - p * (q_tail / p_tail) * weigh(p_tail / q_tail)
    return (coefficients * trainer_logprobs).sum(-1)
