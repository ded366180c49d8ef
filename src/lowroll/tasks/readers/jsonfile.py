"""Reading a JSON or JSON Lines file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lowroll.errors import LowrollError
from lowroll.tasks.readers import limits
from lowroll.tasks.readers.cells import Cell, is_blank, is_chat
from lowroll.tasks.readers.columns import fields_of, find_column, require_column
from lowroll.tasks.readers.limits import counted
from lowroll.tasks.readers.table import ABSENT, Table

_START_OF_VALUE = re.compile(r"[^\s,]")
_BLOCK = re.compile(r'(?s).{1,16777216}[\\"]*')  # never ends within an escape
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise KeyError(key)
    return fields


def _check_rows(text: str, path: Path) -> None:
    """Refuse too many rows from the punctuation alone. As objects they would fill the memory."""
    if text.count(",") + text.count("{") + text.count("[") < limits.MAX_ROWS:
        return
    punctuation = bytearray()
    for block in _BLOCK.finditer(text):
        unescaped = block[0].encode().replace(b"\\\\", b"").replace(b'\\"', b"")
        punctuation += unescaped.translate(None, _NOT_PUNCTUATION)
    marks = np.frombuffer(punctuation, np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int8)
    limits.check_count(int(np.count_nonzero(opens & (depths == 1))), path)
    # At its own depth, a list or an object is an opening bracket and a run of commas.
    counted_marks = opens | (marks == ord(","))
    for depth in range(1, min(int(depths.max(initial=0)), limits.MAX_NESTING) + 1):
        if b"," * limits.MAX_ROWS in marks[counted_marks & (depths == depth)].tobytes():
            limits.check_count(limits.MAX_ROWS + 1, path)


def values(text: str, path: Path) -> Iterator[Cell]:
    """One document, or many: on a line each or not."""
    _check_rows(text, path)
    decoder, end, line = json.JSONDecoder(strict=False, object_pairs_hook=_object), 0, 1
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
        except KeyError as error:
            raise LowrollError(
                f"{where}: an object has two values for {error}; keep one."
            ) from None
        except (RecursionError, ValueError) as error:
            raise LowrollError(
                f"{where}: a value is nested too deeply, or is too long a number."
            ) from error
        yield where, value
        line += text.count("\n", start, end)


def _items(value: Any) -> list[Any] | None:
    """The entries of a list that is not one chat, or of a column as pandas writes it."""
    if isinstance(value, dict) and value and all(map(str.isdigit, value)):
        return list(value.values())
    return value if isinstance(value, list) and value and not is_chat(value) else None


def _nested_records(document: dict[str, Any], wanted: str | None, where: str) -> list[Any] | None:
    """Find the records in `{"data": [...]}`. There are none in a lone record, or in columns."""
    lists = {key: items for key, value in document.items() if (items := _items(value))}
    tables = [
        key
        for key, items in lists.items()
        if isinstance(items[0], dict) and find_column(items[0], wanted) is not None
    ]
    if len(tables) == 1 and find_column(document, wanted) in (None, tables[0]):
        return _with_outer_columns(lists[tables[0]], document)
    if len(document) == len(lists) == 1 and find_column(document, wanted) is None:
        return next(iter(lists.values()))
    key = require_column(document, wanted, where)
    if wanted is None and tables and key not in lists:
        raise LowrollError(
            f"{where}: either {key!r} or {tables[0]!r} may hold the prompts. "
            "Name one with --column."
        )
    return None


def _columns(document: dict[str, Any], rows: int) -> dict[str, list[Any]]:
    """Find the columns in an object. One set of tools or template variables is every row's."""
    columns = {key: items for key, value in document.items() if (items := _items(value))}
    if isinstance(columns.get("tools", [None])[0], dict):
        columns["tools"] = [document["tools"]] * rows
    if isinstance(variables := document.get("chat_template_kwargs"), dict):
        columns.setdefault("chat_template_kwargs", [variables] * rows)
    return columns


def _with_outer_columns(records: list[Any], document: dict[str, Any]) -> list[Any]:
    """Add to each record what stands beside their list, as in `{"data": ..., "answer": ...}`."""
    for key, cells in _columns(document, len(records)).items():
        if len(cells) == len(records) and cells[0] is not records[0]:
            for record, cell in zip(records, cells, strict=True):
                if isinstance(record, dict) and find_column([key], None) is None:
                    record.setdefault(key, cell)
    return records


def _of_columns(document: dict[str, Any], prompt_column: str, path: Path) -> Table:
    """Read an object whose values are the columns, as lists or as pandas writes them."""
    prompts = _items(document[prompt_column]) or []
    kept = [index for index, prompt in enumerate(prompts) if not is_blank(prompt)]
    columns = _columns(document, len(prompts))

    def read(header: str) -> list[Any]:
        if len(cells := columns[header]) != len(prompts):
            raise LowrollError(
                f"{path} has {len(prompts):,} prompts, and {len(cells):,} values of {header!r}."
            )
        return [cells[index] for index in kept]

    return Table(
        path=path,
        places=[f"{path}, item {index + 1}" for index in kept],
        prompts=read(prompt_column),
        prompt_column=prompt_column,
        headers=tuple(columns),
        read=read,
    )


def _cell(record: dict[str, Any], header: str) -> Any:
    if header in record:
        return record[header]
    return next((cell for key, cell in record.items() if key.lower() == header.lower()), ABSENT)


def _of_records(records: list[Cell], wanted: str | None, path: Path) -> Table:
    places, prompts, objects = [], [], list[dict[str, Any]]()
    prompt_column = None
    for where, record in records:
        if all(map(is_blank, record.values() if isinstance(record, dict) else [record])):
            continue
        if isinstance(record, dict):
            # The first record settles the column, so that a gap in a later one is an error.
            prompt_column = require_column(record, prompt_column or wanted, where)
        elif name := prompt_column or wanted:
            raise LowrollError(f"{where}: this is not an object, so it has no column {name!r}.")
        places.append(where)
        prompts.append(record if prompt_column is None else record[prompt_column])
        objects.append(record if isinstance(record, dict) else {})
    return Table(
        path=path,
        places=places,
        prompts=prompts,
        prompt_column=prompt_column,
        headers=tuple(dict.fromkeys(key for record in objects for key in record)),
        read=lambda header: [_cell(record, header) for record in objects],
    )


def read_table(text: str, wanted: str | None, path: Path) -> Table:
    records = counted(values(text, path), path)
    if len(records) != 1:
        return _of_records(records, wanted, path)
    where, document = records[0]
    items = [] if document in ([], {}) else _items(document)
    if items is None and isinstance(document, dict):
        items = _nested_records(document, wanted, where)
        if items is None:
            key = require_column(document, wanted, where)
            items = _items(document[key])
            if items and (not isinstance(items[0], dict) or fields_of(wanted or key, key)):
                return _of_columns(document, key, path)
            wanted = None if items else wanted  # it named the list of records
    if items is not None:
        records = [(f"{path}, item {number}", item) for number, item in enumerate(items, start=1)]
    return _of_records(records, wanted, path)
