"""The forms that a reward function can take, and how each is called.

The names of a function's parameters tell its form:

- lowroll's takes `(prompt, text, answer)`, under any names if they come in that order;
- verl's takes `solution_str`, or `solution_strs` for a batch;
- TRL's takes `completions`, a batch.

Any further parameter is given the column of its name.
"""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Self

from lowroll.errors import LowrollError, listing, suggestion

FORMS = (
    "Name a function of (prompt, text, answer), of verl's (data_source, solution_str, "
    "ground_truth, extra_info) or of TRL's (completions, **columns), as 'package.module:name' or "
    "'file.py:name'."
)
_OURS = ("prompt", "text", "answer")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)
_TRL = ("prompts", "completions", "completion_ids")
_TRL_LOGGERS = ("log_extra", "log_metric")
_KNOWN = frozenset((*_OURS, *_VERL, *_VERL_BATCH, *_TRL))
# The known names that may stand in each of the three places of lowroll's form.
_PLACES = (("prompt",), ("text", "solution_str"), ("answer", "ground_truth"))
_NOTHING = ""  # no column has this name, so its value is None
# verl adds these to every row's extra_info. A prompt and its reply are two turns.
_EXTRA_INFO: dict[str, Any] = {"num_turns": 2, "rollout_reward_scores": {}}


@dataclass(frozen=True, slots=True)
class Sample:
    """What a reward is told of one rollout. `values` holds its row's columns."""

    prompt: str | list[dict[str, Any]]
    text: str
    token_ids: list[int]
    values: Mapping[str, Any]
    where: str | None = None


@dataclass(frozen=True)
class Call:
    """The arguments of one call. The worker adds the `loggers`, which cannot be sent to it."""

    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    loggers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parameters:
    """A function's signature, in a form that JSON can carry out of the worker.

    Attributes:
        positional: the parameters that can be given by position.
        named: those that can be given by name.
        required: those without a default.
        settings: those whose default is not None, which no column replaces.
    """

    positional: list[str]
    named: list[str]
    required: list[str]
    settings: list[str]
    has_args: bool
    has_kwargs: bool
    is_async: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        every = inspect.signature(function).parameters.values()
        kinds = {each.kind for each in every}
        plain = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        callables = (function, inspect.unwrap(function), type(function).__call__)
        return cls(
            positional=[p.name for p in plain if p.kind != p.KEYWORD_ONLY],
            named=[p.name for p in plain if p.kind != p.POSITIONAL_ONLY],
            required=[p.name for p in plain if p.default is p.empty],
            settings=[p.name for p in plain if p.default is not p.empty and p.default is not None],
            has_args=inspect.Parameter.VAR_POSITIONAL in kinds,
            has_kwargs=inspect.Parameter.VAR_KEYWORD in kinds,
            is_async=any(map(inspect.iscoroutinefunction, callables)),
        )

    def accepts(self, name: str) -> bool:
        return self.has_kwargs or name in self.named

    def without(self, given: Collection[str]) -> Self:
        """Leave out the parameters that options have filled."""
        return replace(
            self,
            positional=[name for name in self.positional if name not in given],
            named=[name for name in self.named if name not in given],
            required=[name for name in self.required if name not in given],
        )

    @property
    def takes_three_in_order(self) -> bool:
        """Whether `(prompt, text, answer)` can go by position, and no name says otherwise."""
        places = zip(self.positional, _PLACES, strict=False)
        in_place = all(name in fitting or name not in _KNOWN for name, fitting in places)
        return in_place and (self.has_args or len(self.positional) >= 3)


def is_factory(parameters: Parameters, options: Collection[str]) -> bool:
    """Tell a class, or a function that makes a reward from options alone, from a reward."""
    if _KNOWN & {*parameters.positional, *parameters.named} or set(parameters.required) - {
        *options
    }:
        return False
    return not (parameters.has_kwargs or parameters.without(options).takes_three_in_order)


@dataclass(frozen=True)
class Binding:
    """How one function is called.

    Attributes:
        positional: the names of the values that go by position.
        keywords: for each parameter that goes by name, the name of its value.
        is_batch: whether one call takes a list of each value, and returns a list of scores.
        is_trl: whether it may return None for a sample that it does not judge.
    """

    positional: tuple[str, ...]
    keywords: dict[str, str]
    is_batch: bool = False
    is_trl: bool = False

    @property
    def values(self) -> set[str]:
        """The names of all that the function is given."""
        return {*self.positional, *self.keywords.values()}

    def calls(self, samples: Sequence[Sample], step: int, steps: int) -> list[Call]:
        if not self.is_batch:
            return [
                Call(
                    tuple(self._value(sample, name) for name in self.positional),
                    {key: self._value(sample, name) for key, name in self.keywords.items()},
                )
                for sample in samples
            ]
        loggers = tuple(name for name in _TRL_LOGGERS if self.is_trl and name in self.keywords)
        keywords: dict[str, Any] = {
            key: [self._value(sample, name) for sample in samples]
            for key, name in self.keywords.items()
            if key not in loggers
        }
        if self.is_trl and "trainer_state" in keywords:
            keywords["trainer_state"] = SimpleNamespace(global_step=step, max_steps=steps)
        return [Call((), keywords, loggers)]

    def _value(self, sample: Sample, name: str) -> Any:
        if name == "prompt":
            return sample.prompt
        if name == "completion_ids":
            return sample.token_ids
        if name == "solution_str":
            as_chat = self.is_trl and not isinstance(sample.prompt, str)
            return [{"role": "assistant", "content": sample.text}] if as_chat else sample.text
        value = sample.values.get(name)
        if name == "extra_info" and not self.is_trl and isinstance(value, dict | None):
            return _EXTRA_INFO | (value or {})
        return "unknown" if name == "data_source" and value is None else value


def bind(name: str, parameters: Parameters, columns: Collection[str], has_answer: bool) -> Binding:
    """Decide how to call a function, or refuse it. `has_answer` tells that a column was named."""
    names, own = set(parameters.named), {column: column for column in columns}
    verl = {key: key for key in _VERL if key != "ground_truth" or key in columns}
    ours = {"prompt": "prompt", "text": "solution_str", "answer": "answer"}
    if names & {*_TRL}:
        state = {key: key for key in ("completion_ids", "trainer_state", *_TRL_LOGGERS)}
        offered = own | state | {"prompts": "prompt", "completions": "solution_str"}
        binding = Binding((), _taken(parameters, offered), is_batch=True, is_trl=True)
    elif names & {*_VERL_BATCH}:
        offered = own | {f"{key}s": value for key, value in verl.items()}
        binding = Binding((), _taken(parameters, offered), is_batch=True)
    elif parameters.takes_three_in_order:
        return _in_order(name, parameters, own, verl, has_answer)
    elif "solution_str" in names or (parameters.has_kwargs and names & {*_VERL}):
        named = {key: value for key, value in ours.items() if key in names and key not in own}
        binding = Binding((), _taken(parameters, own | named | verl))
    elif "text" in names and (parameters.has_kwargs or names & {"prompt", "answer"}):
        named = {key: value for key, value in verl.items() if key in names}
        binding = Binding((), _taken(parameters, own | named | ours))
    else:
        signature = ", ".join(dict.fromkeys([*parameters.positional, *parameters.named]))
        raise LowrollError(f"Cannot use {name!r} as the reward: it takes ({signature}). {FORMS}")
    _check_filled(name, parameters, binding.keywords, columns)
    return binding


def _taken(parameters: Parameters, offered: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in offered.items()
        if parameters.accepts(key) and (key in _KNOWN or key not in parameters.settings)
    }


def _in_order(
    name: str, parameters: Parameters, own: dict[str, str], verl: dict[str, str], has_answer: bool
) -> Binding:
    """Bind `(prompt, text, answer)` by position, and any further parameters by name."""
    first, offered = parameters.positional[:3], own | verl
    third = first[2] if len(first) == 3 else "answer"
    is_column = third != "answer" and third in offered and third not in parameters.settings
    answer = "answer" if has_answer else third if is_column else _NOTHING
    if is_column and has_answer and third != "ground_truth":
        warnings.warn(
            f"The third parameter of the reward {name!r} is given the answer, and not the column "
            f"{third!r}. To have that column, make it the fourth.",
            stacklevel=1,
        )
    elif answer == _NOTHING and (likely := {"answer", "ground_truth"} & {*own}):
        column = "answer" if "answer" in likely else "reward_model.ground_truth"
        warnings.warn(
            f"The reward {name!r} is given None for its answer. To give it one, name a column, "
            f"as in answer_column = {column!r}.",
            stacklevel=1,
        )
    rest = {k: v for k, v in offered.items() if k in parameters.named or k in own}
    rest = {k: v for k, v in rest.items() if k not in (*first, *_OURS)}
    # A wrapper of (*args, **kwargs) passes on whatever it gets, to a function that may refuse it.
    taking = replace(parameters, has_kwargs=parameters.has_kwargs and not parameters.has_args)
    keywords = _taken(taking, rest)
    _check_filled(name, parameters, [*first, *keywords], own)
    return Binding(("prompt", "solution_str", answer), keywords)


def _check_filled(
    name: str, parameters: Parameters, filled: Collection[str], columns: Collection[str]
) -> None:
    for missing in (each for each in parameters.required if each not in filled):
        if missing.startswith("ground_truth"):
            remedy = (
                "There is no column reward_model.ground_truth; name another with answer_column."
            )
        else:
            known = listing(list(map(repr, columns)), most=12) or "only the prompts"
            remedy = (
                f"No column has that name (there are {known}), and reward_kwargs does not give it."
                + suggestion(missing, columns)
            )
        raise LowrollError(f"The reward {name!r} needs {missing!r}. {remedy} {FORMS}")
