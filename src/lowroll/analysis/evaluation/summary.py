"""Mean scores with their standard errors, and paired differences from a baseline."""

import statistics
from collections.abc import Mapping
from typing import Any

from lowroll.rewards.scoring import group_by_source

Scores = Mapping[str, float]
"""One answer's value under each metric."""


def _mean(values: list[float]) -> dict[str, float | None]:
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return {"value": statistics.fmean(values), "stderr": error}


def summarize(scores: list[Scores], baseline: list[Scores]) -> dict[str, Any]:
    """Give each metric's mean, and its difference from the baseline's, paired by question.

    The baseline itself, which is passed as both arguments, has no difference.
    """
    summary = {}
    for metric in dict.fromkeys(metric for each in scores for metric in each):
        pairs = zip(scores, baseline, strict=True)
        changes = [a[metric] - b[metric] for a, b in pairs if metric in a and metric in b]
        difference = None
        if changes and scores is not baseline:
            gained, lost = sum(x > 0 for x in changes), sum(x < 0 for x in changes)
            difference = {**_mean(changes), "gained": gained, "lost": lost}
        mean = _mean([float(each[metric]) for each in scores if metric in each])
        summary[metric] = {**mean, "difference": difference}
    return summary


def summarize_sources(
    scores: list[Scores], baseline: list[Scores], sources: list[str | None]
) -> dict[str, Any]:
    """Summarize the questions of each data source by themselves."""
    members = group_by_source((source, index) for index, source in enumerate(sources))
    summaries = {}
    for source, indices in members.items():
        own = [scores[index] for index in indices]
        against = own if scores is baseline else [baseline[index] for index in indices]
        summaries[source] = {"questions": len(indices), "scores": summarize(own, against)}
    return summaries
