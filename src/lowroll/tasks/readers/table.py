"""A prompt file as a table: its prompts, and the other columns, each read when it is asked for."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError
from lowroll.tasks.readers import literals
from lowroll.tasks.readers.cells import is_blank
from lowroll.tasks.readers.columns import fields_of, find_column, missing_column
from lowroll.tasks.readers.limits import check_nesting

ABSENT: Any = object()
"""Stands in a column where a record lacks the key."""

# A spreadsheet cannot say whether 42 is a number, and rewards compare these with text.
_ANSWERS = ("answer", "ground_truth", "solution")
# Any kind of file may hold these as JSON in a string.
_STRUCTURED = ("tools", "chat_template_kwargs", "reward_model", "extra_info")
_STARTS_AS_STRUCTURE = re.compile(r"""\s*(\[\s*[\]{"']|\{\s*[}"'])""")
# As with the column of prompts, the case of these does not matter.
_USUAL = (*_ANSWERS, *_STRUCTURED, "data_source")


@dataclass(frozen=True, kw_only=True)
class Table:
    """The rows of a file that are not blank.

    Attributes:
        path: the file.
        places: where each row stands, such as `train.csv, line 7`.
        prompts: each row's cell in the column of prompts.
        prompt_column: that column's name, if it has one.
        headers: the names of the columns, as the file has them.
        read: gives the cells under a header, as they are stored.
        is_text: whether every cell is stored as text, as in CSV.
        pads: whether every object in a column has every key, with None for those that it lacked.
        digest: a hash of the file's bytes.
    """

    path: Path
    places: list[str]
    prompts: list[Any]
    prompt_column: str | None = None
    headers: tuple[str, ...] = ()
    read: Callable[[str], list[Any]] = lambda header: []
    is_text: bool = False
    pads: bool = False
    digest: str = ""

    @property
    def names(self) -> list[str]:
        """The columns beside the prompts. Flattened headers, `a.b` and `a.c`, count as `a`.

        Those with a usual name, such as `Answer`, are listed in lower case too.
        """
        others = (header for header in self.headers if header != self.prompt_column)
        names = list(filter(None, (header.partition(".")[0] for header in others)))
        return list(dict.fromkeys([*names, *(n.lower() for n in names if n.lower() in _USUAL)]))

    def has(self, name: str) -> bool:
        return any(value is not ABSENT for value in self._values(name, typed=False))

    def column(self, name: str) -> list[Any]:
        """Read a column, or a field inside one such as `reward_model.ground_truth`."""
        values = self._required(name, typed=True)
        for value, where in zip(values, self.places, strict=True):
            check_nesting(value, where, f"the column {name!r}")
        return [None if value is ABSENT else value for value in values]

    def cells(self, name: str) -> list[Any]:
        """Read a column that every row must have. Text stays text, whatever it looks like."""
        values = self._required(name, typed=False)
        for value, where in zip(values, self.places, strict=True):
            if value is ABSENT:
                raise LowrollError(f"{where}: no column is named {name!r}.")
            check_nesting(value, where, f"the column {name!r}")
        return values

    def _required(self, name: str, typed: bool) -> list[Any]:
        values = self._values(name, typed)
        if all(value is ABSENT for value in values):
            raise missing_column(self._known_names(name), name, str(self.path))
        return values

    def _known_names(self, wanted: str) -> list[str]:
        """The headers, and the fields of those columns that could hold what was wanted."""
        names = list(self.headers)
        for header in self.headers:
            if header in _STRUCTURED or wanted.startswith(f"{header}."):
                objects = (value for value in self._stored(header, True) if isinstance(value, dict))
                names += [f"{header}.{key}" for key in next(objects, ())]
        return names

    def _values(self, name: str, typed: bool) -> list[Any]:
        if (header := find_column(self.headers, name)) is not None:
            fields = fields_of(name, header)
            cells = self._stored(header, typed or bool(fields))
            return [_field(cell, fields) for cell in cells] if fields else cells
        flattened = {
            header[len(name) + 1 :]: self._stored(header, True)
            for header in self.headers
            if header.lower().startswith(f"{name.lower()}.")
        }
        rows = zip(*flattened.values(), strict=True)
        return [_nested(zip(flattened, row, strict=True)) for row in rows]

    def _stored(self, header: str, typed: bool) -> list[Any]:
        cells = self.read(header)
        if typed and header.strip().casefold() in _STRUCTURED:
            pairs = zip(cells, self.places, strict=True)
            return [_structure(cell, f"{where}: {header}") for cell, where in pairs]
        if typed and self.is_text:
            if header.rpartition(".")[2].casefold() in _ANSWERS:
                return [cell or None for cell in cells]
            return literals.typed(cells, f"{self.path}: the column {header!r}")
        return cells


def _structure(cell: Any, what: str) -> Any:
    if is_blank(cell):
        return None
    if not (isinstance(cell, str) and _STARTS_AS_STRUCTURE.match(cell)):
        return cell
    try:
        return literals.parse(cell)
    except ValueError:
        raise LowrollError(
            f"{what} starts as a list or an object but is not a whole one. Write it as JSON."
        ) from None


def _field(value: Any, fields: list[str]) -> Any:
    for field in fields:
        value = value.get(field, ABSENT) if isinstance(value, Mapping) else ABSENT
    return value


def _nested(flattened: Iterable[tuple[str, Any]]) -> dict[str, Any]:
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
