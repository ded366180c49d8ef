"""Matching the patterns of `keep=` against a plan's entries.

A pattern is a run of whole dotted components, found anywhere in a tensor's name on disk or in
memory. So `mlp.gate` matches `model.layers.0.mlp.gate.weight`, and never `mlp.gate_up_proj`.
Within a component, `*`, `?` and `[0-3]` work as in a shell.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from lowroll.errors import LowrollError, short_list, suggestion
from lowroll.planning.plans import Entry


def match_keep(patterns: str | Iterable[str] | None, entries: list[Entry]) -> dict[str, str]:
    """Find the first pattern that keeps each entry, by the entry's name.

    A pattern that matches nothing is refused, and so is keeping only some of a quantized entry.
    """
    if patterns is None:
        return {}
    if not isinstance(patterns, Iterable):
        raise LowrollError(f"keep must be a list of patterns, not {patterns!r}.")
    kept: dict[str, str] = {}
    kept_on_disk: dict[str, set[str]] = defaultdict(set)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        for name, tensor_names in _select(pattern, entries).items():
            kept.setdefault(name, pattern)
            kept_on_disk[name] |= tensor_names
    for entry in entries:
        if entry.scheme and 0 < len(kept_on_disk[entry.name]) < len(entry.pieces):
            raise LowrollError(
                f"The keep pattern {kept[entry.name]!r} selects only part of {entry.name} "
                f"({short_list(sorted(kept_on_disk[entry.name]))}), which runs as one tensor. Keep "
                f"all of it, with the pattern {entry.name!r}."
            )
    return kept


def _select(pattern: str, entries: list[Entry]) -> dict[str, set[str]]:
    """Name the checkpoint tensors that a pattern selects, by the name of their entry."""
    if not isinstance(pattern, str):
        raise LowrollError(f"A keep pattern must be a string, not {pattern!r}.")
    globs = pattern.split(".")

    def matches(name: str) -> bool:
        return any(all(map(fnmatchcase, run, globs)) for run in _runs(name, len(globs)))

    selected = {}
    for entry in entries:
        selects_all = any(map(matches, (entry.name, *entry.tied)))
        if names := {tensor.name for tensor in entry.pieces if selects_all or matches(tensor.name)}:
            selected[entry.name] = names
    if selected:
        return selected
    candidates = (
        ".".join(run)
        for entry in entries
        for name in (entry.name, entry.pieces[0].name)
        for run in (*_runs(name, len(globs)), *_runs(name, len(globs) + 1))
    )
    raise LowrollError(
        f"The keep pattern {pattern!r} matches no tensor; patterns match whole "
        f"components between dots.{suggestion(pattern, candidates)}"
    )


def _runs(name: str, length: int) -> Iterator[list[str]]:
    """Yield each run of this many consecutive components of a dotted name."""
    components = name.split(".")
    return (components[start : start + length] for start in range(len(components) - length + 1))
