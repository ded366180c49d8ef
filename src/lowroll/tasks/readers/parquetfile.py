"""Reading a Parquet file. A column can unpack to any size, so it is measured first."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, short_message
from lowroll.tasks.readers.cells import is_blank
from lowroll.tasks.readers.columns import require_column
from lowroll.tasks.readers.limits import check_row_count, check_size
from lowroll.tasks.readers.table import Table

_BYTES_PER_VALUE = 8
_BATCH_ROWS = 64


def parse_table(data: bytes, wanted: str | None, path: Path) -> Table:
    """Open a Parquet file whose prompts are in the column `wanted`, or in a usual one."""
    with _translate_arrow_errors(path):
        reader = _ColumnReader(data, path)
    headers = reader.headers
    prompt_column = require_column(headers, wanted, str(path))
    prompts = reader.read(prompt_column)
    blank = {row for row, prompt in enumerate(prompts) if is_blank(prompt)}
    for header in headers:
        if blank:  # A row is skipped only if all of it is blank.
            cells = reader.read(header)
            blank = {row for row in blank if is_blank(cells[row])}
    kept = [row for row in range(len(prompts)) if row not in blank]

    def read(header: str) -> list[Any]:
        cells = reader.read(header)
        return [cells[row] for row in kept]

    locations = [f"{path}, row {row + 1}" for row in kept]
    return Table(path, locations, read(prompt_column), prompt_column, headers, read, is_padded=True)


class _ColumnReader:
    """A reader of a file's columns. Together, those that are read keep to the limit on size."""

    def __init__(self, data: bytes, path: Path) -> None:
        self._data = data
        self._path = path
        self._file = self._open()
        self._cache: dict[str, list[Any]] = {}
        self._bytes_read = 0
        check_row_count(self._file.metadata.num_rows, path)
        names = self._file.schema_arrow.names
        self.headers = tuple(name for name in names if not name.startswith("__index_level_"))

    def read(self, header: str) -> list[Any]:
        if header not in self._cache:
            cells = []
            with _translate_arrow_errors(self._path):
                self._check_unpacked_size(header)
                for batch in self._file.iter_batches(_BATCH_ROWS, columns=[header]):
                    self._bytes_read += batch.nbytes
                    check_size(self._bytes_read, self._path)
                    cells += batch.column(header).to_pylist()
            self._cache[header] = cells
        return self._cache[header]

    def _open(self, **options: Any) -> Any:
        from pyarrow import BufferReader, parquet

        return parquet.ParquetFile(BufferReader(self._data), **options)

    def _check_unpacked_size(self, header: str) -> None:
        """Refuse a column that would pass the limit, without unpacking it."""
        metadata = self._file.metadata
        size = self._bytes_read
        paths = self._file.reader.column_paths
        leaves = [index for index, parts in enumerate(paths) if parts[0] == header]
        for group in range(metadata.num_row_groups):
            dictionary_leaves = []
            for leaf in leaves:
                chunk = metadata.row_group(group).column(leaf)
                width = metadata.schema.column(leaf).length or _BYTES_PER_VALUE
                size += max(chunk.total_uncompressed_size, chunk.num_values * width)
                if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                    dictionary_leaves.append(leaf)
            check_size(size, self._path)
            # The metadata counts a dictionary's strings once, however often they are repeated.
            if dictionary_leaves:
                file = self._open(metadata=metadata, read_dictionary=dictionary_leaves)
                packed = file.reader.read_row_group(group, column_indices=dictionary_leaves)
                string_bytes = sum(map(_string_bytes, packed.column(0).chunks))
                size += max(0, string_bytes - packed.nbytes)
                check_size(size, self._path)


def _string_bytes(array: Any) -> int:
    """Count the bytes that the dictionary-encoded strings in an array stand for."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_string_bytes, array.flatten()))
    if hasattr(array, "storage"):
        return _string_bytes(array.storage)
    return _string_bytes(array.values) if hasattr(array, "values") else 0


@contextmanager
def _translate_arrow_errors(path: Path) -> Iterator[None]:
    """Turn a missing pyarrow, or its complaint about a file, into an error with the remedy."""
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
