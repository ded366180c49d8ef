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
from lowroll.rewards.forms import Outcome, RewardInput
from lowroll.rewards.pool import WorkerPool

T = TypeVar("T")
Result = dict[str, Any]
"""One function's verdict on one sample: its `score`, and any other keys that it reported."""

DEFAULT_WORKERS = 8
DEFAULT_TIMEOUT_SECONDS = 300.0
_BATCH_HINT = " (Plural names, such as `completions`, make it a function of a whole batch.)"


@dataclass(frozen=True)
class Score:
    """A sample's reward, and whatever else its functions reported, such as `acc`."""

    value: float
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RewardColumns:
    """The values that a reward names, and the optional ones that only its `**kwargs` would take."""

    required: set[str]
    optional: set[str] = field(default_factory=set)

    def __or__(self, other: "RewardColumns") -> "RewardColumns":
        return RewardColumns(self.required | other.required, self.optional | other.optional)


class Reward(Protocol):
    """The interface of a reward, as training and evaluation use it."""

    def bind(self, columns: Collection[str], answer_column: str | None) -> RewardColumns:
        """Fit the reward to a task's columns, or refuse."""

    def score(self, samples: Sequence[RewardInput], step: int = 0, steps: int = 0) -> list[Score]:
        """Score samples that were drawn after `step` of a run's `steps`."""

    def close(self) -> None:
        """Stop the reward's workers."""


@dataclass(frozen=True)
class BuiltInReward:
    """A built-in task's reward, which compares a sample's text with its answer."""

    is_right: Callable[[str, str], bool]

    def bind(self, columns: Collection[str], answer_column: str | None) -> RewardColumns:
        return RewardColumns({ANSWER})

    def score(self, samples: Sequence[RewardInput], step: int = 0, steps: int = 0) -> list[Score]:
        return [Score(float(self.is_right(each.text, each.values[ANSWER]))) for each in samples]

    def close(self) -> None:
        """Do nothing, as a built-in reward has no workers."""


class CustomReward:
    """The weighted sum of the user's reward functions. Each is imported at once, in a worker.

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
        workers: int = DEFAULT_WORKERS,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        on_timeout: float | None = None,
    ) -> None:
        if weights and len(weights) != len(names):
            raise LowrollError(f"There are {len(names)} rewards, and {len(weights)} weights.")
        if not all(map(_is_finite, (*weights, on_timeout or 0))):
            raise LowrollError("A reward's weight, and its score on a timeout, must be finite.")
        self._names = names
        self._weights = weights or [1.0] * len(names)
        # The total goes by the name `reward`, so a function of that name keeps its file's too.
        labels = [name if name.endswith(":reward") else name.rpartition(":")[2] for name in names]
        self._labels = labels if len(set(labels)) == len(labels) else names
        self._timeout = timeout
        self._on_timeout = on_timeout
        self._pools: list[WorkerPool] = []
        self._bindings: list[Binding] = []
        self._threads = ThreadPoolExecutor(len(names), "lowroll-rewards")
        self._lock = threading.Lock()
        try:
            for name in names:
                self._pools.append(WorkerPool(name, options or {}, workers, timeout))
            taken = {key for pool in self._pools for key in pool.options}
            if unused := short_list([repr(key) for key in options or {} if key not in taken]):
                raise LowrollError(f"reward_kwargs has {unused}, which no reward takes.")
        except BaseException:
            self.close()
            raise

    def bind(self, columns: Collection[str], answer_column: str | None) -> RewardColumns:
        self._bindings = []
        wanted = RewardColumns(set())
        for name, pool in zip(self._names, self._pools, strict=True):
            offered = [column for column in columns if column not in pool.options]
            binding = bind(name, pool.signature, offered, answer_column)
            self._bindings.append(binding)
            wanted.required.update(binding.positional)
            for key, value in binding.keywords.items():
                names = wanted.required if key in pool.signature.named else wanted.optional
                names.add(value)
        return wanted

    def score(self, samples: Sequence[RewardInput], step: int = 0, steps: int = 0) -> list[Score]:
        if not samples:
            return []
        run = partial(self._run_function, samples=samples, step=step, steps=steps)
        with self._lock:  # A held-out evaluation may meet a batch that is sampled ahead.
            by_function = list(self._threads.map(run, range(len(self._names))))
        return [self._weighted_sum(results) for results in zip(*by_function, strict=True)]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools:
            pool.close()

    def _weighted_sum(self, results: Sequence[Result]) -> Score:
        """Add up one sample's results. With several functions, their labels prefix their keys."""
        terms = []
        extras: dict[str, Any] = {}
        for label, weight, result in zip(self._labels, self._weights, results, strict=True):
            if (score := result.pop("score")) is not None:
                terms.append(weight * score)
            extras |= {label: score} | {f"{label}/{key}": value for key, value in result.items()}
        if not terms:
            warnings.warn("Every reward returned None for a sample, so it scores 0.", stacklevel=1)
        return Score(math.fsum(terms), results[0] if len(results) == 1 else extras)

    def _run_function(
        self, index: int, samples: Sequence[RewardInput], step: int, steps: int
    ) -> list[Result]:
        """Return each sample's result from the `index`th function."""
        binding = self._bindings[index]
        calls = binding.make_calls(samples, step, steps)
        outcomes = self._pools[index].run(calls, stop_at_timeout=self._on_timeout is None)
        batches = [samples] if binding.is_batch else [[sample] for sample in samples]
        results = []
        for batch, outcome in zip(batches, outcomes, strict=True):
            if outcome is not None:  # Otherwise another call failed, and its outcome will raise.
                results += self._unpack(self._names[index], binding, batch, outcome)
        if self._on_timeout is not None:
            results = [{"timed_out": False} | result for result in results]
        return results

    def _unpack(
        self, name: str, binding: Binding, batch: Sequence[RewardInput], outcome: Outcome
    ) -> list[Result]:
        """Turn one call's outcome into a result for each of its samples, or raise its failure."""
        about = f"for a batch of {len(batch)} samples" if binding.is_batch else _describe(batch[0])
        if failure := outcome.get("failure"):
            hint = _BATCH_HINT if binding.is_batch else ""
            raise LowrollError(f"The reward {name!r} {failure}, {about}: {outcome['detail']}{hint}")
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
            | _parse_result(name, values[index], sample, may_abstain=binding.is_trl)
            for index, sample in enumerate(batch)
        ]


def _parse_result(name: str, value: Any, sample: RewardInput, may_abstain: bool) -> Result:
    """Check what a function returned for a sample: a number, or a dictionary with a `score`."""
    result = value if isinstance(value, dict) else {"score": value}
    if "score" not in result:
        raise LowrollError(
            f"The reward {name!r} returned a dictionary without the key 'score': {result!r:.80}, "
            f"{_describe(sample)}."
        )
    score = result["score"]
    while isinstance(score, list) and len(score) == 1:  # It was a tensor of one element.
        score = score[0]
    if may_abstain and (score is None or (isinstance(score, float) and math.isnan(score))):
        return result | {"score": None}
    if not _is_finite(score):
        raise LowrollError(
            f"The reward {name!r} must return a finite number, not {score!r:.40}, "
            f"{_describe(sample)}."
        )
    return result | {"score": float(score)}


def _describe(sample: RewardInput) -> str:
    where = f" ({sample.where})" if sample.where else ""
    return f"for the prompt {sample.prompt!r:.80}{where} and the text {sample.text!r:.80}"


def _is_finite(value: object) -> bool:
    """Tell whether a value is a number that stays finite in fp32, also when many are summed."""
    return isinstance(value, int | float) and abs(value) < 1e30


def collect_metrics(scores: Sequence[Score]) -> dict[str, list[float]]:
    """Collect the rewards, as `reward`, and each other key's numbers, for their means."""
    numbers: dict[str, list[float]] = {}
    for score in scores:
        extras = {key: value for key, value in score.extras.items() if key != "reward"}
        for key, value in ({"reward": score.value} | extras).items():
            if _is_finite(value):
                numbers.setdefault(key, []).append(float(value))
    return numbers


def group_by_source(pairs: Iterable[tuple[str | None, T]]) -> dict[str, list[T]]:
    """Group values by their rows' `data_source`, leaving out those that have none."""
    groups: dict[str, list[T]] = {}
    for source, value in pairs:
        if source is not None:
            groups.setdefault(source, []).append(value)
    return groups
