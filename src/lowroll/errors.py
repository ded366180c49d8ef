"""The exception that lowroll raises when it refuses something, and helpers that word it."""

import difflib
from collections.abc import Iterable, Sequence
from numbers import Integral


class LowrollError(Exception):
    """A refusal. The message names the cause and, where there is one, the remedy."""


class Unreachable(LowrollError):
    """A request that got no answer, so the server may or may not have acted on it."""


class NotCopyable(LowrollError, TypeError):
    """A refusal to pickle or copy. It is also the TypeError that pickle itself would raise."""


def suggestion(wrong: object, known: Iterable[str]) -> str:
    """Word a sentence that offers the known names nearest to a wrong one, if any is near."""
    near = difflib.get_close_matches(str(wrong), sorted(set(known)), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def short_list(names: Sequence[str], most: int = 3) -> str:
    """List the first few names, and count the rest."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")


def short_message(error: BaseException) -> str:
    """Put another library's error on one line, of bounded length."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def check_choice(what: str, value: object, known: Iterable[str]) -> None:
    """Refuse a value that is not among the known ones, and suggest the nearest."""
    choices = list(known)
    if value not in choices:
        raise LowrollError(
            f"Unknown {what} {value!r}; choose from {', '.join(choices)}."
            + suggestion(value, choices)
        )


def check_integer(what: str, value: object, least: int, most: int | None = None) -> None:
    """Refuse a value that is not an integer from `least` to `most`, both included."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise LowrollError(f"{what} must be an integer, not {value!r}.")
    if int(value) < least:
        raise LowrollError(f"{what} must be at least {least}, not {value}.")
    if most is not None and int(value) > most:
        raise LowrollError(f"{what} must be at most {most:,}, not {int(value):,}.")
