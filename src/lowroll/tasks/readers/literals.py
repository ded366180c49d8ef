"""Values that a table holds as text: numbers, and lists or objects as JSON or Python print them."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

_STRING = r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?"""
# NumPy wraps inner lists in array(..., dtype=object), and leaves the commas out of an outer one.
_NUMPY = re.compile(rf"""({_STRING})(\s+(?=['"]))?|(\}})(\s+(?=\{{))|\barray(?=\()|,\s*dtype=\w+""")
_EXPONENT = re.compile(r"-?[0-9](\.[0-9]+)?[eE][-+][0-9]{2}")  # as spreadsheets write them
_LIKE_A_NUMBER = re.compile(r"(?!0\d)[-+]?\d[\d.,\s]*")
_TRUTHS = {"true": True, "false": False}


def _as_python(match: re.Match[str]) -> str:
    return (match[1] or match[3] or "") + (", " if match[2] or match[4] else "")


def parse(text: str) -> Any:
    """Read a list or an object as JSON, Python or NumPy prints it, or raise ValueError."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            value = ast.literal_eval(_NUMPY.sub(_as_python, text.strip()))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(error) from error
    if not isinstance(value, list | dict):
        raise ValueError("It is no list and no object.")
    return value


def _number(text: str) -> int | float:
    """Read a number that prints as this very text, so that `007` and `1.50` stay text."""
    if _EXPONENT.fullmatch(text):
        return float(text)
    number = float(text) if "." in text or "e" in text else int(text)
    if repr(number) != text or not (isinstance(number, int) or math.isfinite(number)):
        raise ValueError(text)
    return number


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError(text)
    return _TRUTHS[text.lower()]


def _structure(text: str) -> Any:
    if not text.startswith(("[", "{")):
        raise ValueError(text)
    return parse(text)


def typed(cells: list[str], what: str) -> list[Any]:
    """Give a column, called `what`, the type that all of its cells have. An empty cell is None."""
    for read in (_number, _truth, _structure):
        with suppress(ValueError):
            return [read(cell) if cell else None for cell in cells]
    filled = list(filter(None, cells))
    if 2 * sum(bool(_LIKE_A_NUMBER.fullmatch(cell)) for cell in filled) > len(filled):
        odd = next(cell for cell in filled if not _is_number(cell))
        warnings.warn(
            f"{what} is read as text, since {odd!r:.40} is not a plain number such as 1234.5.",
            stacklevel=1,
        )
    return [cell or None for cell in cells]


def _is_number(text: str) -> bool:
    with suppress(ValueError):
        return _number(text) is not None
    return False
