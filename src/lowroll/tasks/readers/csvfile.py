"""Reading a CSV or TSV file, as spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lowroll.errors import LowrollError
from lowroll.tasks.readers import columns
from lowroll.tasks.readers.limits import collect_rows
from lowroll.tasks.readers.table import Table

_DELIMITERS = ("\t", ",", ";", "|")
_NO_DELIMITER = "\0"
_HEADER_SEARCH_ROWS = 20
_LINE = re.compile(r".*\n|.+")
_PROSE = re.compile(r"[,;|] ")  # A sentence has a space after its commas, and a header has none.
_ESCAPED_QUOTE = re.compile(r'(?m)(^|\t)"[^"\t\n]*""')


class CsvRow(NamedTuple):
    """A row as one delimiter splits it. With a quoted line break, it spans several lines."""

    line: int
    last_line: int
    delimiter: str
    cells: list[str]

    @property
    def num_filled(self) -> int:
        return sum(map(bool, self.cells))


def parse_table(text: str, wanted: str | None, path: Path) -> Table:
    """Parse delimited text whose prompts are in the column `wanted`, or in a usual one."""
    usual_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        header = _find_header(text, wanted, path)
        rows = [row for row in _read_body(text, header, path) if row.cells != header.cells]
    finally:
        csv.field_size_limit(usual_limit)

    names = header.cells
    at_header = f"{path}, line {header.line}"
    prompt_column = columns.require_column(names, wanted, at_header)
    # Empty cells past the header are harmless if every row has them. If not, a cell was split.
    width = max(len(names), min((len(row.cells) for row in rows), default=0))
    for line, _, delimiter, cells in rows:
        if len(cells) > width or any(cells[len(names) :]):
            raise LowrollError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(names)}. Put "
                f"quotes around a cell that holds {delimiter!r}."
            )

    def read(name: str) -> list[str]:
        if names.count(name) > 1:
            raise LowrollError(f"{at_header}: two columns are named {name!r}. Rename one.")
        index = names.index(name)
        return [row.cells[index] if index < len(row.cells) else "" for row in rows]

    locations = [f"{path}, line {row.line}" for row in rows]
    headers = tuple(dict.fromkeys(filter(None, names)))
    return Table(path, locations, read(prompt_column), prompt_column, headers, read, is_text=True)


def starts_with_header(text: str) -> bool:
    """Tell whether a text file is really a table, such as Excel's "Unicode Text"."""
    line = text.lstrip().partition("\n")[0]
    rows = [line.replace('"', "").split(d) for d in _DELIMITERS if d in line]
    return not _PROSE.search(line) and any(columns.find_column(cells, None) for cells in rows)


def _iter_rows(
    text: str, delimiter: str, skip: int = 0, *, strict: bool = False, quote: str | None = '"'
) -> Iterator[CsvRow]:
    """Yield the rows that are not blank, after `skip` lines. A csv.Error holds a line number."""
    lines = islice((found[0] for found in _LINE.finditer(text)), skip, None)
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quotechar=quote
    )
    line = skip + 1
    try:
        for cells in reader:
            row = CsvRow(line, skip + reader.line_num, delimiter, [cell.strip() for cell in cells])
            if row.num_filled:
                yield row
            line = row.last_line + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _find_header(text: str, wanted: str | None, path: Path) -> CsvRow:
    """Find the first row that names the column and is not a title, split by the right delimiter."""
    heads = {d: list(islice(_iter_rows(text, d), _HEADER_SEARCH_ROWS)) for d in _DELIMITERS}
    rows = [row for head in heads.values() for row in head]
    candidates = [row for row in rows if columns.find_column(row.cells, wanted) is not None]
    if not candidates:
        # The error shows the likeliest header: titles are narrower, and prompts come later.
        rows = [row for head in heads.values() for row in head[:3]]
        best = max(rows, key=lambda r: (r.num_filled > 1, -r.line, r.num_filled), default=None)
        raise columns.missing_column_error(best.cells if best else [], wanted, str(path))
    header, *others = sorted(candidates, key=lambda row: (row.line, -len(row.cells)))
    for row in others:
        if row.line > header.line and _is_title(header, row, heads[row.delimiter], wanted):
            header = row
            break

    # A cell that says "question", under a header of unknown names, does not start the table.
    if wanted is None and header.num_filled > 1:
        lines = text.split("\n", header.line)
        for row in heads[header.delimiter]:
            is_as_wide = row.line < header.line and row.num_filled >= header.num_filled
            if is_as_wide and not _PROSE.search(lines[row.line - 1]):
                raise columns.missing_column_error(row.cells, wanted, f"{path}, line {row.line}")
    return header


def _is_title(upper: CsvRow, lower: CsvRow, head: list[CsvRow], wanted: str | None) -> bool:
    """Tell whether the upper of two rows that name the column is a title, such as "Questions".

    `head` is the file's first rows, split as `lower` is.
    """
    widths = {len(row.cells) for row in head if row.line >= lower.line}
    if upper.num_filled == 1 and lower.num_filled > 1 and len(widths) == 1:
        # pandas leaves the header of its index empty, so `,prompt` is no title.
        is_same_table = len(upper.cells) == len(lower.cells) and not upper.cells[0]
        return lower.line < head[-1].line and not is_same_table
    above, below = (columns.find_column(row.cells, wanted) or "" for row in (upper, lower))
    are_adjacent = not any(upper.line < row.line < lower.line for row in head)
    return are_adjacent and columns.is_plural(above) and not columns.is_plural(below)


def _read_body(text: str, header: CsvRow, path: Path) -> list[CsvRow]:
    """Read the rows below the header."""
    # In a file of one column, a comma is just a comma.
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    try:
        return collect_rows(_iter_rows(text, delimiter, header.last_line, strict=True), path)
    except csv.Error as error:
        # TSV often has no quoting at all. Then every line is a whole row.
        is_tsv = delimiter == "\t" or path.suffix.lower() in (".tsv", ".tab")
        if is_tsv and not _ESCAPED_QUOTE.search(text):
            rows = collect_rows(_iter_rows(text, delimiter, header.last_line, quote=None), path)
            if all(len(row.cells) == len(header.cells) for row in rows):
                return rows
        raise LowrollError(
            f"{path}, line {error}: a quoted cell does not end where it should. Quote the whole "
            'cell, and write a quote inside it as "".'
        ) from error
