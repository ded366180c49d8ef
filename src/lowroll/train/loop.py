"""A run: sample, score, update, sync."""

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Protocol

import torch

from lowroll.checkpoint import load_tokenizer
from lowroll.errors import LowrollError
from lowroll.planning import Plan
from lowroll.train import checkpoints, inputs, models, records, samples
from lowroll.train.config import Config
from lowroll.train.learner import Learner
from lowroll.train.ranks import Ranks, joined
from lowroll.train.records import STEP, Records
from lowroll.train.rollout_buffer import RolloutBuffer
from lowroll.train.sampling import Group, Metrics
from lowroll.train.task import Task, opened

# Past these, verl's documentation expects training to suffer.
_ALARMS = {
    "rollout_corr/kl": ("beyond ±0.1", lambda value: abs(value) > 0.1),
    "rollout_corr/chi2_token": ("above 1", lambda value: value > 1),
    "rollout_corr/rollout_is_eff_sample_size": ("below 0.3", lambda value: value < 0.3),
}
_STEPS_WITHOUT_GRADIENT = 3


class Display(Protocol):
    def begin(self, activity: str, total: int | None = None) -> None: ...

    def advance(self, amount: int) -> None: ...

    def report(self, metrics: Metrics) -> None: ...

    def tell(self, text: str) -> None: ...


def train(config: Config, display: Display) -> Metrics:
    """Run, or go on from the last checkpoint in `config.out`. Returns the last step's metrics."""
    display.begin("Reading the task")
    with joined(config.device) as ranks, ExitStack() as stack:
        plan = models.checked_plan(config, ranks)
        task = stack.enter_context(opened(config))
        log = stack.enter_context(records.held(config, ranks.is_first))
        stack.enter_context(_deterministic())
        ranks.wait()
        run = Run(config, task, ranks, log, display)
        if run.done < config.steps:
            stack.enter_context(closing(run.start(plan)))
        else:
            display.tell(
                f"Nothing is left to do: {log.folder} has reached step {run.done}. Give more "
                "steps to go on, or another --out to start a new run."
            )
        while run.done < config.steps:
            run.step()
        return next(reversed(records.read_metrics(log.folder)), {})


class Run:
    """`done` counts the steps so far."""

    def __init__(
        self, config: Config, task: Task, ranks: Ranks, log: Records, display: Display
    ) -> None:
        self._config, self._task, self._log, self._display = config, task, log, display
        self._ranks, self._tokenizer = ranks, load_tokenizer(config.model)
        self._saved = checkpoints.Checkpoints(log.folder, config.checkpoint.keep)
        self.done, self._alarmed = 0, set[str]()
        self._evaluates = bool(config.eval.every and task.held_out)
        self._steps_without_gradient = 0
        if not (latest := self._saved.latest):
            log.check_nothing_was_saved()
        else:
            self.done = checkpoints.read_state(latest)["step"]
            for name in log.changed_inputs(task.digests) if self.done >= config.steps else ():
                warnings.warn(f"{name} has changed since this run was trained.", stacklevel=1)
            for key, (before, now) in log.changes().items():
                if self.done >= config.steps:
                    raise LowrollError(
                        f"{log.folder} holds a finished run with {key} = {before!r}. Give another "
                        "--out to start a new one, or more steps to go on."
                    )
                warnings.warn(
                    f"From step {self.done + 1}, {key} is {now!r}, not {before!r}.", stacklevel=1
                )

    def start(self, plan: Plan) -> RolloutBuffer:
        """Returns what must be closed at the end."""
        config, latest, advance = self._config, self._saved.latest, self._display.advance
        digests = inputs.digests(config, self._task)
        if latest:
            self._display.tell(f"Resuming after step {self.done} of {config.steps}, from {latest}.")
            for name in self._log.changed_inputs(digests):
                warnings.warn(
                    f"{name} has changed since this run last read it, so from step "
                    f"{self.done + 1} it is not the run that began. To start anew, give another "
                    "--out.",
                    stacklevel=1,
                )
        self._display.begin(f"Loading step {self.done}" if latest else "Loading")
        engine = models.build_engine(config, self._task, plan, self._ranks)
        build = partial(models.build_policy, config, engine, plan, self._ranks)
        policy = build(latest if latest and not config.lora.rank else config.model, trained=True)
        apart = config.grpo.kl_coef and not config.lora.rank
        reference = build(config.model, trained=False) if apart else None
        self._learner = Learner(config, policy, reference, self._ranks, advance)
        drawn = checkpoints.read_state(latest)["drawn"] if latest else 0
        self._supply = RolloutBuffer(config, self._task, engine, self._ranks, advance, drawn)
        if latest:
            checkpoints.restore(self._learner, latest)
        self._supply.sync(policy)
        self._log.start(self.done, digests)
        if self._evaluates and not latest:
            self._record({STEP: 0} | self._evaluate(0))
        return self._supply

    def step(self) -> None:
        config, step, started = self._config, self.done + 1, time.perf_counter()
        metrics: Metrics = {STEP: step}
        count = config.rollout.prompts * config.rollout.n

        with self._phase(metrics, "gen", "Sampling", count * config.rollout.max_tokens):
            groups, rewards = self._supply.take(self.done)
        self._log.add_samples(step, samples.chosen(groups, config.samples))
        with self._phase(metrics, "old_log_prob", "Scoring"):
            batches = self._learner.score(groups)
        with self._phase(metrics, "update_actor", "Updating", sum(map(len, batches))):
            metrics |= rewards | self._learner.update(batches, step)
        with self._phase(metrics, "update_weights", "Syncing"):
            self._supply.sync(self._learner.policy)

        metrics["timing_s/step"] = time.perf_counter() - started
        if self._evaluates and self._is_due(step, config.eval.every):
            metrics |= self._evaluate(step)
        self._record(metrics)
        self._check_gradient(groups, step)
        if self._is_due(step, config.checkpoint.every):
            self._display.begin("Saving")
            self._saved.save(self._learner, self._tokenizer, step, self._supply.drawn)
            self._log.note_saved(step)
        self.done = step

    def _check_gradient(self, groups: list[Group], step: int) -> None:
        """Warn once for each stretch of steps in which no sample was better than another."""
        has_gradient = any(any(group.advantages) for group in groups)
        self._steps_without_gradient = 0 if has_gradient else self._steps_without_gradient + 1
        if self._steps_without_gradient == min(_STEPS_WITHOUT_GRADIENT, self._config.steps):
            scores = sorted({score.value for group in groups for score in group.scores})
            same = f" (every score was {scores[0]:g})" if len(scores) == 1 else ""
            first = step + 1 - self._steps_without_gradient
            where = self._log.folder / "samples" if self._config.samples else "some samples"
            warnings.warn(
                f"No group has given a gradient since step {first}: each prompt's samples all had "
                f"the same reward{same}. Check the reward against {where}, and whether "
                "rollout.max_tokens lets the model finish.",
                stacklevel=1,
            )

    def _is_due(self, step: int, every: int) -> bool:
        return step == self._config.steps or (every > 0 and step % every == 0)

    def _evaluate(self, step: int) -> Metrics:
        config, metrics = self._config, Metrics()
        total = len(self._task.held_out) * config.eval.n * config.rollout.max_tokens
        with self._phase(metrics, "testing", "Evaluating", total):
            metrics |= self._supply.evaluate(step)
        return metrics

    @contextmanager
    def _phase(
        self, metrics: Metrics, name: str, activity: str, total: int | None = None
    ) -> Iterator[None]:
        self._display.begin(activity, total)
        started = time.perf_counter()
        yield
        metrics[f"timing_s/{name}"] = time.perf_counter() - started

    def _record(self, metrics: Metrics) -> None:
        self._log.add(metrics)
        self._display.report(metrics)
        for name, (bound, is_past) in _ALARMS.items():
            if name in metrics and is_past(metrics[name]) and name not in self._alarmed:
                self._alarmed.add(name)
                warnings.warn(
                    f"At step {metrics[STEP]}, {name} is {metrics[name]:.3g}, which is {bound}. "
                    "The mismatch may harm training: set mismatch.handling to exact, or keep more "
                    "tensors unquantized.",
                    stacklevel=1,
                )


@contextmanager
def _deterministic() -> Iterator[None]:
    """Some of torch's gradients are otherwise summed in whatever order its threads come."""
    settings = torch.utils.deterministic
    was = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode("warn")
    settings.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(was[0])
        settings.fill_uninitialized_memory = was[1]  # type: ignore[attr-defined]
