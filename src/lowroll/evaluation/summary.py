"""Means with their standard errors."""

import statistics
from collections.abc import Sequence
from typing import Any


def _mean(values: Sequence[int]) -> dict[str, float | None]:
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return {"value": statistics.fmean(values), "stderr": error}


def summarize(scores: list[dict[str, bool]], baseline: list[dict[str, bool]]) -> dict[str, Any]:
    """For each way of scoring: the accuracy, and its difference from the baseline's by question."""
    summary = {}
    for name in scores[0]:
        changes = [ours[name] - theirs[name] for ours, theirs in zip(scores, baseline, strict=True)]
        difference = {**_mean(changes), "gained": changes.count(1), "lost": changes.count(-1)}
        accuracy = _mean([int(each[name]) for each in scores])
        summary[name] = {**accuracy, "difference": None if scores is baseline else difference}
    return summary
