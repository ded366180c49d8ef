"""Problems: prompts, with the columns that their reward takes."""

import hashlib
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lowroll.chat import ChatOptions
from lowroll.engine.text import PromptTooLong
from lowroll.errors import LowrollError
from lowroll.rewards.binding import ANSWER
from lowroll.rewards.forms import RewardInput
from lowroll.rewards.scoring import RewardColumns
from lowroll.tasks.encoding import PromptEncoder
from lowroll.tasks.readers.prompts import Row, parse_rows, read_table

ColumnReaders = dict[str, Callable[[], list[Any]]]

_GROUND_TRUTH = "reward_model.ground_truth"


class TakesColumns(Protocol):
    """A reward, or anything else that is given some of each row's values."""

    def bind(self, columns: Collection[str], answer_column: str | None) -> RewardColumns:
        """Say which of a task's columns it takes, or refuse."""


@dataclass(frozen=True, slots=True)
class Problem:
    """A row, the values that its reward is given, and its token ids once it is encoded."""

    row: Row
    values: Mapping[str, Any]
    ids: list[int] = field(default_factory=list)

    @property
    def data_source(self) -> str | None:
        source = self.values.get("data_source")
        return None if source is None else str(source)

    def reward_input(self, text: str, token_ids: list[int]) -> RewardInput:
        """Pair this problem with one completion, for the reward to score."""
        return RewardInput(self.row.prompt, text, token_ids, self.values, self.row.where)


@dataclass(frozen=True)
class Dataset:
    """The rows of one file or of a built-in task.

    Attributes:
        name: the file's, or the task's.
        columns: for each name that a reward may ask for, a function that reads its values.
        digest: a hash that changes when the data does.
    """

    name: str
    rows: list[Row]
    columns: ColumnReaders
    digest: str

    def problems(self, wanted: RewardColumns) -> list[Problem]:
        """Pair each row with the values that the reward takes.

        A column that no reward names may be unreadable, and is then left out with a warning.
        """
        columns = {}
        for name, read in self.columns.items():
            try:
                if name in wanted.required or name in wanted.optional or name == "data_source":
                    columns[name] = read()
            except LowrollError as error:
                if name in wanted.required:
                    raise
                warnings.warn(f"{error} The reward is given None for {name!r}.", stacklevel=1)
        return [
            Problem(row, {name: values[index] for name, values in columns.items()})
            for index, row in enumerate(self.rows)
        ]


def read_dataset(
    path: Path, column: str | None, answer_column: str | None, chat: ChatOptions
) -> Dataset:
    """Read a prompt file, with the columns that lowroll's, verl's and TRL's rewards ask for."""
    table = read_table(path, column)
    columns: ColumnReaders = {name: partial(table.column, name) for name in table.column_names}
    if table.prompt_column and table.prompt_column != "prompt":
        columns[table.prompt_column] = table.prompts.copy
    if answer_column:
        answers = table.raw_column(answer_column)
        # lowroll's form takes the answers as a CSV file would have them, with numbers as text.
        columns[ANSWER] = lambda: [str(a) if isinstance(a, int | float) else a for a in answers]
        columns["ground_truth"] = answers.copy
        columns.setdefault("answer", answers.copy)
    elif table.has(_GROUND_TRUTH):
        columns["ground_truth"] = partial(table.column, _GROUND_TRUTH)
    return Dataset(str(path), parse_rows(table, chat), columns, table.digest)


def built_in_dataset(
    name: str, chat: ChatOptions, prompts: list[str], **columns: list[str]
) -> Dataset:
    """Make a built-in task's dataset. Its `answer_column` is `answer`."""
    digest = hashlib.sha256(repr((prompts, columns)).encode()).hexdigest()
    readers: ColumnReaders = {key: values.copy for key, values in columns.items()}
    readers[ANSWER] = readers["answer"]
    return Dataset(name, [Row(prompt, chat) for prompt in prompts], readers, digest)


def bind_problems(
    datasets: Sequence[Dataset], reward: TakesColumns, answer_column: str | None
) -> list[list[Problem]]:
    """Bind the reward, and list each dataset's problems. A column that one lacks is None there."""
    columns = dict.fromkeys(name for each in datasets for name in each.columns)
    wanted = reward.bind(list(columns), answer_column)
    for each in datasets:
        if "ground_truth" in wanted.required and "ground_truth" in columns.keys() - each.columns:
            raise LowrollError(
                f"{each.name} has no column {_GROUND_TRUTH}, which the reward takes."
            )
    return [each.problems(wanted) for each in datasets]


def encode_problems(
    splits: Sequence[Sequence[Problem]], encoder: PromptEncoder, filter_overlong: bool, setting: str
) -> list[list[Problem]]:
    """Tokenize every problem of each split. `setting` is the user's name for `filter_overlong`."""
    total = sum(map(len, splits))
    numbers = itertools.count(1)
    results: list[list[Problem]] = [[] for _ in splits]
    skipped = []
    for split, kept in zip(splits, results, strict=True):
        for problem in split:
            try:
                kept.append(replace(problem, ids=encoder.encode(problem.row, next(numbers), total)))
            except PromptTooLong as error:
                if not filter_overlong:
                    raise LowrollError(f"{error} Or skip such prompts, with {setting}.") from None
                skipped.append(error)
    if any(split and not kept for split, kept in zip(splits, results, strict=True)):
        raise LowrollError(f"No prompt is left once the overlong ones are skipped. {skipped[0]}")
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped):,} of {total:,} prompts as too long. The first: {skipped[0]}",
            stacklevel=1,
        )
    return results
