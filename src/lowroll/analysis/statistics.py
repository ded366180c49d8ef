"""The KL between two distributions, and confidence intervals for sums of it.

Intervals resample whole prompts, since the tokens of one prompt are far from independent.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

MIN_PROMPTS = 5
"""The fewest prompts for which an interval is given."""
_RESAMPLES = 4000
_USUAL_PROMPTS = 24  # This many give a useful interval on real models.
_NARROW = 1.5  # An interval within this factor of its value is a result, whatever it includes.


def full_kl(rollout_logprobs: Tensor, trainer_logprobs: Tensor) -> Tensor:
    """Compute KL(rollout ‖ trainer) over the whole vocabulary, for each token of [tokens, V].

    Both are normalized again in float64: fp32 leaves errors of 1e-7, as large as a small KL.
    """
    log_p = rollout_logprobs.double().log_softmax(-1)
    log_q = trainer_logprobs.double().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).clamp(min=0)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval, whose ends are None where the data cannot give one.

    The field names are keys in audit.json and in plan files.
    """

    value: float
    low: float | None = None
    high: float | None = None

    def excludes(self, value: float) -> bool:
        """Say whether there is an interval, and `value` lies outside it."""
        return self.low is not None and self.high is not None and not self.low <= value <= self.high

    def prompts_needed(self, prompts: int, *thresholds: float) -> int | None:
        """Estimate how many prompts would settle on which side of each threshold the truth lies.

        It is None if the `prompts` behind this estimate are enough: the interval excludes every
        threshold, or is narrow. The width of an interval falls as the root of their number.
        """
        if self.high is None:
            if self.value == 0 and prompts >= MIN_PROMPTS:
                return None
            return max(_USUAL_PROMPTS, 2 * prompts)
        half_width = math.log(self.high / self.value)
        distance = min(abs(math.log(self.value / threshold)) for threshold in thresholds)
        if half_width <= max(distance, math.log(_NARROW)):
            return None
        # Aim a third short of the threshold, since more prompts will also move the value.
        needed = prompts * (half_width / max(distance * 2 / 3, math.log(_NARROW))) ** 2
        step = 10 ** max(1, int(math.log10(needed)) - 1)  # rounds up to two digits, or to tens
        return step * math.ceil(needed / step)


def _log_ratio(tops: NDArray[np.float64], bottoms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Compute log(Σ tops / Σ bottoms) along the last axis, stacked with its standard error."""
    top, bottom = tops.sum(-1, keepdims=True), bottoms.sum(-1, keepdims=True)
    influence = tops / top - bottoms / bottom
    return np.stack([np.log(top / bottom)[..., 0], np.sqrt(np.square(influence).sum(-1))])


def ratio_of_sums(numerators: ArrayLike, denominators: ArrayLike) -> Estimate | None:
    """Estimate Σ numerators / Σ denominators from a pair for each prompt; None for a zero divisor.

    The interval is a symmetric bootstrap-t on the logarithm. That keeps its coverage for the few,
    heavy-tailed values that an audit has, where a percentile interval is too narrow.
    """
    tops, bottoms = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
    if bottoms.sum() <= 0:
        return None
    value = float(tops.sum() / bottoms.sum())
    if len(tops) < MIN_PROMPTS or value <= 0:
        return Estimate(value)
    picks = np.random.default_rng(0).integers(len(tops), size=(_RESAMPLES, len(tops)))
    with np.errstate(all="ignore"):
        centre, error = _log_ratio(tops, bottoms)
        centres, errors = _log_ratio(tops[picks], bottoms[picks])
        t = np.nan_to_num(np.abs(centres - centre) / errors, nan=np.inf, posinf=np.inf)
        factor = np.exp(np.quantile(t, 0.95, method="higher") * error) if error > 1e-12 else 1.0
    if not np.isfinite(factor):
        return Estimate(value)
    return Estimate(value, float(value / factor), float(value * factor))


def token_mean(sums: ArrayLike, token_counts: ArrayLike) -> Estimate:
    """Estimate a mean over tokens, from each prompt's sum and its number of tokens."""
    mean = ratio_of_sums(sums, token_counts)
    assert mean
    return mean
