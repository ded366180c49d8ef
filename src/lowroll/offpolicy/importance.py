"""Importance weights: truncated (TIS), or zeroed outside an interval (IcePop)."""

from torch import Tensor

from lowroll.errors import check_choice
from lowroll.offpolicy.batch import CLIP, EPSILON, Batch, Figures, row_summary, share
from lowroll.offpolicy.bounds import Threshold, parse_bounds


class Importance:
    def __init__(self, level: str, threshold: Threshold, normalize: bool) -> None:
        check_choice("rollout_is", level, ("token", "sequence"))
        lower, self._upper = parse_bounds(threshold, "rollout_is_threshold")
        self._by_token, self._normalize = level == "token", normalize
        self._zeroes, self._lower = lower is not None, lower or 1 / self._upper

    def __call__(self, batch: Batch) -> tuple[Tensor, Figures]:
        gap = batch.gap if self._by_token else batch.gap.sum(-1, keepdim=True)
        ratios = gap.clamp(-CLIP, CLIP).exp() * batch.valid
        outside = (ratios < self._lower) | (ratios > self._upper)
        weights = ratios.masked_fill(outside, 0) if self._zeroes else ratios.clamp(max=self._upper)
        figures = self._describe(batch, ratios, weights)
        if self._zeroes:
            figures["oob_ratio"] = batch.per_token(outside)
        if self._normalize:
            rows = batch.per_row(weights)[batch.valid.any(-1)]
            mean = float(batch.per_token(weights) if self._by_token else rows.mean())
            figures["batch_norm_factor"] = factor = mean if mean > EPSILON else 1.0
            weights = weights / factor
        return weights, {f"rollout_is_{name}": value for name, value in figures.items()}

    def _describe(self, batch: Batch, ratios: Tensor, weights: Tensor) -> Figures:
        # verl reports a sequence's ratio before truncation, and a token's after it.
        whole = batch.gap.sum(-1).clamp(max=CLIP).exp()
        before = ratios[batch.valid] if self._by_token else whole
        shown = weights[batch.valid] if self._by_token else whole
        mean, rows = batch.per_token(weights), batch.per_row(ratios)
        spread = batch.per_token((weights / (mean + EPSILON)).square())
        return {
            "mean": mean,
            "std": batch.deviation(weights),
            "max": shown.max(),
            "min": shown.min(),
            "ratio_fraction_high": share(before > self._upper),
            "ratio_fraction_low": share(before < self._lower),
            "eff_sample_size": 1 / spread if spread else 0.0,
            **row_summary(batch.per_row(weights), ideal=1),
            "seq_fraction_high": share(rows > self._upper),
            "seq_fraction_low": share(rows < self._lower),
        }
