"""One column of a CSV or TSV file, as spreadsheets write them."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from lowroll.errors import LowrollError
from lowroll.tasks.columns import USUAL_NAMES, find_column, missing_column, plain

_DELIMITERS = ("\t", ",", ";", "|")
_NO_DELIMITER = "\0"
_HEADER_WITHIN = 20

Row = tuple[int, list[str]]


def _rows(text: str, delimiter: str, *, strict: bool = False, quoted: bool = True) -> Iterator[Row]:
    """The rows that are not blank, each with the line that it starts on."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _find_header(text: str, wanted: str | None, path: Path) -> tuple[str, Row]:
    """The delimiter, and the first row that names the column. Rows above it are titles."""
    tops = {d: list(islice(_rows(text, d), _HEADER_WITHIN)) for d in _DELIMITERS}
    headers = [
        (delimiter, (line, cells))
        for delimiter, rows in tops.items()
        for line, cells in rows
        if find_column(cells, wanted) is not None
    ]
    if not headers:
        first_rows = [cells for rows in tops.values() for _, cells in rows[:1]]
        widest = max(first_rows, key=len, default=[])
        raise missing_column(widest, wanted, str(path))

    def doubt(header: tuple[str, Row]) -> tuple[bool, bool, int, int]:
        # "Questions", alone on its row, may be a title with the real header beneath it.
        line, cells = header[1]
        alone = sum(map(bool, cells)) == 1
        plural = plain(find_column(cells, wanted) or "") in USUAL_NAMES[-3:]
        return alone, alone and plural, line, -len(cells)

    delimiter, header = min(headers, key=doubt)
    # In a file of one column, a comma is just a comma.
    return (delimiter if len(header[1]) > 1 else _NO_DELIMITER), header


def read_column(text: str, wanted: str | None, path: Path) -> list[tuple[str, str]]:
    """Each row's place in the file, and its cell."""
    usual_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        delimiter, (header_line, header) = _find_header(text, wanted, path)
        try:
            body = "\n" * header_line + "".join(text.split("\n", header_line)[header_line:])
            rows = list(_rows(body, delimiter, strict=True))
        except csv.Error as error:
            if delimiter != "\t":
                raise LowrollError(
                    f"{path}, line {error}: a quoted cell does not end where it should. Quote the "
                    'whole cell, and write a quote inside it as "".'
                ) from error
            rows = list(_rows(body, delimiter, quoted=False))  # TSV often has no quoting at all
    finally:
        csv.field_size_limit(usual_limit)

    name = find_column(header, wanted)
    if header.count(name or "") > 1:
        raise LowrollError(f"{path}, line {header_line}: two columns are named {name!r}.")
    index, cells = header.index(name or ""), []
    for line, row in rows:
        if any(row[len(header) :]):
            raise LowrollError(
                f"{path}, line {line}: {len(row)} cells under a header of {len(header)}. Put "
                f"quotes around a cell that holds {delimiter!r}."
            )
        if row != header:
            cells.append((f"{path}, line {line}", row[index] if index < len(row) else ""))
    return cells
