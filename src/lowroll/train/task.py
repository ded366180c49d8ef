"""A run's problems, and their reward."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

from lowroll.rewards.scoring import BuiltIn, Functions, Reward
from lowroll.tasks import arithmetic, gsm8k
from lowroll.tasks.encoding import Encoder
from lowroll.tasks.problems import DataSet, Problem, built_in, encoded, problems_of, read_data_set
from lowroll.train.config import Config, TaskConfig, listed

_GSM8K_REQUEST = " Work it out step by step, and end with the answer as a number."
_BUILT_IN = {"arithmetic": BuiltIn(arithmetic.is_right), "gsm8k": BuiltIn(gsm8k.is_right)}


class Task:
    """Reads and tokenizes every prompt at once, so that a bad one is found before training.

    Attributes:
        problems: those to train on.
        held_out: those to evaluate on.
        digests: for each file, something that changes when its problems do.
    """

    def __init__(self, config: Config, reward: Reward) -> None:
        task, self._seed, self.reward = config.task, config.seed, reward
        self.name = task.name or "prompts"
        train, held_out = _data_sets(task)
        answer_column = "answer" if task.name else task.answer_column
        every = problems_of([*train, *held_out], reward, answer_column)
        splits = [*chain(*every[: len(train)])], _evenly(every[len(train) :], config.eval.limit)
        raw = task.raw or task.name == "arithmetic"
        self.problems, self.held_out = encoded(
            splits,
            Encoder(config.model, config.rollout.max_tokens, raw),
            task.filter_overlong_prompts,
            "task.filter_overlong_prompts = true",
        )
        # Which prompts are skipped depends on max_tokens too.
        self.digests = {each.name: each.digest for each in held_out}
        self.digests |= {each.name: f"{each.digest}-{len(self.problems)}" for each in train}

    def draw(self, first: int, count: int) -> list[Problem]:
        """From an endless series of shuffled epochs, which the seed alone decides."""
        size = len(self.problems)
        places = (divmod(number, size) for number in range(first, first + count))
        return [self.problems[_order(self._seed, epoch, size)[index]] for epoch, index in places]


@contextmanager
def opened(config: Config) -> Iterator[Task]:
    """Give the task, with its reward's workers running."""
    with closing(_reward(config.task)) as reward:
        yield Task(config, reward)


def _reward(task: TaskConfig) -> Reward:
    if not task.reward:
        assert task.name
        return _BUILT_IN[task.name]
    return Functions(
        listed(task.reward),
        weights=task.reward_weights,
        options=task.reward_kwargs,
        workers=task.reward_workers,
        timeout=task.reward_timeout,
        on_timeout=task.reward_on_timeout,
    )


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(size).tolist()


def _evenly(files: list[list[Problem]], limit: int) -> list[Problem]:
    """Take the first problems of each file in turn, so that a limit leaves none of them out."""
    ranked = ((rank, each) for problems in files for rank, each in enumerate(problems[:limit]))
    return [each for _, each in sorted(ranked, key=lambda pair: pair[0])[:limit]]


def _data_sets(task: TaskConfig) -> tuple[list[DataSet], list[DataSet]]:
    """Give the data to train on, and that which is held out."""

    def of_sums(split: str, pairs: list[tuple[str, str]]) -> DataSet:
        answers = [answer for _, answer in pairs]
        prompts = [prompt for prompt, _ in pairs]
        name = f"arithmetic's {split} split"
        return built_in(name, task.chat, prompts, answer=answers, ground_truth=answers)

    def of_gsm8k(split: str) -> DataSet:
        problems = gsm8k.load(split, Path(task.data) if task.data else None)
        return built_in(
            f"GSM8K's {split} split",
            task.chat,
            [each.question + _GSM8K_REQUEST for each in problems],
            answer=[each.answer for each in problems],
            ground_truth=[gsm8k.final_number(each.answer) for each in problems],
            data_source=[gsm8k.DATASET] * len(problems),
        )

    def of_files(names: str | list[str] | None) -> list[DataSet]:
        paths = (Path(name).expanduser() for name in listed(names))
        return [read_data_set(path, task.column, task.answer_column, task.chat) for path in paths]

    if task.name == "arithmetic":
        train, held_out = arithmetic.problems(task.largest)
        return [of_sums("train", train)], [of_sums("test", held_out)]
    if task.name == "gsm8k":
        return [of_gsm8k("train")], [of_gsm8k("test")]
    return of_files(task.prompts), of_files(task.eval_prompts)
