"""Reading a prompt file: text, JSON, JSON Lines, CSV, TSV or Parquet."""

import ast
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, gist
from lowroll.tasks import delimited, textfile
from lowroll.tasks.columns import find_column, require_column

TextOrChat = str | list[dict[str, Any]]
Cell = tuple[str, Any]
"""Where a prompt stands in its file, and what stands there."""

MAX_BYTES = 2**30
MAX_PROMPTS = 5_000_000
MAX_NESTING = 32

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')
_STARTS_AS_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_prompts(path: Path, column: str | None = None) -> list[TextOrChat]:
    """Every prompt of a file, as text or as chat messages. docs/audit.md gives the layouts."""
    try:
        with path.open("rb") as file:
            data = b"".join(_blocks(file, path))
    except OSError as error:
        raise LowrollError(f"Cannot read the prompt file {path}: {error.strerror}.") from error

    suffix = path.suffix.lower()
    if data.startswith(b"PAR1") or suffix == ".parquet":
        cells = _from_parquet(data, column, path)
    elif not (text := textfile.decode(data, path)).strip():
        cells = []
    elif suffix in (".csv", ".tsv", ".tab"):
        cells = delimited.read_column(text, column, path)
    elif suffix in _JSON_SUFFIXES or (suffix != ".txt" and _STARTS_AS_JSON.match(text)):
        cells = list(_from_json(text, column, path))
    elif column is not None:
        cells = delimited.read_column(text, column, path)
    else:
        lines = enumerate(text.split("\n"), start=1)
        cells = [(f"{path}, line {n}", line.strip()) for n, line in lines if line.strip()]

    if not cells:
        raise LowrollError(f"{path} holds no prompts.")
    _check_count(len(cells), path)
    return [_prompt(value, where) for where, value in cells]


def _blocks(file: io.BufferedReader, path: Path) -> Iterator[bytes]:
    size = 0
    while block := file.read(2**24):
        size += len(block)
        _check_size(size, path)
        yield block


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise LowrollError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes; split it.")


def _check_count(count: int, path: Path) -> None:
    if count > MAX_PROMPTS:
        raise LowrollError(
            f"{path} holds more than the limit of {MAX_PROMPTS:,} prompts; split it."
        )


def _from_parquet(data: bytes, wanted: str | None, path: Path) -> list[Cell]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise LowrollError(
            "Reading Parquet needs pyarrow: install lowroll's `parquet` extra, or pyarrow itself."
        ) from error
    values, size = [], 0
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        name = require_column(file.schema_arrow.names, wanted, str(path))
        _check_count(file.metadata.num_rows, path)
        for batch in file.iter_batches(batch_size=256, columns=[name]):
            size += batch.nbytes
            _check_size(size, path)
            values += batch.column(0).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise LowrollError(f"{path} is not a whole Parquet file: {gist(error)}") from error
    rows = enumerate(values, start=1)
    return [(f"{path}, row {number}", value) for number, value in rows if value is not None]


def _json_values(text: str, path: Path) -> Iterator[Cell]:
    """One document, or many: on a line each or not."""
    decoder, end, line = json.JSONDecoder(strict=False), 0, 1
    while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LowrollError(f"{path}, line {error.lineno}: not JSON: {error.msg}.") from error
        except (RecursionError, ValueError) as error:
            raise LowrollError(
                f"{path}, line {line}: a value is nested too deeply, or is too long a number."
            ) from error
        yield f"{path}, line {line}", value
        line += text.count("\n", start, end)


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value)
    )


def _unwrapped(document: Any, wanted: str | None) -> Any:
    """The list in `{"prompts": [...]}` or `{"data": [...]}`; any other document as it is."""
    if not isinstance(document, dict):
        return document
    lists = [key for key, value in document.items() if isinstance(value, list)]
    key = find_column(document, wanted) or (lists[0] if len(lists) == 1 else None)
    return document[key] if key in lists else document


def _from_json(text: str, wanted: str | None, path: Path) -> Iterator[Cell]:
    records = list(_json_values(text, path))
    if len(records) == 1:
        items = _unwrapped(records[0][1], wanted)
        if isinstance(items, list) and not _is_chat(items):
            records = [(f"{path}, item {n}", item) for n, item in enumerate(items, start=1)]
    for where, record in records:
        if record in (None, {}):
            continue
        if isinstance(record, dict):
            # The first record settles the column, so that a gap in a later one is an error.
            wanted = require_column(record, wanted, where)
            yield where, record[wanted]
        else:
            yield where, record


def _is_shallow(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in inner)


def _prompt(value: Any, where: str) -> TextOrChat:
    if isinstance(value, str) and _STARTS_AS_CHAT.match(value):
        # A table holds a chat as JSON, or as pandas prints it.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value)
                break
    if _is_chat(value):
        if not _is_shallow(value, MAX_NESTING):
            raise LowrollError(f"{where}: the prompt is nested more than {MAX_NESTING} deep.")
        while value and value[-1]["role"] == "assistant":  # a fine-tuning file's reference answer
            value = value[:-1]
        if any(str(message["content"] or "").strip() for message in value):
            return value
    elif isinstance(value, str):
        if value.strip():
            return value
    elif value is not None:
        raise LowrollError(
            f"{where}: a prompt is text, or a list of messages with a role and content, "
            f"not this {type(value).__name__}."
        )
    raise LowrollError(f"{where}: the prompt is empty.")
