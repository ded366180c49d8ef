"""Which value each of a reward function's parameters is given."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from lowroll.errors import LowrollError, short_list, suggestion
from lowroll.rewards.forms import (
    FORMS,
    KNOWN,
    OURS,
    TRL,
    VERL,
    VERL_BATCH,
    Call,
    Parameters,
    Sample,
)

ANSWER = "<answer>"
"""The name of the value that lowroll's form takes for its answer, in which numbers are text."""

_TRL_LOGGERS = ("log_extra", "log_metric")
_LIKE_A_SAMPLE = ("text", "completion", "response", "output", "model_output", "prediction")
# verl adds these to every row's extra_info. A prompt and its reply are two turns.
_EXTRA_INFO: dict[str, Any] = {"num_turns": 2, "rollout_reward_scores": {}}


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


def bind(
    name: str, parameters: Parameters, columns: Collection[str], answer_column: str | None
) -> Binding:
    """Decide how to call a function, or refuse it. Any further parameter is given its column."""
    names = set(parameters.named)
    own = {column: column for column in columns if column != ANSWER}
    verl = {key: key for key in VERL if key != "ground_truth" or key in columns}
    ours = {"prompt": "prompt", "text": "solution_str", "answer": ANSWER}
    if "answer" in columns and not answer_column:
        ours["answer"] = "answer"
    if names & {*TRL}:
        state = {key: key for key in ("completion_ids", "trainer_state", *_TRL_LOGGERS)}
        offered = own | state | {"prompts": "prompt", "completions": "solution_str"}
        binding = Binding((), _taken(parameters, offered), is_batch=True, is_trl=True)
    elif names & {*VERL_BATCH}:
        offered = own | {f"{key}s": value for key, value in verl.items()}
        binding = Binding((), _taken(parameters, offered), is_batch=True)
    elif _goes_by_position(parameters, own, answer_column):
        binding = _by_position(name, parameters, own, verl, answer_column)
    elif "solution_str" in names or (parameters.has_kwargs and names & {*VERL}):
        named = {key: value for key, value in ours.items() if key in names and key not in own}
        binding = Binding((), _taken(parameters, own | named | verl))
    elif "text" in names and (parameters.has_kwargs or names & {"prompt", "answer"}):
        named = {key: value for key, value in verl.items() if key in names}
        binding = Binding((), _taken(parameters, own | named | ours))
    else:
        signature = ", ".join(dict.fromkeys([*parameters.positional, *parameters.named]))
        raise LowrollError(f"Cannot use {name!r} as the reward: it takes ({signature}). {FORMS}")
    filled = [*parameters.positional[: len(binding.positional)], *binding.keywords]
    _check_filled(name, parameters, filled, own)
    if ANSWER in binding.values and not answer_column and {"answer", "ground_truth"} & {*own}:
        column = "answer" if "answer" in own else "reward_model.ground_truth"
        warnings.warn(
            f"The reward {name!r} is given None for its answer. To give it one, name a column, "
            f"as in answer_column = {column!r}.",
            stacklevel=1,
        )
    return binding


def _taken(parameters: Parameters, offered: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in offered.items()
        if parameters.accepts(key) and (key in KNOWN or key not in parameters.settings)
    }


def _goes_by_position(
    parameters: Parameters, columns: Collection[str], answer_column: str | None
) -> bool:
    """Tell whether `(prompt, text, answer)` go by position, as they do unless names say otherwise.

    In `(text, answer, ground_truth)` they do: by name, two parameters would get the same value.
    """
    first = parameters.positional[:3]
    if len(first) < 3 and not parameters.has_args:
        return False
    if {"data_source", "extra_info"} & {*first} or "solution_str" in first[::2]:
        return False
    if "text" not in first or all(
        a == b or a not in OURS for a, b in zip(first, OURS, strict=False)
    ):
        return True
    meanings = {"answer" if each in ("ground_truth", answer_column) else each for each in first}
    return len(meanings) < len(first) or not meanings <= {*OURS, *columns}


def _by_position(
    name: str,
    parameters: Parameters,
    own: dict[str, str],
    verl: dict[str, str],
    answer_column: str | None,
) -> Binding:
    """Bind `(prompt, text, answer)` by position, and any further parameters by name."""
    first, offered = parameters.positional[:3], own | verl
    third = first[2] if len(first) == 3 else "answer"
    is_column = third != "answer" and third in offered and third not in parameters.settings
    if first and first[0] in _LIKE_A_SAMPLE:
        warnings.warn(
            f"The reward {name!r} is called with (prompt, text, answer) by position, so its "
            f"{first[0]!r} is the prompt. If that should be the sample, name it solution_str.",
            stacklevel=1,
        )
    elif is_column and answer_column and third not in ("ground_truth", answer_column):
        warnings.warn(
            f"The third parameter of the reward {name!r} is given the answer, and not the column "
            f"{third!r}. To have that column, make it the fourth.",
            stacklevel=1,
        )
    rest = {k: v for k, v in offered.items() if k in parameters.named or k in own}
    rest = {k: v for k, v in rest.items() if k not in (*first, *OURS)}
    # A wrapper of (*args, **kwargs) passes on whatever it gets, to a function that may refuse it.
    taking = replace(parameters, has_kwargs=parameters.has_kwargs and not parameters.has_args)
    answer = third if is_column and not answer_column else ANSWER
    return Binding(("prompt", "solution_str", answer), _taken(taking, rest))


def _check_filled(
    name: str, parameters: Parameters, filled: Collection[str], columns: Collection[str]
) -> None:
    for missing in (each for each in parameters.required if each not in filled):
        if missing.startswith("ground_truth"):
            remedy = (
                "There is no column reward_model.ground_truth; name another with answer_column."
            )
        else:
            known = short_list(list(map(repr, columns)), most=12) or "only the prompts"
            remedy = (
                f"No column has that name (there are {known}), and reward_kwargs does not give it."
                + suggestion(missing, columns)
            )
        raise LowrollError(f"The reward {name!r} needs {missing!r}. {remedy} {FORMS}")
