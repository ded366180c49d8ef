"""`lowroll.correct`."""

from typing import Any

import torch
from torch import Tensor

from lowroll.offpolicy.batch import Batch, Logprobs
from lowroll.offpolicy.bounds import Threshold
from lowroll.offpolicy.importance import Importance
from lowroll.offpolicy.metrics import diagnostics, named
from lowroll.offpolicy.rejection import Rejection
from lowroll.utils.isolation import isolated


@isolated()
def correct(
    trainer_logprobs: Logprobs,
    rollout_logprobs: Logprobs,
    mask: Logprobs | None = None,
    *,
    rollout_is: str | None = None,
    rollout_is_threshold: Threshold = 2.0,
    rollout_is_batch_normalize: bool = False,
    rollout_rs: str | None = None,
    rollout_rs_threshold: Threshold | None = None,
) -> tuple[Any, Any, dict[str, float]]:
    """Weigh and reject tokens, as verl does. docs/mismatch.md gives the formulas.

    Args:
        trainer_logprobs: padded [B, T], or one 1-D tensor a rollout, as `score` returns.
        rollout_logprobs: likewise, from the engine.
        mask: 1 for the tokens that count. What the others hold is never read, even NaN.
        rollout_is: importance weights for each `token` or `sequence`.
        rollout_is_threshold: a number caps them (TIS); `"0.5_5.0"` zeroes those outside (IcePop).
        rollout_is_batch_normalize: then divide them by their mean.
        rollout_rs: rules of rejection, such as `seq_mean_k3`, with commas between them.
        rollout_rs_threshold: one for all rules, or one for each.

    Returns:
        The weights to multiply each token's loss by, or None without `rollout_is`; the mask after
        rejection; and metrics. The first two are padded or lists, as `trainer_logprobs` is, and
        carry no gradient.
    """
    batch = Batch(trainer_logprobs, rollout_logprobs, mask)
    weights, kept, figures = None, batch.valid, diagnostics(batch)
    dtype = torch.promote_types(torch.as_tensor(trainer_logprobs[0]).dtype, torch.float32)
    if rollout_is is not None:
        importance = Importance(rollout_is, rollout_is_threshold, rollout_is_batch_normalize)
        padded, own = importance(batch)
        weights, figures = _laid_out_as(trainer_logprobs, padded.to(dtype)), figures | own
    if rollout_rs is not None:
        kept, own = Rejection(rollout_rs, rollout_rs_threshold)(batch)
        figures |= own
    kept = kept.to(dtype if mask is None else torch.as_tensor(mask[0]).dtype)
    return weights, _laid_out_as(trainer_logprobs, kept), named(figures)


def _laid_out_as(given: Logprobs, padded: Tensor) -> Logprobs:
    padded = padded.to(torch.as_tensor(given[0]).device)
    if isinstance(given, Tensor):
        return padded
    return [row[: len(own)] for row, own in zip(padded, given, strict=True)]
