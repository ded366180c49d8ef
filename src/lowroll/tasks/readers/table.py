"""A prompt file as a table: its prompts, and the other columns, each read when it is asked for."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError
from lowroll.tasks.readers import literals
from lowroll.tasks.readers.cells import is_blank
from lowroll.tasks.readers.columns import find_column, missing_column_error, nested_keys, normalize
from lowroll.tasks.readers.limits import check_nesting

ABSENT: Any = object()
"""The cell of a record that lacks the column's key."""

# A spreadsheet cannot say whether 42 is a number, and rewards compare these with text.
_TEXT_COLUMNS = ("answer", "ground_truth", "solution")
# Any kind of file may hold these as JSON in a string.
_JSON_COLUMNS = ("tools", "chat_template_kwargs", "reward_model", "extra_info")
# As with the column of prompts, the case of these does not matter.
_USUAL_COLUMNS = (*_TEXT_COLUMNS, *_JSON_COLUMNS, "data_source")
_STARTS_AS_CONTAINER = re.compile(r"""\s*(\[\s*[\]{"']|\{\s*[}"'])""")


@dataclass(frozen=True)
class Table:
    """The rows of a file that are not blank.

    Attributes:
        path: the file.
        locations: where each row stands, such as `train.csv, line 7`.
        prompts: each row's cell in the column of prompts.
        prompt_column: that column's name, if it has one.
        headers: the names of the columns, as the file has them.
        read: gives the cells under a header, as they are stored.
        is_text: whether every cell is stored as text, as in CSV.
        is_padded: whether every object in a column has every key, with None for those it lacked.
        digest: a hash of the file's bytes.
    """

    path: Path
    locations: list[str]
    prompts: list[Any]
    prompt_column: str | None = None
    headers: tuple[str, ...] = ()
    read: Callable[[str], list[Any]] = lambda header: []
    is_text: bool = False
    is_padded: bool = False
    digest: str = ""

    @property
    def column_names(self) -> list[str]:
        """The columns beside the prompts. Flattened headers, `a.b` and `a.c`, count as `a`.

        Those with a usual name, such as `Answer`, are listed in lower case too.
        """
        others = (header for header in self.headers if header != self.prompt_column)
        names = [name for header in others if (name := header.partition(".")[0])]
        names += [name.lower() for name in names if name.lower() in _USUAL_COLUMNS]
        return list(dict.fromkeys(names))

    def has(self, name: str) -> bool:
        return any(value is not ABSENT for value in self._lookup(name, parse=False))

    def column(self, name: str) -> list[Any]:
        """Read a column, or a key inside one such as `reward_model.ground_truth`.

        Values that are stored as text are parsed, and a row that lacks the key has None.
        """
        return [None if value is ABSENT else value for value in self._require(name, parse=True)]

    def raw_column(self, name: str) -> list[Any]:
        """Read a column that every row must have. Text stays text, whatever it looks like."""
        values = self._require(name, parse=False)
        for value, where in zip(values, self.locations, strict=True):
            if value is ABSENT:
                raise LowrollError(f"{where}: no column is named {name!r}.")
        return values

    def _require(self, name: str, parse: bool) -> list[Any]:
        """Read a column that some row must have, within the limit on nesting."""
        values = self._lookup(name, parse)
        if all(value is ABSENT for value in values):
            raise missing_column_error(self._known_names(name), name, str(self.path))
        for value, where in zip(values, self.locations, strict=True):
            check_nesting(value, where, f"the column {name!r}")
        return values

    def _known_names(self, wanted: str) -> list[str]:
        """List the headers, and the keys in those columns that could hold what was wanted."""
        names = list(self.headers)
        for header in self.headers:
            if header in _JSON_COLUMNS or wanted.startswith(f"{header}."):
                objects = (cell for cell in self._parse_cells(header) if isinstance(cell, dict))
                names += [f"{header}.{key}" for key in next(objects, ())]
        return names

    def _lookup(self, name: str, parse: bool) -> list[Any]:
        """Read a header's cells, a key inside them, or the flattened headers that `name` begins."""
        if (header := find_column(self.headers, name)) is not None:
            keys = nested_keys(name, header)
            cells = self._parse_cells(header) if parse or keys else self.read(header)
            for key in keys:
                cells = [c.get(key, ABSENT) if isinstance(c, Mapping) else ABSENT for c in cells]
            return cells
        flattened = {
            header[len(name) + 1 :]: self._parse_cells(header)
            for header in self.headers
            if header.lower().startswith(f"{name.lower()}.")
        }
        rows = zip(*flattened.values(), strict=True)
        return [_unflatten(zip(flattened, row, strict=True)) for row in rows]

    def _parse_cells(self, header: str) -> list[Any]:
        """Read a header's cells, parsing the values that are stored as text."""
        cells = self.read(header)
        if normalize(header) in _JSON_COLUMNS:
            located = zip(cells, self.locations, strict=True)
            return [_parse_json_cell(cell, f"{where}: {header}") for cell, where in located]
        if not self.is_text:
            return cells
        if header.rpartition(".")[2].casefold() in _TEXT_COLUMNS:
            return [cell or None for cell in cells]
        return literals.infer_column_type(cells, f"{self.path}: the column {header!r}")


def _parse_json_cell(cell: Any, what: str) -> Any:
    """Parse a cell that holds a list or an object as a string. Any other stays as it is."""
    if not (isinstance(cell, str) and _STARTS_AS_CONTAINER.match(cell)):
        return None if is_blank(cell) else cell
    try:
        return literals.parse(cell)
    except ValueError:
        raise LowrollError(
            f"{what} starts as a list or an object but is not a whole one. Write it as JSON."
        ) from None


def _unflatten(flattened: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Turn the pairs `a.b`, 1 and `a.c`, 2 into `{"a": {"b": 1, "c": 2}}`."""
    result: dict[str, Any] = {}
    for name, value in flattened:
        *parents, key = name.split(".")
        inner = result
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        if value is not ABSENT:
            inner.setdefault(key, value)
    return result
