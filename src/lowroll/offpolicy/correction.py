"""Rollout correction as in verl: importance weights, and rejection of tokens or sequences."""

import math
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from lowroll.errors import LowrollError, check_choice
from lowroll.offpolicy.batch import (
    EPSILON,
    LogprobBatch,
    Logprobs,
    RawMetrics,
    RolloutLogprobs,
    clamp_log_ratio,
)
from lowroll.offpolicy.metrics import diagnostics, with_prefix
from lowroll.utils.isolation import isolated

Threshold = float | str
"""A bound as verl writes it: `2.0`, or `"0.5_5.0"` for a lower and an upper one."""

REJECTION_RULES = (
    *(f"{level}_k{order}" for level in ("token", "seq_sum", "seq_mean") for order in (1, 2, 3)),
    "seq_max_k2",
    "seq_max_k3",
)


@isolated()
def correct(
    trainer_logprobs: Logprobs,
    rollout_logprobs: RolloutLogprobs,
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
        rollout_logprobs: likewise, from the engine. Or the rollouts, whose masks then hold too.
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
    batch = LogprobBatch(trainer_logprobs, rollout_logprobs, mask)
    dtype = torch.promote_types(torch.as_tensor(trainer_logprobs[0]).dtype, torch.float32)
    metrics = diagnostics(batch)
    weights = None
    if rollout_is is not None:
        weigh = ImportanceSampling(rollout_is, rollout_is_threshold, rollout_is_batch_normalize)
        padded_weights, weight_metrics = weigh(batch)
        weights = _laid_out_like(trainer_logprobs, padded_weights.to(dtype))
        metrics |= weight_metrics
    kept = batch.mask
    if rollout_rs is not None:
        kept, rejection_metrics = RejectionSampling(rollout_rs, rollout_rs_threshold)(batch)
        metrics |= rejection_metrics
    kept = kept.to(dtype if mask is None else torch.as_tensor(mask[0]).dtype)
    return weights, _laid_out_like(trainer_logprobs, kept), with_prefix(metrics)


class ImportanceSampling:
    """Importance weights, truncated at a threshold (TIS) or zeroed outside an interval (IcePop)."""

    def __init__(self, level: str, threshold: Threshold, normalize: bool) -> None:
        check_choice("rollout_is", level, ("token", "sequence"))
        lower, self._upper = _parse_bounds(threshold, "rollout_is_threshold")
        self._lower = lower or 1 / self._upper
        self._is_tis = lower is None
        self._by_token = level == "token"
        self._normalize = normalize

    def __call__(self, batch: LogprobBatch) -> tuple[Tensor, RawMetrics]:
        """Compute the weights [B, T] and their metrics."""
        log_ratio = batch.log_ratio if self._by_token else batch.log_ratio.sum(-1, keepdim=True)
        ratios = clamp_log_ratio(log_ratio).exp() * batch.mask
        weights = self.truncate(ratios)
        metrics = self._metrics(batch, ratios, weights)
        if not self._is_tis:
            metrics["oob_ratio"] = batch.token_mean(self._is_outside(ratios))
        if self._normalize:
            seq_weights = batch.seq_means(weights)[batch.mask.any(-1)]
            mean = float(batch.token_mean(weights) if self._by_token else seq_weights.mean())
            metrics["batch_norm_factor"] = factor = mean if mean > EPSILON else 1.0
            weights = weights / factor
        return weights, {f"rollout_is_{name}": value for name, value in metrics.items()}

    def truncate(self, ratios: Tensor) -> Tensor:
        """Turn ratios into weights, by capping them or by zeroing those outside the interval."""
        if self._is_tis:
            return ratios.clamp(max=self._upper)
        return ratios.masked_fill(self._is_outside(ratios), 0)

    def _is_outside(self, ratios: Tensor) -> Tensor:
        return (ratios < self._lower) | (ratios > self._upper)

    def _metrics(self, batch: LogprobBatch, ratios: Tensor, weights: Tensor) -> RawMetrics:
        # verl's max and min are of a sequence's ratio before truncation, and of a token's after it.
        seq_ratios = batch.log_ratio.sum(-1).clamp(max=20.0).exp()
        untruncated = ratios[batch.mask] if self._by_token else seq_ratios
        reported = weights[batch.mask] if self._by_token else seq_ratios
        mean = batch.token_mean(weights)
        mean_square = batch.token_mean((weights / (mean + EPSILON)).square())
        return {
            "mean": mean,
            "std": batch.token_std(weights),
            "max": reported.max(),
            "min": reported.min(),
            "ratio_fraction_high": _fraction(untruncated > self._upper),
            "ratio_fraction_low": _fraction(untruncated < self._lower),
            "eff_sample_size": 1 / mean_square if mean_square else 0.0,
            **_seq_metrics(batch.seq_means(weights), ideal=1),
            "seq_fraction_high": _fraction(batch.seq_means(ratios) > self._upper),
            "seq_fraction_low": _fraction(batch.seq_means(ratios) < self._lower),
        }


class RejectionSampling:
    """Rules that drop the tokens, or whole sequences, on which the two sides differ too much."""

    def __init__(self, rules: str, thresholds: Threshold | None) -> None:
        if thresholds is None:
            raise LowrollError(f"rollout_rs={rules!r} needs a rollout_rs_threshold.")
        names = [name.strip() for name in str(rules).split(",")]
        limits = [limit.strip() for limit in str(thresholds).split(",")]
        if len(limits) not in (1, len(names)) or len(set(names)) < len(names):
            raise LowrollError(
                f"Name each rule once, and give one threshold for all or one for each; not "
                f"{thresholds!r:.80} for {rules!r:.80}."
            )
        self._rules = [_RejectionRule(name, limit) for name, limit in zip(names, cycle(limits))]

    def __call__(self, batch: LogprobBatch) -> tuple[Tensor, RawMetrics]:
        """Compute the mask [B, T] of the tokens that every rule keeps, and the metrics."""
        rejected = torch.zeros_like(batch.mask)
        metrics = RawMetrics()
        for rule in self._rules:
            rejected_by_rule, rule_metrics = rule(batch)
            rejected |= rejected_by_rule
            metrics |= {f"rollout_rs_{rule.name}_{k}": v for k, v in rule_metrics.items()}
        metrics["rollout_rs_masked_fraction"] = batch.token_mean(rejected)
        metrics["rollout_rs_seq_masked_fraction"] = _fraction(rejected.any(-1))
        return batch.mask & ~rejected, metrics


class _RejectionRule:
    """A bound on one estimator of the KL divergence (k1, k2 or k3), by token or by sequence."""

    def __init__(self, name: str, threshold: str) -> None:
        check_choice("rollout_rs", name, REJECTION_RULES)
        self.name = name
        self._level, _, self._estimator = name.rpartition("_")
        lower, upper = _parse_bounds(threshold, f"The rollout_rs_threshold of {name}")
        if self._estimator != "k1":
            if lower is not None:
                raise LowrollError(f"{name} takes one upper bound, not {threshold!r}.")
            self._lower, self._upper = -math.inf, upper
        elif lower is None and upper < 1:
            raise LowrollError(
                f"{name} bounds a ratio, so a lone threshold must be at least 1, not {threshold}."
            )
        else:
            self._upper = math.log(upper)
            self._lower = math.log(lower) if lower else -self._upper

    def _divergence(self, batch: LogprobBatch) -> Tensor:
        """Estimate the divergence of each token [B, T], or of each sequence [B, 1]."""
        log_ratio = clamp_log_ratio(batch.log_ratio)
        k3 = log_ratio.expm1() - log_ratio
        by_token = {"k1": -log_ratio, "k2": log_ratio.square() / 2, "k3": k3}[self._estimator]
        match self._level:
            case "seq_sum":
                return by_token.sum(-1, keepdim=True)
            case "seq_mean":
                return batch.seq_means(by_token)[:, None]
            case "seq_max":
                return by_token.amax(-1, keepdim=True)
        return by_token

    def __call__(self, batch: LogprobBatch) -> tuple[Tensor, RawMetrics]:
        """Compute the mask [B, T] of the tokens that this rule rejects, and its metrics."""
        divergence = self._divergence(batch)
        not_empty = batch.mask.any(-1)
        by_token = divergence.expand_as(batch.mask)
        if self._level == "token":
            by_seq = batch.seq_means(divergence)[not_empty]
            compared = by_token[batch.mask]
        else:
            compared = by_seq = divergence[not_empty, 0]
        rejected = ((by_token < self._lower) | (by_token > self._upper)) & batch.mask
        metrics = {
            "mean": batch.token_mean(by_token),
            "std": batch.token_std(by_token.clamp(self._lower, self._upper)),
            "max": compared.max(),
            "min": compared.min(),
            "fraction_high": _fraction(compared > self._upper),
            "fraction_low": _fraction(compared < self._lower),
            **_seq_metrics(by_seq, ideal=0),
            "seq_fraction_high": _fraction(by_seq > self._upper),
            "masked_fraction": batch.token_mean(rejected),
            "seq_masked_fraction": _fraction(rejected.any(-1)[not_empty]),
        }
        if self._estimator == "k1":
            metrics["seq_fraction_low"] = _fraction(by_seq < self._lower)
        return rejected, metrics


def _parse_bounds(threshold: object, name: str) -> tuple[float | None, float]:
    """Parse a threshold into its lower bound, if it has one, and its upper bound."""
    try:
        bounds = [float(text) for text in str(threshold).split("_")]
    except ValueError:
        bounds = []
    if len(bounds) not in (1, 2) or not 0 < bounds[0] <= bounds[-1]:
        raise LowrollError(
            f"{name} must be a positive number, or two in rising order as in '0.5_5.0', not "
            f"{threshold!r:.40}."
        )
    return (bounds[0] if len(bounds) == 2 else None), bounds[-1]


def _fraction(flags: Tensor) -> Tensor:
    return flags.double().mean()


def _seq_metrics(values: Tensor, ideal: float) -> RawMetrics:
    """Summarize one value for each sequence."""
    return {
        "seq_mean": values.mean(),
        "seq_std": values.std() if len(values) > 1 else 0.0,
        "seq_max": values.max(),
        "seq_min": values.min(),
        "seq_max_deviation": (values - ideal).abs().max(),
    }


def _laid_out_like(logprobs: Logprobs, padded: Tensor) -> Logprobs:
    """Move a [B, T] result to the device of `logprobs`, and unpad it if they are a list."""
    padded = padded.to(torch.as_tensor(logprobs[0]).device)
    if isinstance(logprobs, Tensor):
        return padded
    return [row[: len(unpadded)] for row, unpadded in zip(padded, logprobs, strict=True)]
