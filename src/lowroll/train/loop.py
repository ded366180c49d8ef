"""The training loop. Each step samples, scores, updates and syncs."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from lowroll.checkpoint import load_tokenizer
from lowroll.planning import Plan
from lowroll.train import checkpoints, models
from lowroll.train.config import Config
from lowroll.train.ranks import Ranks, init_distributed
from lowroll.train.rollout_buffer import RolloutBuffer
from lowroll.train.run_folder import STEP, RunFolder, input_digests, open_run_folder, read_metrics
from lowroll.train.sampling import Metrics, RolloutGroup
from lowroll.train.task import Task, open_task
from lowroll.train.trainer import PolicyTrainer
from lowroll.utils import runs
from lowroll.utils.isolation import warn
from lowroll.utils.progress import Progress

# Past these, verl's documentation expects training to suffer.
_MISMATCH_LIMITS = {
    "rollout_corr/kl": ("beyond ±0.1", lambda value: abs(value) > 0.1),
    "rollout_corr/chi2_token": ("above 1", lambda value: value > 1),
    "rollout_corr/rollout_is_eff_sample_size": ("below 0.3", lambda value: value < 0.3),
}
_MAX_STEPS_WITHOUT_GRADIENT = 3


class RunLogger(Progress, Protocol):
    """Shows a run to its user: the progress of each stage, each step's metrics, and messages."""

    def log_metrics(self, metrics: Metrics) -> None:
        """Show the metrics of a step that has just ended."""

    def log_message(self, text: str) -> None:
        """Show a line of text."""


def run_training(config: Config, logger: RunLogger) -> Metrics:
    """Train on this rank, resuming from any checkpoint in `config.out`. Return the last metrics."""
    logger.begin("Reading the task")
    with init_distributed(config.device) as ranks, ExitStack() as stack:
        config = models.with_implied_settings(config)
        plan = models.checked_plan(config, ranks)
        task = stack.enter_context(open_task(config))
        folder = stack.enter_context(open_run_folder(config, writes=ranks.is_rank_zero))
        _use_deterministic_algorithms(stack)
        ranks.barrier()
        run = Run(config, task, ranks, folder, logger)
        if run.global_step < config.steps:
            stack.enter_context(closing(run.load(plan)))
        else:
            logger.log_message(
                f"Nothing is left to do: {folder.path} has reached step {run.global_step}. Give "
                "more steps to go on, or another --out to start a new run."
            )
        while run.global_step < config.steps:
            run.step()
        rows = read_metrics(folder.path)
        return rows[-1] if rows else {}


@dataclass
class Run:
    """A training run on one rank. `global_step` counts its finished steps.

    The constructor verifies the latest checkpoint and the settings. No model is read until `load`.
    """

    config: Config
    task: Task
    ranks: Ranks
    folder: RunFolder
    logger: RunLogger

    def __post_init__(self) -> None:
        self._checkpoint = runs.latest(self.folder.path)
        self._resumed = checkpoints.read_state(self._checkpoint) if self._checkpoint else None
        self.global_step = self._resumed.step if self._resumed else 0
        self.folder.check_resume(self.global_step, self.task.digests)
        self._evaluates = bool(self.config.eval.every and self.task.held_out)
        self._warned_of = set[str]()
        self._steps_without_gradient = 0

    def step(self) -> None:
        """Sample, score, update and sync. Then evaluate and save, if either is due."""
        config = self.config
        step = self.global_step + 1
        metrics: Metrics = {STEP: step}
        total_tokens = config.rollout.prompts * config.rollout.n * config.max_sampled_tokens
        started = time.perf_counter()

        with self._timed(metrics, "gen", "Sampling", total_tokens):
            groups, reward_metrics = self._rollouts.next_batch(self.global_step)
        self.folder.add_samples(step, groups)
        with self._timed(metrics, "old_log_prob", "Scoring"):
            mini_batches = self._trainer.score(groups)
        with self._timed(metrics, "update_actor", "Updating", sum(map(len, mini_batches))):
            metrics |= reward_metrics | self._trainer.update(mini_batches, step)
        with self._timed(metrics, "update_weights", "Syncing"):
            self._rollouts.sync(self._trainer.policy)

        metrics["timing_s/step"] = time.perf_counter() - started
        if self._evaluates and self._is_due(step, config.eval.every):
            metrics |= self._evaluate(step)
        self._log(metrics)
        self._check_gradient(groups, step)
        if self._is_due(step, config.checkpoint.every):
            self.logger.begin("Saving")
            drawn = self._rollouts.drawn
            checkpoints.save(self.folder.path, self._trainer, self._tokenizer, step, drawn)
            self.folder.write_run_json(saved_step=step)
        self.global_step = step

    def load(self, plan: Plan) -> RolloutBuffer:
        """Build the engine and the trainer, and sync them. The caller closes the result."""
        config = self.config
        checkpoint = self._checkpoint
        step = self.global_step
        self._tokenizer = load_tokenizer(config.model)
        digests = input_digests(config, self.task.digests)
        if checkpoint:
            self.logger.log_message(
                f"Resuming after step {step} of {config.steps}, from {checkpoint}."
            )
            for name in self.folder.changed_inputs(digests):
                warn(
                    f"{name} has changed since this run last read it, so from step {step + 1} it "
                    "is not the run that began. To start anew, give another --out."
                )
        self.logger.begin(f"Loading step {step}" if checkpoint else "Loading")
        engine = models.build_engine(config, self.task, plan, self.ranks)
        build = partial(models.build_policy, config, engine, plan, self.ranks)
        # LoRA never changes the base weights, so the policy is its own reference model.
        is_lora = config.lora.rank > 0
        source = checkpoint if checkpoint and not is_lora else config.model
        if config.lora.merge:
            policy = build(source, trained=True)
        else:
            policy = models.build_lora_policy(config, self.task, engine, plan)
        needs_reference = config.grpo.kl_coef > 0 and not is_lora
        reference = build(config.model, trained=False) if needs_reference else None
        advance = self.logger.advance
        self._trainer = PolicyTrainer(config, policy, reference, self.ranks, advance)
        drawn = self._resumed.drawn if self._resumed else 0
        self._rollouts = RolloutBuffer(config, self.task, engine, self.ranks, advance, drawn)
        if checkpoint and self._resumed:
            checkpoints.restore(self._trainer, checkpoint, self._resumed)
        self._rollouts.sync(policy)
        self.folder.start(step, digests)
        if self._evaluates and not checkpoint:
            self._log({STEP: 0} | self._evaluate(0))
        return self._rollouts

    def _is_due(self, step: int, every: int) -> bool:
        """Say whether a step is the last, or a multiple of a period that is not 0."""
        return step == self.config.steps or (every > 0 and step % every == 0)

    def _evaluate(self, step: int) -> Metrics:
        """Sample the held-out prompts, and return their rewards and the time taken."""
        metrics = Metrics()
        total_tokens = len(self.task.held_out) * self.config.eval.n * self.config.max_sampled_tokens
        with self._timed(metrics, "testing", "Evaluating", total_tokens):
            metrics |= self._rollouts.evaluate(step)
        return metrics

    @contextmanager
    def _timed(
        self, metrics: Metrics, name: str, stage: str, total: int | None = None
    ) -> Iterator[None]:
        """Show a stage's progress, and add its duration to `metrics` under verl's name for it."""
        self.logger.begin(stage, total)
        started = time.perf_counter()
        yield
        metrics[f"timing_s/{name}"] = time.perf_counter() - started

    def _log(self, metrics: Metrics) -> None:
        """Store and show a step's metrics, and warn once of each that shows a large mismatch."""
        self.folder.add_metrics(metrics)
        self.logger.log_metrics(metrics)
        for name, (limit, is_past) in _MISMATCH_LIMITS.items():
            if name in metrics and is_past(metrics[name]) and name not in self._warned_of:
                self._warned_of.add(name)
                warn(
                    f"At step {metrics[STEP]}, {name} is {metrics[name]:.3g}, which is {limit}. "
                    "The mismatch may harm training: set mismatch.handling to exact, or keep more "
                    "tensors unquantized."
                )

    def _check_gradient(self, groups: list[RolloutGroup], step: int) -> None:
        """Warn once for each stretch of steps in which every advantage was zero."""
        has_gradient = any(any(group.advantages) for group in groups)
        self._steps_without_gradient = 0 if has_gradient else self._steps_without_gradient + 1
        if self._steps_without_gradient == min(_MAX_STEPS_WITHOUT_GRADIENT, self.config.steps):
            scores = sorted({score.value for group in groups for score in group.scores})
            same = f" (every score was {scores[0]:g})" if len(scores) == 1 else ""
            since = step + 1 - self._steps_without_gradient
            samples = self.folder.path / "samples" if self.config.samples else "some samples"
            warn(
                f"No group has given a gradient since step {since}: each prompt's samples all had "
                f"the same reward{same}. Check the reward against {samples}, and whether "
                "rollout.max_tokens lets the model finish."
            )


def _use_deterministic_algorithms(stack: ExitStack) -> None:
    """Switch to torch's deterministic kernels until `stack` is closed.

    The others sum gradients in the order in which threads come, so a resumed run would differ.
    """
    flags: Any = torch.utils.deterministic  # whose attributes are set at run time
    stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    stack.callback(setattr, flags, "fill_uninitialized_memory", flags.fill_uninitialized_memory)
    torch.set_deterministic_debug_mode("warn")
    flags.fill_uninitialized_memory = False
