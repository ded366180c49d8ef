"""A few of each step's samples with their rewards, for people to read."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lowroll.train.sampling import Group

FORMAT_VERSION = 1


def chosen(groups: list[Group], count: int) -> list[dict[str, Any]]:
    """Take each group's best and worst sample first, and then those between."""
    picks = sorted(islice(_picks(groups), count))
    return [_record(groups[number], index) for number, index in picks]


def _picks(groups: list[Group]) -> Iterator[tuple[int, int]]:
    ranked = [sorted(range(len(g.rewards)), key=g.rewards.__getitem__) for g in groups]
    while any(ranked):
        for number, indices in enumerate(ranked):
            yield from ((number, indices.pop(end)) for end in (-1, 0) if indices)


def _record(group: Group, index: int) -> dict[str, Any]:
    rollout, score = group.rollouts[index], group.scores[index]
    return {
        "format_version": FORMAT_VERSION,
        "where": group.problem.row.where,
        "data_source": group.problem.data_source,
        "prompt": _plain(group.problem.row.prompt),
        "text": rollout.text,
        "finish_reason": rollout.finish_reason,
        "score": score.value,
        "reward": group.rewards[index],
        "advantage": group.advantages[index],
        "extras": _plain(score.extras),
    }


def _plain(value: Any) -> Any:
    """Leave only what JSON has. NaN becomes null, and bytes or dates their text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
