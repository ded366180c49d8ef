"""Problems: prompts, with the columns that their reward takes."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lowroll.chat import ChatOptions
from lowroll.engine.text import PromptTooLong
from lowroll.errors import LowrollError
from lowroll.rewards.binding import ANSWER
from lowroll.rewards.forms import Sample
from lowroll.rewards.scoring import Reward, Wanted
from lowroll.tasks.encoding import Encoder
from lowroll.tasks.readers.prompts import Row, read_table, rows_of

Columns = dict[str, Callable[[], list[Any]]]

_GROUND_TRUTH = "reward_model.ground_truth"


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

    def sample(self, text: str, token_ids: list[int]) -> Sample:
        return Sample(self.row.prompt, text, token_ids, self.values, self.row.where)


@dataclass(frozen=True)
class DataSet:
    """The rows of one file or of a built-in task.

    Attributes:
        name: the file's, or the task's.
        columns: for each name that a reward may ask for, a function that reads its values.
        digest: a hash that changes when the data does.
    """

    name: str
    rows: list[Row]
    columns: Columns
    digest: str

    def problems(self, wanted: Wanted) -> list[Problem]:
        """Give the rows with the wanted values. One that no reward names may be unreadable."""
        columns = {}
        for name, read in self.columns.items():
            try:
                if name in wanted.needs or name in wanted.others or name == "data_source":
                    columns[name] = read()
            except LowrollError as error:
                if name in wanted.needs:
                    raise
                warnings.warn(f"{error} The reward is given None for {name!r}.", stacklevel=1)
        return [
            Problem(row, {name: values[index] for name, values in columns.items()})
            for index, row in enumerate(self.rows)
        ]


def read_data_set(
    path: Path, column: str | None, answer_column: str | None, chat: ChatOptions
) -> DataSet:
    table = read_table(path, column)
    columns: Columns = {name: partial(table.column, name) for name in table.names}
    if table.prompt_column and table.prompt_column != "prompt":
        columns[table.prompt_column] = table.prompts.copy
    if answer_column:
        answers = table.cells(answer_column)
        columns[ANSWER] = partial(_numbers_as_text, answers)
        columns["ground_truth"] = answers.copy
        columns.setdefault("answer", answers.copy)
    elif table.has(_GROUND_TRUTH):
        columns["ground_truth"] = partial(table.column, _GROUND_TRUTH)
    return DataSet(str(path), rows_of(table, chat), columns, table.digest)


def _numbers_as_text(answers: list[Any]) -> list[Any]:
    """Give the answers as they would be in a CSV file."""
    return [str(answer) if isinstance(answer, int | float) else answer for answer in answers]


def built_in(name: str, chat: ChatOptions, prompts: list[str], **columns: list[str]) -> DataSet:
    """Make a built-in task's data set. Its `answer_column` is `answer`."""
    digest = hashlib.sha256(repr((prompts, columns)).encode()).hexdigest()
    readers: Columns = {key: values.copy for key, values in columns.items()}
    readers[ANSWER] = readers["answer"]
    return DataSet(name, [Row(prompt, chat) for prompt in prompts], readers, digest)


def problems_of(
    data_sets: Sequence[DataSet], reward: Reward, answer_column: str | None
) -> list[list[Problem]]:
    """Bind the reward, and give each data set's problems. A column that one lacks is None there."""
    columns = dict.fromkeys(name for each in data_sets for name in each.columns)
    wanted = reward.bind(list(columns), answer_column)
    for each in data_sets:
        if "ground_truth" in wanted.needs and "ground_truth" in columns.keys() - each.columns:
            raise LowrollError(
                f"{each.name} has no column {_GROUND_TRUTH}, which the reward takes."
            )
    return [each.problems(wanted) for each in data_sets]


def encoded(
    splits: Sequence[Sequence[Problem]], encoder: Encoder, filter_overlong: bool, setting: str
) -> list[list[Problem]]:
    """Give each problem its ids. `setting` is what the user calls `filter_overlong`."""
    results, skipped = [list[Problem]() for _ in splits], []
    every = [(kept, each) for kept, split in zip(results, splits, strict=True) for each in split]
    for number, (kept, problem) in enumerate(every, start=1):
        try:
            kept.append(replace(problem, ids=encoder.encode(problem.row, number, len(every))))
        except PromptTooLong as error:
            if not filter_overlong:
                raise LowrollError(f"{error} Or skip such prompts, with {setting}.") from None
            skipped.append(error)
    if skipped and not all(kept for kept, split in zip(results, splits, strict=True) if split):
        raise LowrollError(f"No prompt is left once the overlong ones are skipped. {skipped[0]}")
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped):,} of {len(every):,} prompts as too long. The first: "
            f"{skipped[0]}",
            stacklevel=1,
        )
    return results
