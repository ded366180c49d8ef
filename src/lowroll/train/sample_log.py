"""The lines of `samples/step-N.jsonl`: some of a step's samples with their rewards, for people."""

import json
import math
from collections.abc import Iterator
from itertools import islice

from lowroll.train.sampling import RolloutGroup

FORMAT_VERSION = 1


def format_samples(groups: list[RolloutGroup], count: int) -> str:
    """Format `count` samples as JSON Lines, preferring each group's best and worst."""
    picks = sorted(islice(_extremes_first(groups), count))
    return "".join(_line(groups[number], index) for number, index in picks)


def _extremes_first(groups: list[RolloutGroup]) -> Iterator[tuple[int, int]]:
    """Yield (group, sample) indices: each group's best and worst, then its next two, and so on."""
    worst_to_best = [sorted(range(len(g.rewards)), key=g.rewards.__getitem__) for g in groups]
    while any(worst_to_best):
        for number, indices in enumerate(worst_to_best):
            for end in (-1, 0):
                if indices:
                    yield number, indices.pop(end)


def _line(group: RolloutGroup, index: int) -> str:
    record = {
        "format_version": FORMAT_VERSION,
        "where": group.problem.row.where,
        "data_source": group.problem.data_source,
        "prompt": _to_json(group.problem.row.prompt),
        "text": group.rollouts[index].text,
        "finish_reason": group.rollouts[index].finish_reason,
        "score": group.scores[index].value,
        "reward": group.rewards[index],
        "advantage": group.advantages[index],
        "extras": _to_json(group.scores[index].extras),
    }
    if (messages := group.rollouts[index].messages) is not None:
        record["messages"] = _to_json(messages)
    return json.dumps(record, ensure_ascii=False) + "\n"


def _to_json(value: object) -> object:
    """Convert a value to JSON's types. NaN becomes null, and bytes or dates become text."""
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
