"""Which column of a table holds the prompts."""

from collections.abc import Iterable

from lowroll.errors import LowrollError, short_list, suggestion

_CERTAIN = ("prompt", "messages")
_LIKELY = ("question", "problem", "query", "instruction", "input", "text")
_PLURAL = ("prompts", "questions", "problems")


def _plain(name: str) -> str:
    return name.strip().casefold()


def _quoted(names: Iterable[str]) -> str:
    return short_list([repr(name[:40]) for name in names], most=12) or "nothing"


def _matches(names: Iterable[str], wanted: str | None) -> list[str]:
    """The columns that have the best claim; case does not matter."""
    names = list(names)
    if wanted in names:
        return [name for name in names if name == wanted]
    ranks = [*([name] for name in _CERTAIN), [*_LIKELY, *_PLURAL]]
    if wanted is not None:  # `a.b` is a column of that name, or else a field of the column `a`
        parts = _plain(wanted).split(".")
        ranks = [[".".join(parts[:length])] for length in range(len(parts), 0, -1)]
    for rank in ranks:
        if found := [name for name in names if _plain(name) in rank]:
            return found
    return []


def fields_of(wanted: str, header: str) -> list[str]:
    """Give the rest of a dotted name, after the header that it matched."""
    return wanted.strip().split(".")[header.count(".") + 1 :]


def is_plural(name: str) -> bool:
    return _plain(name) in _PLURAL


def find_column(names: Iterable[str], wanted: str | None) -> str | None:
    """A column named `wanted`, or else one with a usual name."""
    return next(iter(_matches(names, wanted)), None)


def missing_column(names: list[str], wanted: str | None, where: str) -> LowrollError:
    if wanted is not None:
        return LowrollError(
            f"{where}: no column is named {wanted!r}; found {_quoted(names)}."
            + suggestion(wanted, names)
        )
    return LowrollError(
        f"{where}: cannot tell which column holds the prompts; found {_quoted(names)}. Name one "
        "with --column, or give it the header 'prompt'."
    )


def require_column(names: Iterable[str], wanted: str | None, where: str) -> str:
    """The one column that must be meant. A lone column is, whatever its name."""
    names = list(names)
    found = _matches(names, wanted)
    if len(found) > 1:
        remedy = "Name one with --column" if len(set(found)) > 1 else "Rename all but one"
        raise LowrollError(f"{where}: any of {_quoted(found)} may hold the prompts. {remedy}.")
    if found:
        return found[0]
    if wanted is None and len(names) == 1:
        return names[0]
    raise missing_column(names, wanted, where)
