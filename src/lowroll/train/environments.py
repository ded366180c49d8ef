"""The tools or the environment that a task names, and how each episode gets its own.

The user's code runs in this process, on each episode's thread, and any of it may be async.
"""

import inspect
import math
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lowroll.chat import ChatOptions, Tool
from lowroll.episodes import Limits, Setup
from lowroll.episodes.environments import Message, ToolEnvironment
from lowroll.errors import LowrollError, short_list, short_message
from lowroll.rewards.binding import ANSWER
from lowroll.rewards.forms import RewardSignature
from lowroll.rewards.scoring import RewardColumns
from lowroll.tasks.problems import Problem
from lowroll.train.config import Config
from lowroll.utils.importing import import_object

_SELECTOR = "environment"  # the column that chooses among several factories, as in TRL


@dataclass
class Episode:
    """What is kept of one episode beside its rollout.

    Attributes:
        opening: the messages that it begins with.
        environment: its own object, if the task has environments.
        own_score: what that object's `get_reward` returned at the end, if it has one.
    """

    problem: Problem
    opening: list[Message]
    environment: Any = None
    own_score: float | None = None

    def setup(self, **fields: Any) -> Setup:
        """Describe this episode to `run_episodes`."""
        return Setup(
            messages=self.opening,
            chat_template_kwargs=self.problem.row.chat.chat_template_kwargs,
            finish=self._finish if hasattr(self.environment, "get_reward") else None,
            **fields,
        )

    def _finish(self) -> object:
        return _then(self.environment.get_reward(), self._keep_score)

    def _keep_score(self, value: Any) -> None:
        with suppress(TypeError, ValueError):
            if math.isfinite(value):
                self.own_score = float(value)
                return
        raise LowrollError(f"get_reward must return a finite number, not {value!r:.40}")


class Environments:
    """`task.tools` alone, which all episodes share. The subclasses give each one an object too.

    Attributes:
        may_own_reward: False if it is known that some episodes have no `get_reward`.
    """

    may_own_reward = False

    def __init__(self, config: Config) -> None:
        self._tools = [tool for name in config.task.tools for tool in _import_tools(name)]
        self._schemas = _schemas(self._tools, are_run=not config.task.environment)

    def bind(self, columns: Collection[str]) -> RewardColumns:
        """Say which of a task's columns the environments take, or refuse if one is missing."""
        return RewardColumns(set())

    def shown_tools(self, problem: Problem) -> Sequence[Tool] | None:
        """Return the schemas that a problem's prompt shows."""
        return self._schemas

    def lease(self, episode: Episode) -> None:
        """Give an episode an object that an earlier one is done with, if objects are reused."""

    def release(self, episode: Episode) -> None:
        """Take back the object of an episode that has ended without an error."""

    def setup(self, episode: Episode) -> Setup | Awaitable[Setup]:
        """Prepare an episode for its first turn."""
        return episode.setup(tools=self._tools)


class StepEnvironments(Environments):
    """`task.environment`, which takes a prompt and gives an object with `step(message)`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._name = str(config.task.environment)
        self._create = _import(self._name, "task.environment")
        try:
            signature = RewardSignature.from_callable(self._create)
        except (TypeError, ValueError) as error:
            raise LowrollError(f"{self._name!r} is neither a class nor a function.") from error
        is_class = inspect.isclass(self._create)
        if not signature.positional or (is_class and not hasattr(self._create, "step")):
            raise LowrollError(
                f"The environment {self._name!r} must take a prompt, and give an object with "
                "step(message). Name one in TRL's convention as task.environment_factory."
            )
        self._signature = signature.without(signature.positional[:1])
        self._prompt_param = signature.positional[0]
        self.may_own_reward = not is_class or hasattr(self._create, "get_reward")

    def bind(self, columns: Collection[str]) -> RewardColumns:
        return _wanted_columns(self._signature, columns, f"The environment {self._name!r}")

    def shown_tools(self, problem: Problem) -> Sequence[Tool] | None:
        return problem.row.chat.tools or self._schemas

    def setup(self, episode: Episode) -> Setup | Awaitable[Setup]:
        def begin(environment: Any) -> Setup:
            if environment is None:
                raise LowrollError(f"{self._name} returned None")
            episode.environment = environment
            return episode.setup(environment=environment, tools=episode.problem.row.chat.tools)

        columns = _arguments(self._signature, episode.problem.values)
        columns.pop(self._prompt_param, None)
        return _then(self._create(deepcopy(episode.opening), **columns), begin)


@dataclass
class _Factory:
    """One of TRL's factories, with what its first object showed, and the idle objects."""

    create: Callable[[], Any]
    reset: RewardSignature
    schemas: list[Tool] | None
    owns_reward: bool
    idle: deque[Any] = field(default_factory=deque)


class TrlEnvironments(Environments):
    """`task.environment_factory`, whose objects have `reset(**row)` and tools as their methods.

    As in TRL, an object is built once and reset for many episodes, and a dictionary of factories
    lets each row name its own.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._name = str(config.task.environment_factory)
        given = _import(self._name, "task.environment_factory")
        self._is_chosen = isinstance(given, Mapping)
        if self._is_chosen and not given:
            raise LowrollError(f"{self._name!r} is an empty dictionary, with no environment.")
        self._factories = {
            key: self._probe(create)
            for key, create in (given if self._is_chosen else {None: given}).items()
        }
        self.may_own_reward = all(each.owns_reward for each in self._factories.values())

    def bind(self, columns: Collection[str]) -> RewardColumns:
        wanted = RewardColumns({_SELECTOR} if self._is_chosen else set())
        for factory in self._factories.values():
            wanted |= _wanted_columns(factory.reset, [*columns, "prompt"], f"{self._name}'s reset")
        return wanted

    def shown_tools(self, problem: Problem) -> Sequence[Tool] | None:
        return self._factory(problem).schemas

    def lease(self, episode: Episode) -> None:
        with suppress(IndexError):
            episode.environment = self._factory(episode.problem).idle.popleft()

    def release(self, episode: Episode) -> None:
        self._factory(episode.problem).idle.append(episode.environment)

    def setup(self, episode: Episode) -> Setup | Awaitable[Setup]:
        def begin(observation: Any) -> Setup:
            if not isinstance(observation, str | None):
                raise LowrollError(f"reset must return text or None, not {observation!r:.40}")
            *earlier, last = episode.opening
            content = last["content"]
            if observation:
                is_text = isinstance(content, str)
                content = content + (observation if is_text else [_text_part(observation)])
            episode.opening = [*earlier, last | {"content": content}]
            return episode.setup(tools=self._tools + _methods(episode.environment))

        factory = self._factory(episode.problem)
        if episode.environment is None:
            episode.environment = factory.create()
        row = {**episode.problem.values, "prompt": episode.opening}
        if self._is_chosen:
            del row[_SELECTOR]
        return _then(episode.environment.reset(**_arguments(factory.reset, row)), begin)

    def _factory(self, problem: Problem) -> _Factory:
        key = problem.values.get(_SELECTOR) if self._is_chosen else None
        if not isinstance(key, str | int | None) or key not in self._factories:
            raise LowrollError(
                f"{problem.row.where or 'A row'}: the column {_SELECTOR!r} must name one of "
                f"{short_list(list(map(repr, self._factories)), most=12)}, not {key!r:.40}."
            )
        return self._factories[key]

    def _probe(self, create: Any) -> _Factory:
        """Build a factory's first object, to check it and to see its tools."""
        try:
            first = create()
            reset = RewardSignature.from_callable(first.reset)
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            raise LowrollError(
                f"Cannot use {self._name!r} as task.environment_factory ({_describe(error)}). It "
                "takes no arguments, and gives an object with reset(). Name an environment with "
                "step(message) as task.environment."
            ) from error
        schemas = _schemas(self._tools + _methods(first), are_run=True)
        return _Factory(create, reset, schemas, hasattr(first, "get_reward"), deque([first]))


def load_environments(config: Config) -> Environments:
    """Import and check what answers the model's turns in a task of episodes."""
    if config.task.environment_factory:
        return TrlEnvironments(config)
    return StepEnvironments(config) if config.task.environment else Environments(config)


def _import(name: str, setting: str) -> Any:
    try:
        return import_object(name)
    except (Exception, SystemExit) as error:  # Importing the user's code may raise anything.
        raise LowrollError(
            f"Cannot use {name!r} as {setting} ({_describe(error)}). "
            "Name it as 'package.module:name' or 'file.py:name'."
        ) from error


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {short_message(error)}"


def _import_tools(name: str) -> list[Tool]:
    """Import one tool, or a list of them."""
    found = _import(name, "task.tools")
    return list(found) if isinstance(found, list | tuple) else [found]


def _schemas(tools: list[Tool], are_run: bool) -> list[Tool] | None:
    """Describe tools for the chat template. Those that `are_run` must be distinct functions."""
    if are_run:
        ToolEnvironment(tools, Limits())
    return list(ChatOptions(tools=tools).tools or ()) or None


def _methods(environment: object) -> list[Tool]:
    """List the methods that TRL takes for an environment's tools."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    public = (name for name in names if name[0] != "_" and name not in ("reset", "get_reward"))
    return list(map(partial(getattr, environment), public))


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _wanted_columns(
    signature: RewardSignature, columns: Collection[str], what: str
) -> RewardColumns:
    """Match a function's parameters with the columns of their names."""
    offered = [name for name in columns if name != ANSWER]
    if missing := [repr(name) for name in signature.required if name not in offered]:
        known = short_list(list(map(repr, offered)), most=12) or "only the prompts"
        raise LowrollError(
            f"{what} needs {short_list(missing)}. No column has that name (there are {known})."
        )
    return RewardColumns({*signature.named}, {*offered} if signature.has_kwargs else set())


def _arguments(signature: RewardSignature, row: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the values of a row that a function takes. A prompt's episodes share the row."""
    taken = {name: v for name, v in row.items() if name != ANSWER and signature.accepts(name)}
    return deepcopy(taken)


def _then(result: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to the result of the user's code: at once, or when that is awaited."""

    async def later() -> Any:
        return function(await result)

    return later() if inspect.isawaitable(result) else function(result)
