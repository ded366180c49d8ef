"""A run's task: its prompts, from files or built in, and how they are sampled and scored."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from lowroll.rewards.scoring import BuiltInReward, CustomReward, Reward, RewardColumns, Score
from lowroll.rollout import Rollout, as_iterable
from lowroll.sync import RolloutEngine
from lowroll.tasks import Row, arithmetic, gsm8k
from lowroll.tasks.encoding import PromptEncoder
from lowroll.tasks.problems import (
    Dataset,
    Problem,
    bind_problems,
    built_in_dataset,
    encode_problems,
    read_dataset,
)
from lowroll.train.config import Config, TaskConfig
from lowroll.train.environments import load_environments
from lowroll.train.episodes import NO_PROMPT, Episodes

_GSM8K_INSTRUCTION = " Work it out step by step, and end with the answer as a number."
_TOKENS_PER_ANSWER = 1024  # what an episode's default length allows the environment in each turn


@dataclass(frozen=True)
class SingleTurns:
    """The samples of a task without tools. `Episodes` takes its place in one that has them."""

    config: Config
    reward: Reward

    def bind(self, columns: Collection[str], answer_column: str | None) -> RewardColumns:
        """Fit the reward to a task's columns, or refuse."""
        return self.reward.bind(columns, answer_column)

    def prepare(self, problems: Sequence[Problem]) -> list[Problem]:
        """Return the problems as they are to be tokenized."""
        return list(problems)

    def play(
        self, engine: RolloutEngine, problems: Sequence[Problem], step: int, n: int, **settings: Any
    ) -> tuple[list[Rollout], list[Score]]:
        """Sample and score `n` completions of each problem, after `step` steps."""
        rollouts = engine.generate([problem.ids for problem in problems], n=n, **settings)
        samples = [
            problems[index // n].reward_input(rollout.text, rollout.token_ids)
            for index, rollout in enumerate(rollouts)
        ]
        return rollouts, self.reward.score(samples, step, self.config.steps)


class Task:
    """The problems to train and evaluate on, and their reward.

    Every prompt is read and tokenized at once, so that a bad one is found before training.

    Attributes:
        name: the built-in task's, or `prompts`. The held-out metrics go under it.
        problems: those to train on.
        held_out: those to evaluate on.
        digests: for each file, a text that changes when its problems do.
        max_length: the most tokens in an episode with its prompt; None if samples have one turn.
    """

    def __init__(self, config: Config, player: SingleTurns | Episodes) -> None:
        task = config.task
        self._seed = config.seed
        self.name = task.name or "prompts"
        self._player = player
        train_sets, eval_sets = _load_datasets(task)
        answer_column = "answer" if task.name else task.answer_column
        by_set = bind_problems([*train_sets, *eval_sets], player, answer_column)
        train = player.prepare(list(chain(*by_set[: len(train_sets)])))
        held_out = player.prepare(_interleave(by_set[len(train_sets) :], config.eval.limit))
        raw = task.raw or (task.name == "arithmetic" and not task.has_episodes)
        rollout = config.rollout
        encoder = PromptEncoder(
            config.model,
            rollout.max_tokens,
            raw,
            is_served=bool(rollout.url),
            max_length=rollout.max_length,
        )
        remedy = "task.filter_overlong_prompts = true"
        splits = encode_problems([train, held_out], encoder, task.filter_overlong_prompts, remedy)
        self.problems, self.held_out = splits
        self.digests = {data.name: data.digest for data in eval_sets}
        # Which prompts are skipped depends on max_tokens too.
        self.digests |= {data.name: f"{data.digest}-{len(self.problems)}" for data in train_sets}
        self.max_length = None
        if task.has_episodes:
            longest_prompt = max(len(problem.ids) for problem in chain(*splits))
            default = longest_prompt + rollout.max_turns * (rollout.max_tokens + _TOKENS_PER_ANSWER)
            self.max_length = min(encoder.context_length, rollout.max_length or default)

    def play(
        self, engine: RolloutEngine, problems: Sequence[Problem], step: int, n: int, **settings: Any
    ) -> tuple[list[Rollout], list[Score]]:
        """Sample and score `n` rollouts of each problem. `settings` are those of `generate`."""
        limit = {"max_length": self.max_length} if self.max_length else {}
        return self._player.play(engine, problems, step, n, **settings, **limit)

    def draw(self, first: int, count: int) -> list[Problem]:
        """Take problems from an endless series of shuffled epochs, which the seed alone decides."""
        size = len(self.problems)
        drawn = []
        for number in range(first, first + count):
            epoch, position = divmod(number, size)
            drawn.append(self.problems[_shuffle(self._seed, epoch, size)[position]])
        return drawn


@contextmanager
def open_task(config: Config) -> Iterator[Task]:
    """Load the task, and keep its reward's workers running for as long as the block does."""
    # The environments come first, so that the workers can import their classes too.
    environments = load_environments(config) if config.task.has_episodes else None
    with ExitStack() as stack:
        if reward := _load_reward(config.task):
            stack.enter_context(closing(reward))
        if environments:
            yield Task(config, Episodes(config, environments, reward))
        else:
            assert reward
            yield Task(config, SingleTurns(config, reward))


def _load_reward(task: TaskConfig) -> Reward | None:
    """Start the user's reward functions, or else take a built-in task's own reward."""
    if not task.reward:
        is_right = gsm8k.is_right if task.name == "gsm8k" else arithmetic.is_right
        return BuiltInReward(is_right) if task.name else None
    return CustomReward(
        list(as_iterable(task.reward)),
        weights=task.reward_weights,
        options=task.reward_kwargs,
        workers=task.reward_workers,
        timeout=task.reward_timeout,
        on_timeout=task.reward_on_timeout,
    )


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, size: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(size).tolist()


def _interleave(files: list[list[Problem]], limit: int) -> list[Problem]:
    """Take the first problems of each file in turn, so that a limit leaves no file out."""
    in_turn = chain.from_iterable(zip_longest(*(problems[:limit] for problems in files)))
    return [problem for problem in in_turn if problem is not None][:limit]


def _load_datasets(task: TaskConfig) -> tuple[list[Dataset], list[Dataset]]:
    """Load the datasets to train on, and those to evaluate on."""

    def from_sums(split: str, pairs: list[tuple[str, str]]) -> Dataset:
        prompts = [prompt for prompt, _ in pairs]
        answers = [answer for _, answer in pairs]
        name = f"arithmetic's {split} split"
        return built_in_dataset(name, task.chat, prompts, answer=answers, ground_truth=answers)

    def from_gsm8k(split: str) -> Dataset:
        problems = gsm8k.load(split, Path(task.data) if task.data else None)
        return built_in_dataset(
            f"GSM8K's {split} split",
            task.chat,
            [problem.question + _GSM8K_INSTRUCTION for problem in problems],
            answer=[problem.answer for problem in problems],
            ground_truth=[gsm8k.final_number(problem.answer) for problem in problems],
            data_source=[gsm8k.DATASET] * len(problems),
        )

    def from_files(names: str | list[str] | None) -> list[Dataset]:
        paths = (Path(name).expanduser() for name in as_iterable(names or ()))
        return [read_dataset(path, task.column, task.answer_column, task.chat) for path in paths]

    if task.name == "arithmetic":
        train, held_out = arithmetic.problems(task.largest)
        return [from_sums("train", train)], [from_sums("test", held_out)]
    if task.name == "gsm8k":
        return [from_gsm8k("train")], [from_gsm8k("test")]
    if not task.prompts:
        return [Dataset("the environment's prompts", [Row(NO_PROMPT, task.chat)], {}, "")], []
    return from_files(task.prompts), from_files(task.eval_prompts)
