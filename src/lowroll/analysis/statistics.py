"""Confidence intervals that resample prompts, since the tokens of one are far from independent."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

LEAST_PROMPTS = 5
_RESAMPLES = 4000
_USUAL_PROMPTS = 24  # These give a useful interval on the real models that have been tried.
_NARROW = 1.5  # An interval within this factor of its value is a finding, whatever it includes.


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval, whose ends are None where the data cannot give one."""

    value: float
    low: float | None = None
    high: float | None = None

    def document(self) -> dict[str, Any]:
        return {
            "value": self.value,
            "low": self.low,
            "high": self.high,
        }

    def excludes(self, value: float) -> bool:
        return self.low is not None and self.high is not None and not self.low <= value <= self.high

    def prompts_needed(self, prompts: int, *thresholds: float) -> int | None:
        """Estimate how many prompts would settle on which side of each threshold the truth lies.

        It is None if the `prompts` behind this estimate are enough: the interval excludes every
        threshold, or is narrow. The width of an interval falls as the root of their number.
        """
        if self.high is None:
            if self.value == 0 and prompts >= LEAST_PROMPTS:
                return None
            return max(_USUAL_PROMPTS, 2 * prompts)
        reach = math.log(self.high / self.value)
        distance = min(abs(math.log(self.value / each)) for each in thresholds)
        # Aim a third short of the threshold, since more prompts will also move the value.
        if reach <= max(distance, math.log(_NARROW)):
            return None
        needed = prompts * (reach / max(distance * 2 / 3, math.log(_NARROW))) ** 2
        step = 10 ** max(1, int(math.log10(needed)) - 1)
        return step * math.ceil(needed / step)


def _log_ratio(tops: NDArray[np.float64], bottoms: NDArray[np.float64]) -> NDArray[np.float64]:
    """log(Σ tops / Σ bottoms) along the last axis, stacked with its standard error."""
    top, bottom = tops.sum(-1, keepdims=True), bottoms.sum(-1, keepdims=True)
    influence = tops / top - bottoms / bottom
    return np.stack([np.log(top / bottom)[..., 0], np.sqrt(np.square(influence).sum(-1))])


def ratio_of_sums(numerators: ArrayLike, denominators: ArrayLike) -> Estimate | None:
    """Σ numerators / Σ denominators, given a pair for each prompt; None if that divides by zero.

    Over token counts this is a mean; over another variant's sums, a paired ratio. The interval is
    a symmetric bootstrap-t on the logarithm, which stays honest for the few, heavy-tailed values
    that an audit has, where a percentile interval is too narrow.
    """
    tops, bottoms = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
    if bottoms.sum() <= 0:
        return None
    value = float(tops.sum() / bottoms.sum())
    if len(tops) < LEAST_PROMPTS or value <= 0:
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
