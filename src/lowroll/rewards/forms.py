"""The forms that a reward function can take, and what passes to its worker.

The names of a function's parameters tell its form:

- lowroll's takes `(prompt, text, answer)`, under any names if they come in that order;
- verl's takes `solution_str`, or `solution_strs` for a batch;
- TRL's takes `completions`, a batch.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

FORMS = (
    "Name a function of (prompt, text, answer), of verl's (data_source, solution_str, "
    "ground_truth, extra_info) or of TRL's (completions, **columns), as 'package.module:name' or "
    "'file.py:name'."
)
OURS = ("prompt", "text", "answer")
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH = tuple(f"{name}s" for name in VERL)
TRL = ("prompts", "completions", "completion_ids")
KNOWN = frozenset((*OURS, *VERL, *VERL_BATCH, *TRL))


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


def is_factory(function: Callable[..., Any], options: Collection[str]) -> bool:
    """Tell a class, or a function that makes a reward from options alone, from a reward."""
    parameters = Parameters.of(function)
    if KNOWN & {*parameters.positional, *parameters.named} or {*parameters.required} - {*options}:
        return False
    if inspect.isclass(function):
        return True
    could_score = len(parameters.positional) >= 3 and not options
    return not (could_score or parameters.has_args or parameters.has_kwargs)
