"""The forms that a reward function can take, and the messages to and from its worker.

The names of a function's parameters tell its form:

- lowroll's takes `(prompt, text, answer)`, under any names if they come in that order;
- verl's takes `solution_str`, or `solution_strs` for a batch;
- TRL's takes `completions`, a batch.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

FORMS_HINT = (
    "Name a function of (prompt, text, answer), of verl's (data_source, solution_str, "
    "ground_truth, extra_info) or of TRL's (completions, **columns), as 'package.module:name' or "
    "'file.py:name'."
)
LOWROLL_PARAMS = ("prompt", "text", "answer")
VERL_PARAMS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_PARAMS = tuple(f"{name}s" for name in VERL_PARAMS)
TRL_PARAMS = ("prompts", "completions", "completion_ids")
KNOWN_PARAMS = frozenset(LOWROLL_PARAMS + VERL_PARAMS + VERL_BATCH_PARAMS + TRL_PARAMS)

Outcome = dict[str, Any]
"""The result of a call, in one of three shapes.

- It returned: `value`, and the `columns` and `metrics` that it logged.
- It failed: `failure` says how, and `detail` adds the error's message.
- It took too long: `timed_out`.
"""


@dataclass(frozen=True, slots=True)
class EpisodeInput:
    """What a reward can see of an episode, beyond its last turn's text.

    Attributes:
        opening: the messages that it began with.
        replies: all later ones, the model's and the environment's.
        transcript: the decoded tokens of those.
        environment: a `Snapshot` of its environment at the end, if a reward takes that.
    """

    opening: list[dict[str, Any]]
    replies: list[dict[str, Any]]
    transcript: str
    environment: object = None


@dataclass(frozen=True, slots=True)
class RewardInput:
    """A sample as a reward sees it. `values` holds its row's columns, and `where` its location."""

    prompt: str | list[dict[str, Any]]
    text: str
    token_ids: list[int]
    values: Mapping[str, Any]
    where: str | None = None
    episode: EpisodeInput | None = None


@dataclass(frozen=True)
class Call:
    """The arguments of one call. The worker adds the `loggers`, which cannot be sent to it."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    loggers: tuple[str, ...] = ()


@dataclass(frozen=True)
class RewardSignature:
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
    def from_callable(cls, function: Callable[..., Any]) -> Self:
        params = inspect.signature(function).parameters.values()
        plain = [p for p in params if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        callables = (function, inspect.unwrap(function), type(function).__call__)
        return cls(
            positional=[p.name for p in plain if p.kind != p.KEYWORD_ONLY],
            named=[p.name for p in plain if p.kind != p.POSITIONAL_ONLY],
            required=[p.name for p in plain if p.default is p.empty],
            settings=[p.name for p in plain if p.default is not p.empty and p.default is not None],
            has_args=any(p.kind == p.VAR_POSITIONAL for p in params),
            has_kwargs=any(p.kind == p.VAR_KEYWORD for p in params),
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
