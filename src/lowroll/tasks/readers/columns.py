"""Finding a table's column by name. Where no name is `wanted`, the prompts' column is meant."""

from collections.abc import Collection, Iterable

from lowroll.errors import LowrollError, short_list, suggestion

_PLURAL_NAMES = ("prompts", "questions", "problems")
_OTHER_NAMES = ("question", "problem", "query", "instruction", "input", "text", *_PLURAL_NAMES)
# The usual names of the prompts' column. Each tier outranks those after it.
_PROMPT_TIERS = (["prompt"], ["messages"], _OTHER_NAMES)


def find_column(headers: Collection[str], wanted: str | None) -> str | None:
    """Return the first header that best matches `wanted`, if any does."""
    return next(iter(_best_matches(headers, wanted)), None)


def require_column(headers: Collection[str], wanted: str | None, where: str) -> str:
    """Return the one header that must be meant, or refuse. A lone column needs no usual name."""
    found = _best_matches(headers, wanted)
    if len(found) > 1:
        remedy = "Name one with --column" if len(set(found)) > 1 else "Rename all but one"
        raise LowrollError(f"{where}: any of {_quote(found)} may hold the prompts. {remedy}.")
    if found or (wanted is None and len(headers) == 1):
        return next(iter(found or headers))
    raise missing_column_error(headers, wanted, where)


def missing_column_error(headers: Collection[str], wanted: str | None, where: str) -> LowrollError:
    if wanted is not None:
        hint = suggestion(wanted, headers)
        return LowrollError(
            f"{where}: no column is named {wanted!r}; found {_quote(headers)}.{hint}"
        )
    return LowrollError(
        f"{where}: cannot tell which column holds the prompts; found {_quote(headers)}. Name one "
        "with --column, or give it the header 'prompt'."
    )


def nested_keys(wanted: str, header: str) -> list[str]:
    """Return the rest of a dotted name, after the header that it matched."""
    return wanted.strip().split(".")[header.count(".") + 1 :]


def is_plural(header: str) -> bool:
    return normalize(header) in _PLURAL_NAMES


def normalize(header: str) -> str:
    """Remove what does not matter in a column's name: its case, and the spaces around it."""
    return header.strip().casefold()


def _best_matches(headers: Collection[str], wanted: str | None) -> list[str]:
    if wanted in headers:
        return [header for header in headers if header == wanted]
    tiers: Iterable[Collection[str]] = _PROMPT_TIERS
    if wanted is not None:  # `a.b` is a column of that name, or else a key in the column `a`.
        parts = normalize(wanted).split(".")
        tiers = [[".".join(parts[:length])] for length in range(len(parts), 0, -1)]
    for tier in tiers:
        if found := [header for header in headers if normalize(header) in tier]:
            return found
    return []


def _quote(headers: Iterable[str]) -> str:
    return short_list([repr(header[:40]) for header in headers], most=12) or "nothing"
