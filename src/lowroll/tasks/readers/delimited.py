"""Reading a CSV or TSV file, as spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lowroll.errors import LowrollError
from lowroll.tasks.readers.columns import find_column, is_plural, missing_column, require_column
from lowroll.tasks.readers.limits import counted
from lowroll.tasks.readers.table import Table

_DELIMITERS = ("\t", ",", ";", "|")
_NO_DELIMITER = "\0"
_HEADER_WITHIN = 20
_LINE = re.compile(r".*\n|.+")
_PROSE = re.compile(r"[,;|] ")
_ESCAPED_QUOTE = re.compile(r'(?m)(^|\t)"[^"\t\n]*""')


class Row(NamedTuple):
    line: int
    last_line: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def starts_with_header(text: str) -> bool:
    """Whether a text file is really a table, such as Excel's "Unicode Text"."""
    line = text.lstrip().partition("\n")[0]
    rows = [line.replace('"', "").split(d) for d in _DELIMITERS if d in line]
    return not _PROSE.search(line) and any(find_column(cells, None) for cells in rows)


def _rows(
    text: str, delimiter: str, line: int = 0, *, strict: bool = False, quoted: bool = True
) -> Iterator[Row]:
    """The rows below `line` that are not blank."""
    reader = csv.reader(
        islice((found[0] for found in _LINE.finditer(text)), line, None),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    start = line + 1
    try:
        for cells in reader:
            row = Row(start, line + reader.line_num, delimiter, [cell.strip() for cell in cells])
            if row.filled:
                yield row
            start = row.last_line + 1
    except csv.Error as error:
        raise csv.Error(start) from error


def _is_title(upper: Row, lower: Row, top: list[Row], wanted: str | None) -> bool:
    """Of two rows that name the column, whether the upper is a title, such as "Questions"."""
    plural = [is_plural(find_column(row.cells, wanted) or "") for row in (upper, lower)]
    widths = {len(row.cells) for row in top if row.line >= lower.line}
    if upper.filled == 1 and lower.filled > 1 and len(widths) == 1:
        same_table = len(upper.cells) == len(lower.cells) and not upper.cells[0]
        return lower.line < top[-1].line and not same_table
    adjacent = not any(upper.line < row.line < lower.line for row in top)
    return adjacent and plural == [True, False]


def _find_header(text: str, wanted: str | None, path: Path) -> Row:
    """The first row that names the column and is not a title, split by the right delimiter."""
    tops = {d: list(islice(_rows(text, d), _HEADER_WITHIN)) for d in _DELIMITERS}
    rows = [row for top in tops.values() for row in top]
    naming = [row for row in rows if find_column(row.cells, wanted) is not None]
    if not naming:
        # Titles are narrower than the header, and prompts hold stray delimiters.
        firsts = [row for top in tops.values() for row in top[:3]]
        widest = max(firsts, key=lambda row: (row.filled > 1, -row.line, row.filled), default=None)
        raise missing_column(widest.cells if widest else [], wanted, str(path))
    header, *others = sorted(naming, key=lambda row: (row.line, -len(row.cells)))
    for row in others:
        if row.line > header.line and _is_title(header, row, tops[row.delimiter], wanted):
            header = row
            break

    # A cell that says "question", under a header of unknown names, does not start the table.
    if wanted is None and header.filled > 1:
        lines = text.split("\n", header.line)
        for row in tops[header.delimiter]:
            as_wide = row.line < header.line and row.filled >= header.filled
            if as_wide and not _PROSE.search(lines[row.line - 1]):
                raise missing_column(row.cells, wanted, f"{path}, line {row.line}")
    return header


def _body(text: str, header: Row, path: Path) -> list[Row]:
    # In a file of one column, a comma is just a comma.
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    try:
        return counted(_rows(text, delimiter, header.last_line, strict=True), path)
    except csv.Error as error:
        # TSV often has no quoting at all. Then every line is a whole row.
        tabbed = delimiter == "\t" or path.suffix.lower() in (".tsv", ".tab")
        if tabbed and not _ESCAPED_QUOTE.search(text):
            rows = counted(_rows(text, delimiter, header.last_line, quoted=False), path)
            if all(len(row.cells) == len(header.cells) for row in rows):
                return rows
        raise LowrollError(
            f"{path}, line {error}: a quoted cell does not end where it should. Quote the whole "
            'cell, and write a quote inside it as "".'
        ) from error


def read_table(text: str, wanted: str | None, path: Path) -> Table:
    usual_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        header = _find_header(text, wanted, path)
        rows = [row for row in _body(text, header, path) if row.cells != header.cells]
    finally:
        csv.field_size_limit(usual_limit)

    names = header.cells
    at_header = f"{path}, line {header.line}"
    prompt_column = require_column(names, wanted, at_header)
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

    return Table(
        path=path,
        places=[f"{path}, line {row.line}" for row in rows],
        prompts=read(prompt_column),
        prompt_column=prompt_column,
        headers=tuple(dict.fromkeys(filter(None, names))),
        read=read,
        is_text=True,
    )
