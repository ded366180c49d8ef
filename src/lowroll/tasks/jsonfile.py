"""The prompts' cells in a JSON or JSON Lines file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError
from lowroll.tasks.cells import Cell, is_blank, is_chat
from lowroll.tasks.columns import find_column, require_column
from lowroll.tasks.limits import counted

_START_OF_VALUE = re.compile(r"[^\s,]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise KeyError(key)
    return fields


def values(text: str, path: Path) -> Iterator[Cell]:
    """One document, or many: on a line each or not."""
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


def _unwrapped(
    document: dict[str, Any], wanted: str | None, where: str
) -> tuple[list[Any] | None, str | None]:
    """The list in `{"data": [...]}` and the column still to find; no list for a lone record."""
    lists = {key: items for key, value in document.items() if (items := _items(value))}
    tables = [
        key
        for key, items in lists.items()
        if isinstance(items[0], dict) and find_column(items[0], wanted) is not None
    ]
    if len(tables) == 1 and find_column(document, wanted) in (None, tables[0]):
        return lists[tables[0]], wanted
    if len(document) == len(lists) == 1 and find_column(document, wanted) is None:
        return next(iter(lists.values())), wanted
    key = require_column(document, wanted, where)
    if wanted is None and tables and key not in lists:
        raise LowrollError(
            f"{where}: either {key!r} or {tables[0]!r} may hold the prompts. "
            "Name one with --column."
        )
    return lists.get(key), None if key in lists else wanted


def read_column(text: str, wanted: str | None, path: Path) -> Iterator[Cell]:
    records = counted(values(text, path), path)
    if len(records) == 1:
        where, document = records[0]
        if document in ([], {}):
            return
        items = _items(document)
        if items is None and isinstance(document, dict):
            items, wanted = _unwrapped(document, wanted, where)
        if items is not None:
            numbered = enumerate(counted(items, path), start=1)
            records = [(f"{path}, item {number}", item) for number, item in numbered]
    for where, record in records:
        if all(map(is_blank, record.values() if isinstance(record, dict) else [record])):
            continue
        if isinstance(record, dict):
            # The first record settles the column, so that a gap in a later one is an error.
            wanted = require_column(record, wanted, where)
            yield where, record[wanted]
        elif wanted is None:
            yield where, record
        else:
            raise LowrollError(f"{where}: this is not an object, so it has no column {wanted!r}.")
