"""A run's problems, and the reward for an answer to one."""

import importlib
import inspect
import math
import runpy
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lowroll.errors import LowrollError, gist
from lowroll.tasks import TextOrChat, arithmetic, encode_prompts, gsm8k, read_prompts
from lowroll.tasks.prompts import read_answers
from lowroll.train.config import Config, TaskConfig

Reward = Callable[[TextOrChat, str, Any], Any]
Pairs = list[tuple[TextOrChat, Any]]

_GSM8K_REQUEST = " Work it out step by step, and end with the answer as a number."


@dataclass(frozen=True)
class Problem:
    prompt: TextOrChat
    answer: Any
    ids: list[int]


class Task:
    """Reads and tokenizes every prompt at once, so that a bad one is found before training."""

    def __init__(self, config: Config) -> None:
        task, self._seed = config.task, config.seed
        self.name = task.name or "prompts"
        self._reward = _imported(task.reward) if task.reward else _REWARDS[self.name]
        train, held_out = _pairs(task)
        pairs = [*train, *held_out[: config.eval.limit]]
        raw, prompts = task.raw or task.name == "arithmetic", [prompt for prompt, _ in pairs]
        ids = encode_prompts(config.model, prompts, config.rollout.max_tokens, raw)
        problems = [Problem(*pair, own) for pair, own in zip(pairs, ids, strict=True)]
        self.problems, self.held_out = problems[: len(train)], problems[len(train) :]

    def draw(self, first: int, count: int) -> list[Problem]:
        """From an endless series of shuffled epochs, which the seed alone decides."""
        size = len(self.problems)
        places = (divmod(number, size) for number in range(first, first + count))
        return [self.problems[_order(self._seed, epoch, size)[index]] for epoch, index in places]

    def reward(self, problem: Problem, text: str) -> float:
        about = f"for the prompt {problem.prompt!r:.80} and the text {text!r:.80}"
        try:
            value = self._reward(problem.prompt, text, problem.answer)
        except Exception as error:  # whatever the user's function raises
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise LowrollError(
                f"The reward function raised {type(error).__name__} at {place.filename}, line "
                f"{place.lineno}, {about}: {gist(error)}"
            ) from error
        if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, Real) or not -1e30 < value < 1e30:  # type: ignore[operator]
            raise LowrollError(
                f"The reward function must return a finite number, not {value!r:.40}, {about}."
            )
        return float(value)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(size).tolist()


_REWARDS: dict[str, Reward] = {
    "arithmetic": lambda prompt, text, answer: arithmetic.is_right(text, answer),
    "gsm8k": lambda prompt, text, answer: gsm8k.score(text, answer)["flexible"],
}


def _pairs(task: TaskConfig) -> tuple[Pairs, Pairs]:
    """Those to train on, and those held out."""

    def of_gsm8k(split: str) -> Pairs:
        problems = gsm8k.load(split, Path(task.data) if task.data else None)
        return [(each.question + _GSM8K_REQUEST, each.answer) for each in problems]

    def of_file(name: str | None) -> Pairs:
        if name is None:
            return []
        prompts = read_prompts(path := Path(name).expanduser(), task.column)
        answers = read_answers(path, task.answer_column) if task.answer_column else None
        if answers is not None and len(answers) != len(prompts):
            raise LowrollError(f"{path} has {len(prompts):,} prompts and {len(answers):,} answers.")
        return list(zip(prompts, answers or [None] * len(prompts), strict=True))

    if task.name == "arithmetic":
        train, held_out = arithmetic.problems(task.largest)
        return [*train], [*held_out]
    if task.name == "gsm8k":
        return of_gsm8k("train"), of_gsm8k("test")
    return of_file(task.prompts), of_file(task.eval_prompts)


def _imported(path: str) -> Reward:
    """`package.module:function`, or `file.py:function`."""
    source, _, name = path.rpartition(":" if ":" in path else ".")
    # As `python file.py` and `python -m module` would, so that it can import its neighbours.
    file = Path(source).expanduser()
    folder = str(file.resolve().parent if source.endswith(".py") else Path.cwd())
    sys.path += [folder] * (folder not in sys.path)
    try:
        if source.endswith(".py"):
            function = runpy.run_path(str(file))[name]
        else:
            function = reduce(getattr, name.split("."), importlib.import_module(source))
        inspect.signature(function).bind("prompt", "text", "answer")
    except Exception as error:  # whatever importing the user's code raises
        raise LowrollError(
            f"Cannot use {path!r} as the reward ({type(error).__name__}: {gist(error)}). Name a "
            "function of (prompt, text, answer), as 'package.module:name' or 'file.py:name'."
        ) from error
    return function
