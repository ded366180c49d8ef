"""Dropping the tokens, or whole sequences, on which the two sides disagree too much."""

import math

from torch import Tensor

from lowroll.errors import LowrollError, check_choice
from lowroll.offpolicy.batch import CLIP, Batch, Figures, row_summary, share
from lowroll.offpolicy.bounds import Threshold, parse_bounds

RULES = (
    *(f"{level}_k{order}" for level in ("token", "seq_sum", "seq_mean") for order in (1, 2, 3)),
    "seq_max_k2",
    "seq_max_k3",
)


class _Rule:
    def __init__(self, name: str, threshold: str) -> None:
        check_choice("rollout_rs", name, RULES)
        self._level, _, self._estimator = name.rpartition("_")
        lower, upper = parse_bounds(threshold, f"The rollout_rs_threshold of {name}")
        if self._estimator != "k1":
            if lower is not None:
                raise LowrollError(f"{name} takes one upper bound, not {threshold!r}.")
            self._lower, self._upper = -math.inf, upper
        elif lower is None and upper < 1:
            raise LowrollError(
                f"{name} bounds a ratio, so a lone threshold must be at least 1, not {threshold}."
            )
        else:
            self._lower, self._upper = (
                math.log(lower) if lower else -math.log(upper),
                math.log(upper),
            )

    def _divergence(self, batch: Batch) -> Tensor:
        """[B, T], or [B, 1] for whole sequences."""
        gap = batch.gap.clamp(-CLIP, CLIP)
        tokens = {"k1": -gap, "k2": gap.square() / 2, "k3": gap.expm1() - gap}[self._estimator]
        match self._level:
            case "seq_sum":
                return tokens.sum(-1, keepdim=True)
            case "seq_mean":
                return batch.per_row(tokens)[:, None]
            case "seq_max":
                return tokens.amax(-1, keepdim=True)
        return tokens

    def __call__(self, batch: Batch) -> tuple[Tensor, Figures]:
        """The tokens that it drops."""
        values, filled = self._divergence(batch), batch.valid.any(-1)
        tokens, by_token = values.expand_as(batch.valid), self._level == "token"
        rows = (batch.per_row(values) if by_token else values[:, 0])[filled]
        judged = tokens[batch.valid] if by_token else rows
        dropped = ((tokens < self._lower) | (tokens > self._upper)) & batch.valid
        figures = {
            "mean": batch.per_token(tokens),
            "std": batch.deviation(tokens.clamp(self._lower, self._upper)),
            "max": judged.max(),
            "min": judged.min(),
            "fraction_high": share(judged > self._upper),
            "fraction_low": share(judged < self._lower),
            **row_summary(rows, ideal=0),
            "seq_fraction_high": share(rows > self._upper),
            "masked_fraction": batch.per_token(dropped),
            "seq_masked_fraction": share(dropped.any(-1)[filled]),
        }
        if self._estimator == "k1":
            figures["seq_fraction_low"] = share(rows < self._lower)
        return dropped, figures


class Rejection:
    def __init__(self, rules: str, thresholds: Threshold | None) -> None:
        if thresholds is None:
            raise LowrollError(f"rollout_rs={rules!r} needs a rollout_rs_threshold.")
        names, limits = ([part.strip() for part in str(x).split(",")] for x in (rules, thresholds))
        if len(limits) not in (1, len(names)) or len(set(names)) < len(names):
            raise LowrollError(
                f"Name each rule once, and give one threshold for all or one for each; not "
                f"{thresholds!r:.80} for {rules!r:.80}."
            )
        self._rules = {name: _Rule(name, limits[i % len(limits)]) for i, name in enumerate(names)}

    def __call__(self, batch: Batch) -> tuple[Tensor, Figures]:
        """The tokens that every rule keeps."""
        kept, figures = batch.valid, Figures()
        for name, rule in self._rules.items():
            dropped, own = rule(batch)
            kept = kept & ~dropped
            figures |= {f"rollout_rs_{name}_{key}": value for key, value in own.items()}
        dropped = batch.valid & ~kept
        return kept, figures | {
            "rollout_rs_masked_fraction": batch.per_token(dropped),
            "rollout_rs_seq_masked_fraction": share(dropped.any(-1)),
        }
