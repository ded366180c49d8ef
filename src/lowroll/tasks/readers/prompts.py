"""Reading a prompt file: text, JSON, JSON Lines, CSV, TSV or Parquet."""

import hashlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lowroll.chat import NO_OPTIONS, ChatOptions
from lowroll.errors import LowrollError
from lowroll.tasks.readers import delimited, jsonfile, parquetfile, textfile
from lowroll.tasks.readers.cells import TextOrChat, as_prompt, without_answer, without_nulls
from lowroll.tasks.readers.columns import fields_of
from lowroll.tasks.readers.limits import check_size, counted
from lowroll.tasks.readers.table import Table

__all__ = ["Row", "TextOrChat", "read_prompts", "read_rows", "read_table", "rows_of"]

_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')


@dataclass(frozen=True, slots=True)
class Row:
    """A prompt, what its chat template is told, and where it stands if it came from a file."""

    prompt: TextOrChat
    chat: ChatOptions = NO_OPTIONS
    where: str | None = None


def read_rows(path: Path, column: str | None = None, chat: ChatOptions = NO_OPTIONS) -> list[Row]:
    """Read every prompt of a file. docs/prompts.md gives the layouts."""
    return rows_of(read_table(path, column), chat)


def read_prompts(path: Path, column: str | None = None) -> list[TextOrChat]:
    """Read the prompts alone, as text or as chat messages."""
    return [row.prompt for row in read_rows(path, column)]


def read_table(path: Path, column: str | None = None) -> Table:
    """Read a file whose prompts are in `column`, or else in one with a usual name."""
    data = read_bytes(path, "prompt file")
    table = replace(_parsed(data, column, path), digest=hashlib.sha256(data).hexdigest())
    if not table.places:
        raise LowrollError(f"{path} holds no prompts.")
    if column and table.prompt_column and fields_of(column, table.prompt_column):
        return replace(table, prompts=table.cells(column), prompt_column=column)
    return table


def rows_of(table: Table, chat: ChatOptions = NO_OPTIONS) -> list[Row]:
    """Check a table's prompts. A row's own tools and template variables overrule `chat`."""
    rows, answered = [], []
    own = (_options(table, name) for name in ("tools", "chat_template_kwargs"))
    for where, cell, tools, variables in zip(table.places, table.prompts, *own, strict=True):
        prompt = as_prompt(cell, where, table.pads)
        if not chat.continue_final_message and (asked := without_answer(prompt)) is not prompt:
            prompt = asked
            answered.append(where)
        rows.append(Row(prompt, _overruled(chat, tools, variables, where), where))
    if answered:
        others = f", and of {len(answered) - 1:,} more" if answered[1:] else ""
        warnings.warn(
            f"{answered[0]}: the assistant's message at the end of this chat{others} is taken for "
            "a fine-tuning file's answer, and dropped. To have the model continue it, set "
            "continue_final_message.",
            stacklevel=1,
        )
    return rows


def _options(table: Table, name: str) -> list[Any]:
    """Read the column `tools` or `chat_template_kwargs`, unless it only shares the name."""
    values = table.column(name) if table.has(name) else []
    if name == "tools":
        objects = [value[0] for value in values if value and isinstance(value, list)]
    else:
        objects = values
    if any(isinstance(each, dict) for each in objects):
        return without_nulls(values) if table.pads else values
    if any(values):
        kind = "lists of JSON objects" if name == "tools" else "JSON objects"
        warnings.warn(
            f"{table.path}: the column {name!r} holds no {kind}, so the chat template is not "
            "given it.",
            stacklevel=1,
        )
    return [None] * len(table.places)


def _overruled(chat: ChatOptions, tools: Any, variables: Any, where: str) -> ChatOptions:
    if not (tools or variables):
        return chat
    try:
        own = ChatOptions(tools=tools or None, chat_template_kwargs=variables or None)
    except LowrollError as error:
        raise LowrollError(f"{where}: {error}") from None
    variables = {**(chat.chat_template_kwargs or {}), **(own.chat_template_kwargs or {})}
    return replace(chat, tools=own.tools or chat.tools, chat_template_kwargs=variables or None)


def read_bytes(path: Path, kind: str = "file") -> bytes:
    try:
        return b"".join(_blocks(path))
    except OSError as error:
        raise LowrollError(f"Cannot read the {kind} {path}: {error.strerror}.") from error


def _blocks(path: Path) -> Iterator[bytes]:
    check_size(path.stat().st_size, path)
    size = 0  # A pipe does not tell its size beforehand.
    with path.open("rb") as file:
        while block := file.read(2**24):
            size += len(block)
            check_size(size, path)
            yield block


def _parsed(data: bytes, column: str | None, path: Path) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return parquetfile.read_table(data, column, path)
    if not (text := textfile.decode(data, path)) or text.isspace():
        return Table(path=path, places=[], prompts=[])
    if suffix in (".csv", ".tsv", ".tab"):
        return delimited.read_table(text, column, path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return jsonfile.read_table(text, column, path)
    if _STARTS_AS_JSON.match(text):
        if suffix != ".txt" or column is not None:
            return jsonfile.read_table(text, column, path)
        warnings.warn(
            f"{path} starts like JSON, but each line is read as a prompt. If it is JSON, "
            "rename it to end in .json.",
            stacklevel=1,
        )
    elif column is not None or delimited.starts_with_header(text):
        return delimited.read_table(text, column, path)
    numbered = enumerate((line[0].strip() for line in re.finditer(r"(?m)^.*", text)), start=1)
    lines = counted((pair for pair in numbered if pair[1]), path)
    places = [f"{path}, line {number}" for number, _ in lines]
    return Table(path=path, places=places, prompts=[line for _, line in lines])
