"""Parsing the values that a table holds as text: numbers, booleans, lists and objects."""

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
_SPREADSHEET_EXPONENT = re.compile(r"-?[0-9](\.[0-9]+)?[eE][-+][0-9]{2}")
_LIKE_A_NUMBER = re.compile(r"(?!0\d)[-+]?\d[\d.,\s]*")


def parse(text: str) -> Any:
    """Parse a list or an object as JSON, Python or NumPy prints it, or raise ValueError."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
            value = ast.literal_eval(_NUMPY.sub(_numpy_to_python, text.strip()))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(error) from error
    if not isinstance(value, list | dict):
        raise ValueError("It is no list and no object.")
    return value


def infer_column_type(cells: list[str], what: str) -> list[Any]:
    """Convert a column, called `what`, to the type that all its cells have. Empty ones are None."""
    for parse_cell in (_parse_number, _parse_bool, _parse_container):
        with suppress(ValueError):
            return [parse_cell(cell) if cell else None for cell in cells]
    filled = list(filter(None, cells))
    if 2 * sum(bool(_LIKE_A_NUMBER.fullmatch(cell)) for cell in filled) > len(filled):
        try:
            for cell in filled:
                _parse_number(cell)
        except ValueError:
            warnings.warn(
                f"{what} is read as text, since {cell!r:.40} is not a plain number such as 1234.5.",
                stacklevel=1,
            )
    return [cell or None for cell in cells]


def _numpy_to_python(match: re.Match[str]) -> str:
    """Keep a string or a closing brace, add the comma after it, and drop NumPy's own words."""
    string, space_after_string, brace, space_after_brace = match.groups("")
    return string + brace + (", " if space_after_string or space_after_brace else "")


def _parse_number(text: str) -> int | float:
    """Parse a number that prints as this very text, so that `007` and `1.50` stay text."""
    if _SPREADSHEET_EXPONENT.fullmatch(text):
        return float(text)
    number = float(text) if "." in text or "e" in text else int(text)
    if repr(number) != text or not (isinstance(number, int) or math.isfinite(number)):
        raise ValueError(text)
    return number


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def _parse_container(text: str) -> Any:
    if not text.startswith(("[", "{")):
        raise ValueError(text)
    return parse(text)
