"""Which column of a table holds the prompts."""

from collections.abc import Iterable

from lowroll.errors import LowrollError, listing, suggestion

_SINGULAR = ("prompt", "messages", "question", "problem", "query", "instruction", "input", "text")
USUAL_NAMES = (*_SINGULAR, "prompts", "questions", "problems")


def plain(name: str) -> str:
    return name.strip().casefold()


def find_column(names: Iterable[str], wanted: str | None) -> str | None:
    """The column named `wanted`, or else the first of the usual names; case does not matter."""
    names = list(names)
    if wanted in names:
        return wanted
    by_plain = {plain(name): name for name in reversed(names)}
    choices = USUAL_NAMES if wanted is None else [plain(wanted)]
    return next((by_plain[choice] for choice in choices if choice in by_plain), None)


def missing_column(names: Iterable[str], wanted: str | None, where: str) -> LowrollError:
    names = list(names)
    found = listing([f"{name!r:.40}" for name in names], most=12) or "nothing"
    if wanted is not None:
        return LowrollError(
            f"{where}: no column is named {wanted!r}; found {found}.{suggestion(wanted, names)}"
        )
    return LowrollError(
        f"{where}: cannot tell which column holds the prompts; found {found}. Name one with "
        f"--column, or call it one of {', '.join(_SINGULAR)}."
    )


def require_column(names: Iterable[str], wanted: str | None, where: str) -> str:
    """For formats whose columns always have names, so that a lone one must be meant."""
    names = list(names)
    if (found := find_column(names, wanted)) is not None:
        return found
    if wanted is None and len(names) == 1:
        return names[0]
    raise missing_column(names, wanted, where)
