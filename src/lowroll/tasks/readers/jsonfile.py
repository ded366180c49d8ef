"""Reading a JSON or JSON Lines file."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lowroll.chat import is_chat
from lowroll.errors import LowrollError
from lowroll.tasks.readers import limits
from lowroll.tasks.readers.cells import is_blank
from lowroll.tasks.readers.columns import (
    find_column,
    missing_column_error,
    nested_keys,
    require_column,
)
from lowroll.tasks.readers.table import ABSENT, Table
from lowroll.utils.documents import ConflictingKey, refuse_conflicts

Located = tuple[str, Any]
"""A value's location in its file, and the value."""

_START_OF_VALUE = re.compile(r"[^\s,]")
_BLOCK = re.compile(r'(?s).{1,16777216}[\\"]*')  # A block never ends within an escape.
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))


def iter_values(text: str, path: Path) -> Iterator[Located]:
    """Yield a file's top-level values: one document or many, whether on a line each or not."""
    _check_row_count(text, path)
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=refuse_conflicts)
    end = 0
    line = 1
    while found := _START_OF_VALUE.search(text, end):
        start = found.start()
        line += text.count("\n", end, start)
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LowrollError(
                f"{where}: the value that starts here is not JSON. {error.msg.removesuffix(' at')} "
                f"at line {error.lineno}, column {error.colno}. Look for a missing quote or "
                "bracket, a comment, or a comma after the last item."
            ) from error
        except ConflictingKey as error:
            (key,) = error.args
            raise LowrollError(
                f"{where}: an object has two values for {key!r}; keep one."
            ) from None
        except (RecursionError, ValueError) as error:
            raise LowrollError(
                f"{where}: a value is nested too deeply, or is too long a number."
            ) from error
        yield where, value
        line += text.count("\n", start, end)


def locate_items(items: Iterable[Any], path: Path) -> list[Located]:
    """Give each item of a file's one list its location."""
    return [(f"{path}, item {number}", item) for number, item in enumerate(items, start=1)]


def _check_row_count(text: str, path: Path) -> None:
    """Refuse too many rows from the punctuation alone. As objects they would fill the memory."""
    if text.count(",") + text.count("{") + text.count("[") < limits.MAX_ROWS:
        return
    punctuation = bytearray()
    for block in _BLOCK.finditer(text):
        unescaped = block[0].encode().replace(b"\\\\", b"").replace(b'\\"', b"")
        punctuation += unescaped.translate(None, _NOT_PUNCTUATION)
    marks = np.frombuffer(punctuation, np.uint8)
    # A mark after an odd number of quotes is inside a string.
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int8)
    limits.check_row_count(int(np.count_nonzero(opens & (depths == 1))), path)
    # At its own depth, a list or an object is an opening bracket and a run of commas.
    starts_item = opens | (marks == ord(","))
    for depth in range(1, min(int(depths.max(initial=0)), limits.MAX_NESTING) + 1):
        if b"," * limits.MAX_ROWS in marks[starts_item & (depths == depth)].tobytes():
            limits.check_row_count(limits.MAX_ROWS + 1, path)


def parse_table(text: str, wanted: str | None, path: Path) -> Table:
    """Parse JSON Lines, a list of records, an object around such a list, or one of columns."""
    records = limits.collect_rows(iter_values(text, path), path)
    if len(records) != 1:
        return _table_from_records(records, wanted, path)
    where, document = records[0]
    items = [] if document in ([], {}) else _as_list(document)
    if items is None and isinstance(document, dict):
        items = _find_nested_records(document, wanted, where)
        if items is None:
            key = require_column(document, wanted, where)
            items = _as_list(document[key])
            if items and (not isinstance(items[0], dict) or nested_keys(wanted or key, key)):
                return _table_from_columns(document, key, path)
            if items:
                wanted = None  # It named the list of records, and not a column of theirs.
    if items is not None:
        records = locate_items(items, path)
    return _table_from_records(records, wanted, path)


def _as_list(value: Any) -> list[Any] | None:
    """Return the items of a list that is not one chat, or of a column as pandas writes it."""
    if isinstance(value, dict) and value and all(map(str.isdigit, value)):
        return list(value.values())
    return value if isinstance(value, list) and value and not is_chat(value, strict=True) else None


def _lists_in(document: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: items for key, value in document.items() if (items := _as_list(value))}


def _find_nested_records(
    document: dict[str, Any], wanted: str | None, where: str
) -> list[Any] | None:
    """Find the records in `{"data": [...]}`. There are none in a lone record, or in columns."""
    lists = _lists_in(document)
    tables = [
        key
        for key, items in lists.items()
        if isinstance(items[0], dict) and find_column(items[0], wanted) is not None
    ]
    if len(tables) == 1 and find_column(document, wanted) in (None, tables[0]):
        return _add_outer_columns(lists[tables[0]], document)
    if len(document) == len(lists) == 1 and find_column(document, wanted) is None:
        return next(iter(lists.values()))
    key = require_column(document, wanted, where)
    if wanted is None and tables and key not in lists:
        raise LowrollError(
            f"{where}: either {key!r} or {tables[0]!r} may hold the prompts. "
            "Name one with --column."
        )
    return None


def _find_columns(document: dict[str, Any], num_rows: int) -> dict[str, list[Any]]:
    """Find the columns in an object. One set of tools or template variables is every row's."""
    columns = _lists_in(document)
    if "tools" in columns and isinstance(columns["tools"][0], dict):
        columns["tools"] = [document["tools"]] * num_rows
    if isinstance(variables := document.get("chat_template_kwargs"), dict):
        columns.setdefault("chat_template_kwargs", [variables] * num_rows)
    return columns


def _add_outer_columns(records: list[Any], document: dict[str, Any]) -> list[Any]:
    """Add to each record what stands beside their list, as in `{"data": ..., "answer": ...}`."""
    for key, cells in _find_columns(document, len(records)).items():
        if len(cells) == len(records) and cells[0] is not records[0]:
            for record, cell in zip(records, cells, strict=True):
                if isinstance(record, dict) and find_column([key], None) is None:
                    record.setdefault(key, cell)
    return records


def _table_from_columns(document: dict[str, Any], prompt_column: str, path: Path) -> Table:
    """Make a table of an object whose values are the columns, as lists or in pandas' layout."""
    prompts = _as_list(document[prompt_column]) or []
    kept = [index for index, prompt in enumerate(prompts) if not is_blank(prompt)]
    columns = _find_columns(document, len(prompts))

    def read(header: str) -> list[Any]:
        if len(cells := columns[header]) != len(prompts):
            raise LowrollError(
                f"{path} has {len(prompts):,} prompts, and {len(cells):,} values of {header!r}."
            )
        return [cells[index] for index in kept]

    locations = [f"{path}, item {index + 1}" for index in kept]
    return Table(path, locations, read(prompt_column), prompt_column, tuple(columns), read)


def _table_from_records(records: list[Located], wanted: str | None, path: Path) -> Table:
    """Make a table with a row for each record: an object, a string or a list of messages."""
    locations = []
    prompts = []
    objects: list[dict[str, Any]] = []
    prompt_column = None
    for where, record in records:
        if all(map(is_blank, record.values() if isinstance(record, dict) else [record])):
            continue
        if isinstance(record, dict):
            # The first record settles the column, so that a gap in a later one is an error.
            prompt_column = require_column(record, prompt_column or wanted, where)
        elif name := prompt_column or wanted:
            raise LowrollError(f"{where}: this is not an object, so it has no column {name!r}.")
        locations.append(where)
        prompts.append(record[prompt_column] if isinstance(record, dict) else record)
        objects.append(record if isinstance(record, dict) else {})

    def read(header: str) -> list[Any]:
        return [_get_ignoring_case(record, header) for record in objects]

    headers = tuple(dict.fromkeys(key for record in objects for key in record))
    # A lone key of any name passes for the prompts, unless other records show that it is not them.
    if (
        prompt_column
        and not wanted
        and not find_column([prompt_column], None)
        and (usual := find_column(headers, None))
    ):
        raise missing_column_error([prompt_column], usual, locations[0])
    return Table(path, locations, prompts, prompt_column, headers, read)


def _get_ignoring_case(record: dict[str, Any], header: str) -> Any:
    if header in record:
        return record[header]
    return next((cell for key, cell in record.items() if key.lower() == header.lower()), ABSENT)
