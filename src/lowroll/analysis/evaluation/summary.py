"""Means with their standard errors."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from lowroll.rewards.scoring import by_source


def _mean(values: Sequence[float]) -> dict[str, float | None]:
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return {"value": statistics.fmean(values), "stderr": error}


def summarize(
    scores: Sequence[Mapping[str, float]], baseline: Sequence[Mapping[str, float]]
) -> dict[str, Any]:
    """For each way of scoring: the mean, and its difference from the baseline's by question."""
    summary = {}
    for name in dict.fromkeys(name for each in scores for name in each):
        pairs = zip(scores, baseline, strict=True)
        changes = [a[name] - b[name] for a, b in pairs if name in a and name in b]
        difference = None
        if changes and scores is not baseline:
            gained, lost = sum(x > 0 for x in changes), sum(x < 0 for x in changes)
            difference = {**_mean(changes), "gained": gained, "lost": lost}
        mean = _mean([float(each[name]) for each in scores if name in each])
        summary[name] = {**mean, "difference": difference}
    return summary


def summarize_sources(
    scores: Sequence[Mapping[str, float]],
    baseline: Sequence[Mapping[str, float]],
    sources: Sequence[str | None],
) -> dict[str, Any]:
    """Summarize the questions of each data source by themselves."""
    members = by_source((source, index) for index, source in enumerate(sources))
    summaries = {}
    for source, indices in members.items():
        own = [scores[index] for index in indices]
        against = own if scores is baseline else [baseline[index] for index in indices]
        summaries[source] = {"questions": len(indices), "scores": summarize(own, against)}
    return summaries
