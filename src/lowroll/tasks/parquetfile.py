"""The prompts' cells in a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, gist
from lowroll.tasks.cells import Cell, is_blank
from lowroll.tasks.columns import require_column
from lowroll.tasks.limits import check_count, check_size


def _values(file: Any, name: str, path: Path) -> Iterator[Any]:
    size = 0
    for batch in file.iter_batches(batch_size=256, columns=[name]):
        size += batch.nbytes
        check_size(size, path)
        yield from batch.column(0).to_pylist()


def _cells(file: Any, wanted: str | None, path: Path) -> list[Cell]:
    check_count(file.metadata.num_rows, path)
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    values = list(_values(file, require_column(names, wanted, str(path)), path))
    blank = {row for row, value in enumerate(values) if is_blank(value)}
    for name in names:
        if blank:  # A row is skipped only if all of it is blank.
            others = enumerate(_values(file, name, path))
            blank = {row for row, value in others if row in blank and is_blank(value)}
    return [(f"{path}, row {row + 1}", v) for row, v in enumerate(values) if row not in blank]


def read_column(data: bytes, wanted: str | None, path: Path) -> list[Cell]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise LowrollError(
            "Reading Parquet needs pyarrow: install lowroll's `parquet` extra, or pyarrow itself."
        ) from error
    try:
        return _cells(parquet.ParquetFile(pyarrow.BufferReader(data)), wanted, path)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise LowrollError(
            f"{path} is not a whole Parquet file; save or download it again. {gist(error)}"
        ) from error
