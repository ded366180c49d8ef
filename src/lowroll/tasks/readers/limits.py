"""The limits on a prompt file's size, rows and nesting, and reading that keeps to them."""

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


def check_row_count(count: int, path: Path) -> None:
    if count > MAX_ROWS:
        raise LowrollError(f"{path} holds more than the limit of {MAX_ROWS:,} rows; split it.")


def check_nesting(value: object, where: str, what: str = "the prompt", depth: int = 1) -> None:
    if isinstance(value, dict | list | tuple):
        if depth > MAX_NESTING:
            raise LowrollError(
                f"{where}: {what} is nested deeper than the limit of {MAX_NESTING} levels."
            )
        for item in value.values() if isinstance(value, dict) else value:
            check_nesting(item, where, what, depth + 1)


def collect_rows(rows: Iterable[T], path: Path) -> list[T]:
    """Collect a file's rows into a list, refusing at the first one too many."""
    collected = list(islice(rows, MAX_ROWS + 1))
    check_row_count(len(collected), path)
    return collected


def read_bytes(path: Path, kind: str = "file") -> bytes:
    """Read a whole file or pipe, unless it is too large. Errors call it a `kind`."""
    blocks = []
    try:
        check_size(path.stat().st_size, path)
        with path.open("rb") as file:
            while block := file.read(2**24):
                blocks.append(block)
                check_size(sum(map(len, blocks)), path)  # A pipe has no size beforehand.
    except OSError as error:
        raise LowrollError(f"Cannot read the {kind} {path}: {error.strerror}.") from error
    return b"".join(blocks)
