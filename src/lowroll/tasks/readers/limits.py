"""How much a prompt file may hold."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TypeVar

from lowroll.errors import LowrollError

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_NESTING = 32

T = TypeVar("T")


def check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise LowrollError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes; split it.")


def check_count(count: int, path: Path) -> None:
    if count > MAX_ROWS:
        raise LowrollError(f"{path} holds more than the limit of {MAX_ROWS:,} rows; split it.")


def counted(rows: Iterable[T], path: Path) -> list[T]:
    """All the rows. Reading stops at the first one too many."""
    taken = list(islice(rows, MAX_ROWS + 1))
    check_count(len(taken), path)
    return taken


def check_nesting(value: object, where: str, what: str = "the prompt", depth: int = 1) -> None:
    if isinstance(value, dict | list | tuple):
        if depth > MAX_NESTING:
            raise LowrollError(
                f"{where}: {what} is nested deeper than the limit of {MAX_NESTING} levels."
            )
        for item in value.values() if isinstance(value, dict) else value:
            check_nesting(item, where, what, depth + 1)
