"""A step's rollouts: sampled in groups, rewarded, and compared within each group."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import torch

from lowroll.errors import LowrollError
from lowroll.rewards.scoring import Score, collect_metrics, group_by_source
from lowroll.rollout import Rollout, turn_spans
from lowroll.sync import RolloutEngine
from lowroll.tasks.problems import Problem
from lowroll.train import grpo
from lowroll.train.config import Config
from lowroll.train.episodes import episode_metrics, has_failed
from lowroll.train.ranks import Ranks
from lowroll.train.task import Task
from lowroll.utils.isolation import warn
from lowroll.utils.progress import Advance

Metrics = dict[str, float]


@dataclass(frozen=True)
class RolloutGroup:
    """One prompt's samples. `scores` are the task's rewards; `rewards` include any penalty."""

    problem: Problem
    rollouts: list[Rollout]
    scores: list[Score]
    rewards: list[float]
    advantages: list[float]

    @property
    def is_useful(self) -> bool:
        """Whether its scores differ. DAPO's dynamic sampling drops the groups where they do not."""
        return len({self.scores[index].value for index in _intact(self.rollouts)}) > 1

    @property
    def trained(self) -> list[tuple[Rollout, float]]:
        """The rollouts to train on, each with its advantage."""
        return [(self.rollouts[index], self.advantages[index]) for index in _intact(self.rollouts)]


@dataclass
class GroupSampler:
    """A sampler of scored groups, whose prompts are divided among the `ranks`.

    `drawn` counts the prompts so far. Together with the seed, it decides all that is sampled next.
    """

    config: Config
    task: Task
    engine: RolloutEngine
    ranks: Ranks
    progress: Advance
    drawn: int

    def sample(self, step: int) -> tuple[list[RolloutGroup], Metrics]:
        """Sample the batch that follows `step` steps.

        With `filter_groups`, groups with all scores equal are replaced while tries last.
        """
        batch_size = self.config.rollout.prompts
        filters = self.config.grpo.filter_groups
        groups = self._next_groups(step)
        for _ in range(self.config.grpo.max_num_gen_batches - 1 if filters else 0):
            if sum(group.is_useful for group in groups) < batch_size:
                groups += self._next_groups(step)
        useful = [group for group in groups if group.is_useful]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        metrics = _score_metrics(groups) | {
            "critic/rewards/mean": fmean(reward for group in groups for reward in group.rewards),
            "response_length/mean": fmean(int(rollout.mask.sum()) for rollout in rollouts),
            "response_length/clip_ratio": fmean(r.finish_reason == "length" for r in rollouts),
            "prompt_length/mean": fmean(len(rollout.prompt_ids) for rollout in rollouts),
            "train/num_gen_batches": len(groups) // batch_size,
            "train/useful_groups": len(useful) / len(groups),
        }
        if self.config.task.has_episodes:
            metrics |= episode_metrics(rollouts)
        batch = (useful if filters and useful else groups)[:batch_size]
        if not any(group.trained for group in batch):
            raise LowrollError(
                f"All {batch_size * self.config.rollout.n:,} samples of step {step + 1} ended with "
                "an error, so there is nothing to learn from. The warning above gives the cause."
            )
        return batch, metrics

    def evaluate(self, step: int) -> Metrics:
        """Return the engine's mean rewards on the held-out problems, always with the same seed."""
        config = self.config.eval
        groups = self._generate(self.task.held_out, step, config.n, temperature=config.temperature)
        scored = self.ranks.all_gather(_scores_with_sources(groups))
        overall = {self.task.name: [score for _, score in scored]}
        metrics = {}
        for source, scores in (group_by_source(scored) | overall).items():
            for key, values in collect_metrics(scores).items():
                section = "val-core" if key in ("reward", "acc") else "val-aux"
                metrics[f"{section}/{source}/{key}/mean@{config.n}"] = fmean(values)
        # A prompt's samples are alike, so the standard error is taken over the prompts.
        means = self.ranks.all_gather([fmean(s.value for s in group.scores) for group in groups])
        if len(means) > 1:
            name = f"val-aux/{self.task.name}/reward/stderr@{config.n}"
            metrics[name] = stdev(means) / len(means) ** 0.5
        return metrics

    def _next_groups(self, step: int) -> list[RolloutGroup]:
        """Draw the next prompts, and return every rank's groups for them."""
        problems = self.task.draw(self.drawn, self.config.rollout.prompts)
        seed = (self.config.seed << 32) + self.drawn
        config = self.config
        groups = self._generate(
            problems, step, config.rollout.n, seed=seed, top_logprobs=config.top_logprobs
        )
        self.drawn += len(problems)
        return self.ranks.all_gather(groups)

    def _generate(
        self, problems: list[Problem], step: int, n: int, **settings: Any
    ) -> list[RolloutGroup]:
        """Sample and score this rank's share of the problems, as a single rank would have."""
        share = self.ranks.local_range(len(problems))
        local = problems[share.start : share.stop]
        rollouts, scores = self.task.play(
            self.engine,
            local,
            step,
            n,
            first_prompt_index=share.start,
            progress=lambda tokens: self.progress(tokens * self.ranks.world_size),
            **self.config.rollout.sampling | settings,
        )
        if aborted := sum(rollout.finish_reason == "abort" for rollout in rollouts):
            warn(f"A pause or a sync of the server aborted {aborted:,} of the samples.")
        return [
            self._make_group(problem, rollouts[start : start + n], scores[start : start + n])
            for problem, start in zip(local, range(0, len(rollouts), n), strict=True)
        ]

    def _make_group(
        self, problem: Problem, rollouts: list[Rollout], scores: list[Score]
    ) -> RolloutGroup:
        """Add the length penalty to one prompt's scores, and compute their advantages."""
        max_tokens = self.config.rollout.max_tokens
        # `max_tokens` bounds each turn, so the penalty is that of the turn nearest to it.
        lengths = (max(map(len, turn_spans(rollout)), default=0) for rollout in rollouts)
        rewards = [
            score.value + grpo.overlong_reward(length, max_tokens, self.config.grpo)
            for score, length in zip(scores, lengths, strict=True)
        ]
        in_fp64 = torch.tensor(rewards, dtype=torch.float64)
        advantages = torch.zeros_like(in_fp64)
        if len(compared := _intact(rollouts)) > 1:
            by_std = self.config.grpo.norm_adv_by_std_in_grpo
            advantages[compared] = grpo.advantages(in_fp64[compared], by_std)
        return RolloutGroup(problem, rollouts, scores, rewards, advantages.tolist())


def _intact(rollouts: list[Rollout]) -> list[int]:
    """Index those that have not failed. The others say nothing of the policy, and may be empty."""
    return [index for index, rollout in enumerate(rollouts) if not has_failed(rollout)]


def _scores_with_sources(groups: list[RolloutGroup]) -> list[tuple[str | None, Score]]:
    return [(group.problem.data_source, score) for group in groups for score in group.scores]


def _score_metrics(groups: list[RolloutGroup]) -> Metrics:
    """Average the scores and their other keys, over all samples and for each data source."""
    scored = _scores_with_sources(groups)
    subsets = {f"{source}/": scores for source, scores in group_by_source(scored).items()}
    metrics = {}
    for prefix, scores in ({"": [score for _, score in scored]} | subsets).items():
        for key, values in collect_metrics(scores).items():
            name = f"critic/score/{prefix}" if key == "reward" else f"reward_extra/{prefix}{key}/"
            metrics[f"{name}mean"] = fmean(values)
    return metrics
