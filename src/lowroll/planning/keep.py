"""`keep=` patterns.

A pattern is a run of whole dotted components, found anywhere in a tensor's name on disk or in
memory. So `mlp.gate` matches `model.layers.0.mlp.gate.weight`, and never `mlp.gate_up_proj`.
Within a component, `*`, `?` and `[0-3]` work as in a shell.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from lowroll.errors import LowrollError, short_list, suggestion
from lowroll.planning.plans import Entry


def _matches(pattern: str, name: str) -> bool:
    wanted, components = pattern.split("."), name.split(".")
    return any(
        all(map(fnmatchcase, components[start : start + len(wanted)], wanted))
        for start in range(len(components) - len(wanted) + 1)
    )


def _runs(entries: Iterable[Entry], length: int) -> set[str]:
    """What a pattern of about that many components could have meant."""
    names = (name.split(".") for e in entries for name in (e.name, e.pieces[0].name))
    return {
        ".".join(components[start : start + size])
        for components in names
        for size in (length, length + 1)
        for start in range(len(components) - size + 1)
    }


def kept_by(patterns: str | Iterable[str] | None, entries: list[Entry]) -> dict[str, str]:
    """The first pattern that keeps each entry, by the entry's name."""
    listed = [] if patterns is None else [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(listed, Iterable):
        raise LowrollError(f"keep must be a list of patterns, not {patterns!r}.")
    kept: dict[str, str] = {}
    pieces: dict[str, set[str]] = {}
    for pattern in listed:
        if not isinstance(pattern, str):
            raise LowrollError(f"A keep pattern must be a string, not {pattern!r}.")
        matched = False
        for entry in entries:
            whole = any(_matches(pattern, name) for name in (entry.name, *entry.tied))
            if hits := {p.name for p in entry.pieces if whole or _matches(pattern, p.name)}:
                matched = True
                kept.setdefault(entry.name, pattern)
                pieces.setdefault(entry.name, set()).update(hits)
        if not matched:
            near = suggestion(pattern, _runs(entries, pattern.count(".") + 1))
            raise LowrollError(
                f"The keep pattern {pattern!r} matches no tensor; patterns match whole "
                f"components between dots.{near}"
            )
    for entry in entries:
        if entry.scheme and 0 < len(pieces.get(entry.name, ())) < len(entry.pieces):
            raise LowrollError(
                f"The keep pattern {kept[entry.name]!r} selects only part of {entry.name} "
                f"({short_list(sorted(pieces[entry.name]))}), which runs as one tensor. Keep all "
                f"of it, with the pattern {entry.name!r}."
            )
    return kept
