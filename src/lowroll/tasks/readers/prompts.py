"""Reading a prompt file: text, JSON, JSON Lines, CSV, TSV or Parquet."""

import hashlib
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lowroll.chat import NO_OPTIONS, ChatOptions
from lowroll.errors import LowrollError
from lowroll.tasks.readers import csvfile, jsonfile, parquetfile, textfile
from lowroll.tasks.readers.cells import TextOrChat, drop_final_answer, drop_nulls, parse_prompt
from lowroll.tasks.readers.columns import nested_keys
from lowroll.tasks.readers.limits import collect_rows, read_bytes
from lowroll.tasks.readers.table import Table

_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')


@dataclass(frozen=True, slots=True)
class Row:
    """A prompt, the options for its chat template, and its location if it came from a file."""

    prompt: TextOrChat
    chat: ChatOptions = NO_OPTIONS
    where: str | None = None


def read_rows(path: Path, column: str | None = None, chat: ChatOptions = NO_OPTIONS) -> list[Row]:
    """Read every prompt of a file. docs/prompts.md gives the layouts."""
    return parse_rows(read_table(path, column), chat)


def read_table(path: Path, column: str | None = None) -> Table:
    """Read a file whose prompts are in `column`, or else in one with a usual name."""
    data = read_bytes(path, "prompt file")
    table = replace(_parse_table(data, column, path), digest=hashlib.sha256(data).hexdigest())
    if not table.locations:
        raise LowrollError(f"{path} holds no prompts.")
    if column and table.prompt_column and nested_keys(column, table.prompt_column):
        return replace(table, prompts=table.raw_column(column), prompt_column=column)
    return table


def _parse_table(data: bytes, column: str | None, path: Path) -> Table:
    """Parse a file with the reader that its ending calls for, or else its content."""
    suffix = path.suffix.lower()
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return parquetfile.parse_table(data, column, path)
    text = textfile.decode(data, path)
    if not text or text.isspace():
        return Table(path, [], [])
    if suffix in (".csv", ".tsv", ".tab"):
        return csvfile.parse_table(text, column, path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return jsonfile.parse_table(text, column, path)
    if _STARTS_AS_JSON.match(text):
        if suffix != ".txt" or column is not None:
            return jsonfile.parse_table(text, column, path)
        warnings.warn(
            f"{path} starts like JSON, but each line is read as a prompt. If it is JSON, "
            "rename it to end in .json.",
            stacklevel=1,
        )
    elif column is not None or csvfile.starts_with_header(text):
        return csvfile.parse_table(text, column, path)
    stripped = (line[0].strip() for line in re.finditer(r"(?m)^.*", text))
    lines = collect_rows(((number, line) for number, line in enumerate(stripped, 1) if line), path)
    locations = [f"{path}, line {number}" for number, _ in lines]
    return Table(path, locations, [line for _, line in lines])


def parse_rows(table: Table, chat: ChatOptions = NO_OPTIONS) -> list[Row]:
    """Check a table's prompts. A row's own tools and template variables override `chat`."""
    tools = _chat_column(table, "tools")
    variables = _chat_column(table, "chat_template_kwargs")
    rows = []
    answered = []
    for index, where in enumerate(table.locations):
        prompt = parse_prompt(table.prompts[index], where, table.is_padded)
        if not chat.continue_final_message and (shorter := drop_final_answer(prompt)) is not prompt:
            prompt = shorter
            answered.append(where)
        rows.append(Row(prompt, _override(chat, tools[index], variables[index], where), where))
    if answered:
        others = f", and of {len(answered) - 1:,} more" if len(answered) > 1 else ""
        warnings.warn(
            f"{answered[0]}: the assistant's message at the end of this chat{others} is taken for "
            "a fine-tuning file's answer, and dropped. To have the model continue it, set "
            "continue_final_message.",
            stacklevel=1,
        )
    return rows


def _chat_column(table: Table, name: str) -> list[Any]:
    """Read the column `tools` or `chat_template_kwargs`, unless it only shares the name."""
    objects = values = table.column(name) if table.has(name) else []
    if name == "tools":
        objects = [value[0] for value in values if value and isinstance(value, list)]
    if any(isinstance(each, dict) for each in objects):
        return drop_nulls(values) if table.is_padded else values
    if any(values):
        kind = "lists of JSON objects" if name == "tools" else "JSON objects"
        warnings.warn(
            f"{table.path}: the column {name!r} holds no {kind}, so the chat template is not "
            "given it.",
            stacklevel=1,
        )
    return [None] * len(table.locations)


def _override(chat: ChatOptions, tools: Any, variables: Any, where: str) -> ChatOptions:
    """Lay a row's tools and template variables over those for the whole file."""
    if not (tools or variables):
        return chat
    try:
        own = ChatOptions(tools=tools or None, chat_template_kwargs=variables or None)
    except LowrollError as error:
        raise LowrollError(f"{where}: {error}") from None
    variables = {**(chat.chat_template_kwargs or {}), **(own.chat_template_kwargs or {})}
    return replace(chat, tools=own.tools or chat.tools, chat_template_kwargs=variables or None)
