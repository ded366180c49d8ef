"""A step's rollouts: sampled in groups, rewarded, and compared within each group."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from lowroll.engine import Engine
from lowroll.remote import Remote
from lowroll.rewards.scoring import Score, by_source, numbers_of
from lowroll.rollout import Rollout
from lowroll.tasks.problems import Problem
from lowroll.train import grpo
from lowroll.train.config import Config
from lowroll.train.ranks import Ranks
from lowroll.train.task import Task

Metrics = dict[str, float]


@dataclass(frozen=True)
class Group:
    """One prompt's samples. `scores` are the task's rewards; `rewards` include any penalty."""

    problem: Problem
    rollouts: list[Rollout]
    scores: list[Score]
    rewards: list[float]
    advantages: list[float]

    @property
    def is_useful(self) -> bool:
        return len({score.value for score in self.scores}) > 1


class Sampler:
    """`drawn` counts the prompts so far. It and the seed decide all that is sampled next."""

    def __init__(
        self,
        config: Config,
        task: Task,
        engine: Engine | Remote,
        ranks: Ranks,
        progress: Callable[[int], object],
    ) -> None:
        self._config, self._task, self._engine, self._progress = config, task, engine, progress
        self._ranks, self.drawn = ranks, 0

    def sample(self, step: int) -> tuple[list[Group], Metrics]:
        """Sample the batch that follows `step` steps.

        With `filter_groups`, groups with all scores equal are replaced while tries last.
        """
        config, wanted = self._config.grpo, self._config.rollout.prompts
        every = self._next_groups(step)
        for _ in range(config.max_num_gen_batches - 1 if config.filter_groups else 0):
            if sum(group.is_useful for group in every) < wanted:
                every += self._next_groups(step)
        useful = [group for group in every if group.is_useful]
        rollouts = [rollout for group in every for rollout in group.rollouts]
        metrics = {
            "critic/rewards/mean": fmean(x for group in every for x in group.rewards),
            "response_length/mean": fmean(len(rollout.token_ids) for rollout in rollouts),
            "response_length/clip_ratio": fmean(r.finish_reason == "length" for r in rollouts),
            "prompt_length/mean": fmean(len(rollout.prompt_ids) for rollout in rollouts),
            "train/num_gen_batches": len(every) // wanted,
            "train/useful_groups": len(useful) / len(every),
        }
        metrics = _training_metrics(every) | metrics
        return useful[:wanted] if config.filter_groups and useful else every[:wanted], metrics

    def _groups(self, problems: list[Problem], step: int, n: int, **settings: Any) -> list[Group]:
        """Sample and score this rank's share of the problems, as one rank would have."""
        share = self._ranks.share(len(problems))
        own = problems[share.start : share.stop]
        rollouts = self._engine.generate(
            [problem.ids for problem in own],
            n=n,
            first_prompt_index=share.start,
            progress=lambda tokens: self._progress(tokens * self._ranks.count),
            **self._config.rollout.sampling | settings,
        )
        samples = [own[i // n].sample(r.text, r.token_ids) for i, r in enumerate(rollouts)]
        scores = self._task.reward.score(samples, step, self._config.steps)
        spans = (slice(start, start + n) for start in range(0, len(rollouts), n))
        return [self._group(p, rollouts[s], scores[s]) for p, s in zip(own, spans, strict=True)]

    def _next_groups(self, step: int) -> list[Group]:
        config = self._config
        problems = self._task.draw(self.drawn, config.rollout.prompts)
        seed = (config.seed << 32) + self.drawn
        groups = self._groups(problems, step, config.rollout.n, seed=seed)
        self.drawn += len(problems)
        return self._ranks.gather(groups)

    def _group(self, problem: Problem, rollouts: list[Rollout], scores: list[Score]) -> Group:
        config, limit = self._config.grpo, self._config.rollout.max_tokens
        rewards = [
            score.value + grpo.overlong_reward(len(rollout.token_ids), limit, config)
            for score, rollout in zip(scores, rollouts, strict=True)
        ]
        exact = torch.tensor(rewards, dtype=torch.float64)
        advantages = grpo.advantages(exact, config.norm_adv_by_std_in_grpo)
        return Group(problem, rollouts, scores, rewards, advantages.tolist())

    def evaluate(self, step: int) -> Metrics:
        """Give the engine's mean rewards on the held-out problems, always with the same seed."""
        config, metrics = self._config.eval, Metrics()
        groups = self._groups(self._task.held_out, step, config.n, temperature=config.temperature)
        scored = self._ranks.gather(_scored(groups))
        overall = {self._task.name: [score for _, score in scored]}
        for source, scores in (by_source(scored) | overall).items():
            for key, values in numbers_of(scores).items():
                section = "val-core" if key in ("reward", "acc") else "val-aux"
                metrics[f"{section}/{source}/{key}/mean@{config.n}"] = fmean(values)
        return metrics


def _scored(groups: list[Group]) -> list[tuple[str | None, Score]]:
    return [(group.problem.data_source, score) for group in groups for score in group.scores]


def _training_metrics(groups: list[Group]) -> Metrics:
    """Average the scores and their other keys, over all samples and for each data source."""
    scored, metrics = _scored(groups), Metrics()
    subsets = {f"{source}/": scores for source, scores in by_source(scored).items()}
    for prefix, scores in ({"": [score for _, score in scored]} | subsets).items():
        for key, values in numbers_of(scores).items():
            name = f"critic/score/{prefix}" if key == "reward" else f"reward_extra/{prefix}{key}/"
            metrics[f"{name}mean"] = fmean(values)
    return metrics
