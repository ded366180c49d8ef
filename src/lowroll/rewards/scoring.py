"""Scoring samples with one reward function, or with the weighted sum of several."""

import math
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from lowroll.errors import LowrollError, short_list
from lowroll.rewards.binding import ANSWER, Binding, bind
from lowroll.rewards.forms import Sample
from lowroll.rewards.pool import Outcome, Pool

T = TypeVar("T")

WORKERS = 8
TIMEOUT_SECONDS = 300.0
_LARGEST = 1e30
_BATCH_HINT = " (Plural names, such as `completions`, make it a function of a whole batch.)"


@dataclass(frozen=True)
class Score:
    """A sample's reward, and whatever else its functions reported, such as `acc`."""

    value: float
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Wanted:
    """The values that a reward `needs`, and the `others` that only its `**kwargs` would take."""

    needs: set[str]
    others: set[str] = field(default_factory=set)


class Reward(Protocol):
    """What training and evaluation ask of a reward."""

    def bind(self, columns: Collection[str], answer_column: str | None) -> Wanted:
        """Fit the reward to a task's columns, or refuse."""

    def score(self, samples: Sequence[Sample], step: int = 0, steps: int = 0) -> list[Score]:
        """Score samples that were drawn after `step` of a run's `steps`."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class BuiltIn:
    """A built-in task's reward, which compares a sample's text with its answer."""

    is_right: Callable[[str, str], bool]

    def bind(self, columns: Collection[str], answer_column: str | None) -> Wanted:
        return Wanted({ANSWER})

    def score(self, samples: Sequence[Sample], step: int = 0, steps: int = 0) -> list[Score]:
        return [Score(float(self.is_right(each.text, each.values[ANSWER]))) for each in samples]

    def close(self) -> None:
        pass


class Functions:
    """The user's reward functions. Each is imported at once, in a worker process.

    Args:
        names: each is `package.module:function` or `file.py:function`.
        weights: what each function's score is multiplied by; by default 1.
        options: keyword arguments, for every function that takes them.
        workers: the most processes for each function.
        timeout: the most seconds for a call.
        on_timeout: the score of a sample whose call took longer. By default that is an error.
    """

    def __init__(
        self,
        names: Sequence[str],
        *,
        weights: Sequence[float] = (),
        options: Mapping[str, Any] | None = None,
        workers: int = WORKERS,
        timeout: float = TIMEOUT_SECONDS,
        on_timeout: float | None = None,
    ) -> None:
        if weights and len(weights) != len(names):
            raise LowrollError(f"There are {len(names)} rewards, and {len(weights)} weights.")
        if not all(-_LARGEST < number < _LARGEST for number in (*weights, on_timeout or 0)):
            raise LowrollError("A reward's weight, and its score on a timeout, must be finite.")
        self._names, self._weights = names, weights or [1.0] * len(names)
        labels = [name.rpartition(":")[2] for name in names]
        self._labels = labels if len(set(labels)) == len(labels) else list(names)
        self._timeout, self._on_timeout = timeout, on_timeout
        self._pools, self._bindings = list[Pool](), list[Binding]()
        self._threads = ThreadPoolExecutor(len(names), "lowroll-rewards")
        self._lock = threading.Lock()
        try:
            for name in names:
                self._pools.append(Pool(name, options or {}, workers, timeout))
            taken = {key for pool in self._pools for key in pool.options}
            if unused := [repr(key) for key in options or {} if key not in taken]:
                raise LowrollError(
                    f"reward_kwargs has {short_list(unused)}, which no reward takes."
                )
        except BaseException:
            self.close()
            raise

    def bind(self, columns: Collection[str], answer_column: str | None) -> Wanted:
        self._bindings, wanted = [], Wanted(set())
        for name, pool in zip(self._names, self._pools, strict=True):
            offered = [column for column in columns if column not in pool.options]
            self._bindings.append(binding := bind(name, pool.parameters, offered, answer_column))
            wanted.needs.update(binding.positional)
            for key, value in binding.keywords.items():
                (wanted.needs if key in pool.parameters.named else wanted.others).add(value)
        return wanted

    def score(self, samples: Sequence[Sample], step: int = 0, steps: int = 0) -> list[Score]:
        if not samples:
            return []
        score = partial(self._score, samples=samples, step=step, steps=steps)
        with self._lock:  # a held-out evaluation may meet a batch that is sampled ahead
            results = list(self._threads.map(score, range(len(self._names))))
        return [self._sum(own) for own in zip(*results, strict=True)]

    def _sum(self, results: Sequence[dict[str, Any]]) -> Score:
        terms, extras = [], dict[str, Any]()
        for label, weight, result in zip(self._labels, self._weights, results, strict=True):
            if (score := result.pop("score")) is not None:
                terms.append(weight * score)
            if len(results) == 1:
                extras = result
            else:
                extras |= {label: score} | {f"{label}/{k}": v for k, v in result.items()}
        if not terms:
            warnings.warn("Every reward returned None for a sample, so it scores 0.", stacklevel=1)
        return Score(math.fsum(terms), extras)

    def _score(
        self, index: int, samples: Sequence[Sample], step: int, steps: int
    ) -> list[dict[str, Any]]:
        """Give each sample's `score` from one function, and its other keys."""
        name, binding = self._names[index], self._bindings[index]
        calls = binding.calls(samples, step, steps)
        outcomes = self._pools[index].run(calls, stop_at_timeout=self._on_timeout is None)
        batches = [samples] if binding.is_batch else [[sample] for sample in samples]
        results = []
        for batch, outcome in zip(batches, outcomes, strict=True):
            if outcome is not None:  # else another call failed
                results += self._results(name, binding, batch, outcome)
        if self._on_timeout is not None:
            results = [{"timed_out": False} | result for result in results]
        return results

    def _results(
        self, name: str, binding: Binding, batch: Sequence[Sample], outcome: Outcome
    ) -> list[dict[str, Any]]:
        about = f"for a batch of {len(batch)} samples" if binding.is_batch else _about(batch[0])
        hint = _BATCH_HINT if binding.is_batch else ""
        if "failure" in outcome:
            raise LowrollError(
                f"The reward {name!r} {outcome['failure']}, {about}: {outcome['detail']}{hint}"
            )
        if "timed_out" in outcome:
            slow = f"The reward {name!r} took more than {self._timeout:g} s"
            if self._on_timeout is None:
                raise LowrollError(
                    f"{slow}, {about}. Raise reward_timeout, or set reward_on_timeout to the "
                    "score that such a sample gets."
                )
            warnings.warn(f"{slow}, so samples score {self._on_timeout:g}.", stacklevel=1)
            return [{"score": self._on_timeout, "timed_out": True} for _ in batch]
        values = outcome["value"] if binding.is_batch else [outcome["value"]]
        if not isinstance(values, list) or len(values) != len(batch):
            raise LowrollError(
                f"The reward {name!r} must return a list with a score for each sample, not "
                f"{values!r:.60}, {about}.{_BATCH_HINT}"
            )
        columns = {k: v for k, v in outcome["columns"].items() if len(v) == len(batch)}
        return [
            outcome["metrics"]
            | {key: column[index] for key, column in columns.items()}
            | _checked(name, value, sample, may_abstain=binding.is_trl)
            for index, (sample, value) in enumerate(zip(batch, values, strict=True))
        ]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools:
            pool.close()


def _about(sample: Sample) -> str:
    where = f" ({sample.where})" if sample.where else ""
    return f"for the prompt {sample.prompt!r:.80}{where} and the text {sample.text!r:.80}"


def _checked(name: str, value: Any, sample: Sample, may_abstain: bool) -> dict[str, Any]:
    """Give what a function returned for a sample as a dictionary, with its `score`."""
    result = value if isinstance(value, dict) else {"score": value}
    if "score" not in result:
        raise LowrollError(
            f"The reward {name!r} returned a dictionary without the key 'score': {result!r:.80}, "
            f"{_about(sample)}."
        )
    score = result["score"]
    while isinstance(score, list) and len(score) == 1:  # a tensor of one element
        score = score[0]
    if may_abstain and (score is None or (isinstance(score, float) and math.isnan(score))):
        return result | {"score": None}
    if not isinstance(score, int | float) or not -_LARGEST < score < _LARGEST:
        raise LowrollError(
            f"The reward {name!r} must return a finite number, not {score!r:.40}, {_about(sample)}."
        )
    return result | {"score": float(score)}


def numbers_of(scores: Sequence[Score]) -> dict[str, list[float]]:
    """Collect the rewards, as `reward`, and each other key's numbers, for their means."""
    numbers: dict[str, list[float]] = {}
    for score in scores:
        extras = {key: value for key, value in score.extras.items() if key != "reward"}
        for key, value in ({"reward": score.value} | extras).items():
            if isinstance(value, int | float) and -_LARGEST < value < _LARGEST:
                numbers.setdefault(key, []).append(float(value))
    return numbers


def by_source(pairs: Iterable[tuple[str | None, T]]) -> dict[str, list[T]]:
    """Group values by their rows' `data_source`, leaving out those that have none."""
    groups: dict[str, list[T]] = {}
    for source, value in pairs:
        if source is not None:
            groups.setdefault(source, []).append(value)
    return groups
