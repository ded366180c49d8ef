"""Reading a Parquet file. A column can unpack to any size, so it is measured first."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, short_message
from lowroll.tasks.readers.cells import is_blank
from lowroll.tasks.readers.columns import require_column
from lowroll.tasks.readers.limits import check_count, check_size
from lowroll.tasks.readers.table import Table

_BYTES_A_VALUE = 8
_BATCH_ROWS = 64


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        import pyarrow
    except ImportError as error:
        raise LowrollError(
            "Reading Parquet needs pyarrow: install lowroll's `parquet` extra, or pyarrow itself."
        ) from error
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise LowrollError(
            f"{path} is not a whole Parquet file; save or download it again. {short_message(error)}"
        ) from error


def _text_bytes(array: Any) -> int:
    """Count the bytes that the dictionary-encoded strings in an array stand for."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    if hasattr(array, "storage"):
        return _text_bytes(array.storage)
    return _text_bytes(array.values) if hasattr(array, "values") else 0


class _Columns:
    """The columns of a file. Together, those that are read must keep to the limit on size."""

    def __init__(self, data: bytes, path: Path) -> None:
        self._data, self._path = data, path
        self._file = self._open()
        self._cells, self._size = dict[str, list[Any]](), 0
        check_count(self._file.metadata.num_rows, path)
        names = self._file.schema_arrow.names
        self.headers = tuple(name for name in names if not name.startswith("__index_level_"))

    def _open(self, **options: Any) -> Any:
        from pyarrow import BufferReader, parquet

        return parquet.ParquetFile(BufferReader(self._data), **options)

    def _measure(self, header: str) -> None:
        metadata, size = self._file.metadata, self._size
        paths = self._file.reader.column_paths
        leaves = [index for index, parts in enumerate(paths) if parts[0] == header]
        for group in range(metadata.num_row_groups):
            repeating = []
            for leaf in leaves:
                chunk = metadata.row_group(group).column(leaf)
                width = metadata.schema.column(leaf).length or _BYTES_A_VALUE
                size += max(chunk.total_uncompressed_size, chunk.num_values * width)
                if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                    repeating.append(leaf)
            check_size(size, self._path)
            if repeating:
                file = self._open(metadata=metadata, read_dictionary=repeating)
                packed = file.reader.read_row_group(group, column_indices=repeating)
                text = sum(map(_text_bytes, packed.column(0).chunks))
                size += max(0, text - packed.nbytes)
                check_size(size, self._path)

    def read(self, header: str) -> list[Any]:
        if header not in self._cells:
            cells = []
            with _reading(self._path):
                self._measure(header)
                for batch in self._file.iter_batches(_BATCH_ROWS, columns=[header]):
                    self._size += batch.nbytes
                    check_size(self._size, self._path)
                    cells += batch.column(header).to_pylist()
            self._cells[header] = cells
        return self._cells[header]


def read_table(data: bytes, wanted: str | None, path: Path) -> Table:
    with _reading(path):
        columns = _Columns(data, path)
    prompt_column = require_column(columns.headers, wanted, str(path))
    prompts = columns.read(prompt_column)
    blank = {row for row, prompt in enumerate(prompts) if is_blank(prompt)}
    for header in columns.headers:
        if blank:  # A row is skipped only if all of it is blank.
            cells = columns.read(header)
            blank = {row for row in blank if is_blank(cells[row])}
    kept = [row for row in range(len(prompts)) if row not in blank]

    def read(header: str) -> list[Any]:
        cells = columns.read(header)
        return [cells[row] for row in kept]

    return Table(
        path=path,
        places=[f"{path}, row {row + 1}" for row in kept],
        prompts=read(prompt_column),
        prompt_column=prompt_column,
        headers=columns.headers,
        read=read,
        pads=True,
    )
