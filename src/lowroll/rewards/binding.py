"""Binding a reward function: deciding which value each of its parameters is given.

A value is named as a column is, or else `prompt`, `solution_str` (the sample's text),
`completion_ids`, or by one of the constants below. An "offer" maps the name of a parameter to the
name of its value.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from lowroll.errors import LowrollError, short_list, suggestion
from lowroll.rewards import forms
from lowroll.rewards.forms import FORMS_HINT, LOWROLL_PARAMS, Call, RewardInput, RewardSignature

ANSWER = "<answer>"
"""The name of the value that lowroll's form takes for its answer, in which numbers are text."""
MESSAGES = "<messages>"
"""The name of an episode's whole conversation. Only a task of episodes lists it as a column."""
ENVIRONMENT = "<environment>"
"""The name of an episode's environment, which only a task with environments lists."""
_TRANSCRIPT = "<transcript>"  # verl's text, which runs over all of an episode's turns

_TRL_LOGGERS = ("log_extra", "log_metric")
_COMPLETION_NAMES = ("text", "completion", "response", "output", "model_output", "prediction")


@dataclass(frozen=True)
class Binding:
    """The way to call one function.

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

    def make_calls(self, samples: Sequence[RewardInput], step: int, steps: int) -> list[Call]:
        """Build a call for each sample, or one for the whole batch."""
        if not self.is_batch:
            return list(map(self._make_call, samples))
        loggers = tuple(name for name in _TRL_LOGGERS if self.is_trl and name in self.keywords)
        kwargs: dict[str, Any] = {
            key: [self._value(sample, name) for sample in samples]
            for key, name in self.keywords.items()
            if key not in loggers
        }
        if self.is_trl and "trainer_state" in kwargs:
            kwargs["trainer_state"] = SimpleNamespace(global_step=step, max_steps=steps)
        return [Call((), kwargs, loggers)]

    def _make_call(self, sample: RewardInput) -> Call:
        args = tuple(self._value(sample, name) for name in self.positional)
        return Call(args, {key: self._value(sample, name) for key, name in self.keywords.items()})

    def _value(self, sample: RewardInput, name: str) -> Any:
        if episode := sample.episode:
            known = {MESSAGES: episode.opening + episode.replies, ENVIRONMENT: episode.environment}
            known[_TRANSCRIPT] = episode.transcript
            if self.is_trl:
                known |= {"prompt": episode.opening, "solution_str": episode.replies}
            if name in known:
                return known[name]
        if name == "prompt":
            return sample.prompt
        if name == "completion_ids":
            return sample.token_ids
        if name in ("solution_str", _TRANSCRIPT):
            as_chat = self.is_trl and not isinstance(sample.prompt, str)
            return [{"role": "assistant", "content": sample.text}] if as_chat else sample.text
        value = sample.values.get(name)
        if name == "extra_info" and not self.is_trl and isinstance(value, dict | None):
            # verl adds these to every row's. It counts a prompt and its reply as two turns.
            replies = sum(m["role"] == "assistant" for m in episode.replies) if episode else 1
            return {"num_turns": 2 * replies, "rollout_reward_scores": {}} | (value or {})
        return "unknown" if name == "data_source" and value is None else value


def bind(
    name: str, signature: RewardSignature, columns: Collection[str], answer_column: str | None
) -> Binding:
    """Decide how to call a function, or refuse it. Any further parameter is given its column."""
    params = set(signature.named)
    # These are the offers of the file's columns, of verl's form and of lowroll's.
    data = _column_offer(columns, is_trl=bool(params.intersection(forms.TRL_PARAMS)))
    verl = {key: key for key in forms.VERL_PARAMS if key != "ground_truth" or key in columns}
    verl["solution_str"] = _TRANSCRIPT
    answer = "answer" if "answer" in columns and not answer_column else ANSWER
    ours = {"prompt": "prompt", "text": "solution_str", "answer": answer}

    if params.intersection(forms.TRL_PARAMS):
        trl = {key: key for key in ("completion_ids", "trainer_state", *_TRL_LOGGERS)}
        trl |= {"prompts": "prompt", "completions": "solution_str"}
        binding = Binding((), _accepted(signature, data | trl), is_batch=True, is_trl=True)
    elif params.intersection(forms.VERL_BATCH_PARAMS):
        plurals = {f"{key}s": value for key, value in verl.items()}
        binding = Binding((), _accepted(signature, data | plurals), is_batch=True)
    elif _takes_episode(signature, data):
        binding = Binding((), _accepted(signature, data | verl | ours))
    elif _is_positional(signature, data, answer_column):
        binding = _bind_positional(name, signature, data, verl, answer_column)
    elif "solution_str" in params or (signature.has_kwargs and params & {*forms.VERL_PARAMS}):
        named = {key: value for key, value in ours.items() if key in params and key not in data}
        binding = Binding((), _accepted(signature, data | named | verl))
    elif "text" in params and (signature.has_kwargs or params & {"prompt", "answer"}):
        named = {key: value for key, value in verl.items() if key in params}
        binding = Binding((), _accepted(signature, data | named | ours))
    else:
        taken = ", ".join(dict.fromkeys(signature.positional + signature.named))
        raise LowrollError(f"Cannot use {name!r} as the reward: it takes ({taken}). {FORMS_HINT}")

    filled = [*signature.positional[: len(binding.positional)], *binding.keywords]
    for param in signature.required:
        if param not in filled:
            remedy = _remedy_for_missing(param, data)
            raise LowrollError(f"The reward {name!r} needs {param!r}. {remedy} {FORMS_HINT}")
    takes_answer = ANSWER in (*binding.positional, *binding.keywords.values())
    if takes_answer and not answer_column and ("answer" in data or "ground_truth" in data):
        column = "answer" if "answer" in data else "reward_model.ground_truth"
        warnings.warn(
            f"The reward {name!r} is given None for its answer. To give it one, name a column, "
            f"as in answer_column = {column!r}.",
            stacklevel=1,
        )
    return binding


def _column_offer(columns: Collection[str], is_trl: bool) -> dict[str, str]:
    """Offer each column under its name. An episode's conversation replaces a column `messages`."""
    offer = {column: column for column in columns if column not in (ANSWER, MESSAGES, ENVIRONMENT)}
    if MESSAGES in columns:
        offer["messages"] = MESSAGES
    if ENVIRONMENT in columns:
        offer.setdefault("environments" if is_trl else "environment", ENVIRONMENT)
    return offer


def _accepted(signature: RewardSignature, offer: Mapping[str, str]) -> dict[str, str]:
    """Return the part of an offer that a function takes.

    A parameter whose default is not None keeps it, even if a column has its name.
    """
    settings = set(signature.settings) - forms.KNOWN_PARAMS
    return {k: value for k, value in offer.items() if signature.accepts(k) and k not in settings}


def _takes_episode(signature: RewardSignature, offer: Mapping[str, str]) -> bool:
    """Tell whether a function names an episode's values where the sample would go by position."""
    first = signature.positional[:3]
    names = first if len(first) == 3 else signature.named
    return any(offer.get(name) in (MESSAGES, ENVIRONMENT) for name in names)


def _is_positional(
    signature: RewardSignature, columns: Collection[str], answer_column: str | None
) -> bool:
    """Tell whether `(prompt, text, answer)` go by position, as they do unless names say otherwise.

    In `(text, answer, ground_truth)` they do: by name, two parameters would get the same value.
    """
    first = signature.positional[:3]
    if len(first) < 3 and not signature.has_args:
        return False
    # verl's names mean verl's form, except for a `solution_str` in the place of the text.
    if {"data_source", "extra_info"} & {*first} or "solution_str" in first[::2]:
        return False
    pairs = zip(first, LOWROLL_PARAMS, strict=False)
    is_reordered = any(param in LOWROLL_PARAMS and param != usual for param, usual in pairs)
    if "text" not in first or not is_reordered:
        return True
    values = {"answer" if param in ("ground_truth", answer_column) else param for param in first}
    return len(values) < len(first) or not values <= {*LOWROLL_PARAMS, *columns}


def _bind_positional(
    name: str,
    signature: RewardSignature,
    data: dict[str, str],
    verl: dict[str, str],
    answer_column: str | None,
) -> Binding:
    """Bind `(prompt, text, answer)` by position, and any further parameters by name."""
    first = signature.positional[:3]
    offer = data | verl
    third = first[2] if len(first) == 3 else "answer"
    is_column = third != "answer" and third in offer and third not in signature.settings
    if first and first[0] in _COMPLETION_NAMES:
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
    by_name = {*signature.named, *data} - {*first, *LOWROLL_PARAMS}
    rest = {key: value for key, value in offer.items() if key in by_name}
    # A wrapper of (*args, **kwargs) passes on whatever it gets, to a function that may refuse it.
    signature = replace(signature, has_kwargs=signature.has_kwargs and not signature.has_args)
    answer = third if is_column and not answer_column else ANSWER
    return Binding(("prompt", "solution_str", answer), _accepted(signature, rest))


def _remedy_for_missing(param: str, columns: Collection[str]) -> str:
    if param.startswith("ground_truth"):
        return "There is no column reward_model.ground_truth; name another with answer_column."
    known = short_list(list(map(repr, columns)), most=12) or "only the prompts"
    hint = suggestion(param, columns)
    return f"No column has that name (there are {known}), and reward_kwargs does not give it.{hint}"
