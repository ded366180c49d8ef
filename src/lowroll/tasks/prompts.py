"""Reading a prompt file: text, JSON, JSON Lines, CSV, TSV or Parquet."""

import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError
from lowroll.tasks import delimited, jsonfile, parquetfile, textfile
from lowroll.tasks.cells import Cell, TextOrChat, as_prompt
from lowroll.tasks.limits import check_size, counted

__all__ = ["TextOrChat", "read_answers", "read_prompts"]

_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')


def read_prompts(path: Path, column: str | None = None) -> list[TextOrChat]:
    """Every prompt of a file, as text or as chat messages. docs/prompts.md gives the layouts."""
    return [as_prompt(value, where) for where, value in _read(path, column)]


def read_answers(path: Path, column: str) -> list[Any]:
    """A column beside the prompts. Numbers become text, as they would be in a CSV file."""
    values = (value for _, value in _read(path, column))
    return [str(value) if isinstance(value, int | float) else value for value in values]


def read_bytes(path: Path, kind: str = "file") -> bytes:
    try:
        return b"".join(_blocks(path))
    except OSError as error:
        raise LowrollError(f"Cannot read the {kind} {path}: {error.strerror}.") from error


def _read(path: Path, column: str | None) -> list[Cell]:
    if not (cells := counted(_cells(read_bytes(path, "prompt file"), column, path), path)):
        raise LowrollError(f"{path} holds no prompts.")
    return cells


def _blocks(path: Path) -> Iterator[bytes]:
    check_size(path.stat().st_size, path)
    size = 0  # A pipe does not tell its size beforehand.
    with path.open("rb") as file:
        while block := file.read(2**24):
            size += len(block)
            check_size(size, path)
            yield block


def _cells(data: bytes, column: str | None, path: Path) -> Iterable[Cell]:
    suffix = path.suffix.lower()
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return parquetfile.read_column(data, column, path)
    if not (text := textfile.decode(data, path)).strip():
        return []
    if suffix in (".csv", ".tsv", ".tab"):
        return delimited.read_column(text, column, path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return jsonfile.read_column(text, column, path)
    if _STARTS_AS_JSON.match(text):
        if suffix != ".txt" or column is not None:
            return jsonfile.read_column(text, column, path)
        warnings.warn(
            f"{path} starts like JSON, but each line is read as a prompt. If it is JSON, "
            "rename it to end in .json.",
            stacklevel=1,
        )
    elif column is not None or delimited.starts_with_header(text):
        return delimited.read_column(text, column, path)
    lines = enumerate((line[0].strip() for line in re.finditer(r"(?m)^.*", text)), start=1)
    return ((f"{path}, line {number}", line) for number, line in lines if line)
