"""All output of the commands: text, tables, JSON and progress bars.

Results go to standard output and all else to standard error. Text is never read as markup.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TaskProgressColumn,
    TimeElapsedColumn,
)
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PIPE_WIDTH = 160


class _SafeConsole(Console):
    """A console that escapes the control characters of every line, cell and header."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(sanitize(text), **options)


class _DescriptionColumn(ProgressColumn):
    """The label of a bar, as plain text."""

    def render(self, task: Task) -> Text:
        return Text(sanitize(task.description), no_wrap=True)


def _console(*, stderr: bool = False) -> Console:
    console = _SafeConsole(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def sanitize(text: str) -> str:
    """Spell out the control characters in a text, so that it cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def echo(text: str = "") -> None:
    """Print a line of a result on standard output, unwrapped."""
    print(sanitize(text))


def echo_err(text: str) -> None:
    """Print a note, a warning or an error on standard error."""
    print(sanitize(text), file=sys.stderr)


def echo_wrapped(text: str) -> None:
    """Print prose on standard output, wrapped to the terminal's width."""
    _console().print(text)


def echo_json(document: Any) -> None:
    """Print the document that `--json` asks for."""
    print(json.dumps(document, indent=2, allow_nan=False))


def echo_table(rows: Sequence[Sequence[str]], numeric: Sequence[int]) -> None:
    """Print a table whose first row is the header. The columns in `numeric` align to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, title in enumerate(rows[0]):
        table.add_column(title, justify="right" if index in numeric else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*row)
    _console().print(table)


def echo_columns(rows: Sequence[Sequence[str]]) -> None:
    """Print labels and columns of figures, as several tables if one would be too wide."""
    labels, *columns = zip(*rows, strict=True)

    def width(column: Sequence[str]) -> int:
        return 2 + max(cell_len(line) for cell in column for line in sanitize(cell).split("\n"))

    room = _console().width - width(labels)
    tables = [[columns[0]]]
    for column in columns[1:]:
        if sum(map(width, [*tables[-1], column])) > room:
            tables.append([])
        tables[-1].append(column)
    for table in tables:
        echo()
        echo_table(list(zip(labels, *table, strict=True)), numeric=range(1, len(table) + 1))


def progress_bars() -> Progress:
    """Create rich's display of bars on standard error.

    Commands use it through `stage_bars`. Only `lowroll train`, whose stages repeat at every step,
    lays out bars of its own.
    """
    from transformers.utils.logging import set_tqdm_hook

    # transformers' own bars would draw over ours. The Hub's, for downloads, stay.
    set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    return Progress(
        _DescriptionColumn(),
        BarColumn(),
        TaskProgressColumn(text_format="{task.percentage:>3.0f}%", markup=False),
        TimeElapsedColumn(),
        console=_console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
    )


class StageBars:
    """A `lowroll.utils.progress.Progress` that draws one of rich's bars for each stage."""

    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._task: TaskID | None = None
        self.stage: str | None = None

    def begin(self, stage: str, total: int | None = None) -> None:
        self.end()
        self.stage = stage
        self._task = self._bars.add_task(stage, total=total)

    def advance(self, amount: int = 1) -> None:
        assert self._task is not None
        self._bars.advance(self._task, amount)

    def update(self, completed: int, total: int) -> None:
        """Set how far the present stage is, for work that learns its total as it goes."""
        if self._task is not None:
            self._bars.update(self._task, completed=completed, total=total)

    def end(self) -> None:
        """Show the present stage as complete."""
        self.update(1, 1)


@contextmanager
def stage_bars() -> Iterator[StageBars]:
    """Show progress on standard error for as long as the block runs."""
    with progress_bars() as bars:
        stages = StageBars(bars)
        yield stages
        stages.end()
