"""A step's rollouts: sampled in groups, rewarded, and compared within each group."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from lowroll.engine import Engine
from lowroll.remote import Remote
from lowroll.rollout import Rollout
from lowroll.train import grpo
from lowroll.train.config import Config
from lowroll.train.ranks import Ranks
from lowroll.train.task import Problem, Task

Metrics = dict[str, float]


@dataclass(frozen=True)
class Group:
    """One prompt's samples. `scores` are the task's rewards; `rewards` include any penalty."""

    rollouts: list[Rollout]
    scores: list[float]
    rewards: list[float]
    advantages: list[float]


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

    def sample(self) -> tuple[list[Group], Metrics]:
        """With `filter_groups`, groups with all scores equal are replaced while tries last."""
        config, wanted = self._config.grpo, self._config.rollout.prompts
        every = self._next_groups()
        useful = [group for group in every if len(set(group.scores)) > 1]
        for _ in range(config.max_num_gen_batches - 1 if config.filter_groups else 0):
            if len(useful) < wanted:
                every += (more := self._next_groups())
                useful += [group for group in more if len(set(group.scores)) > 1]
        rollouts = [rollout for group in every for rollout in group.rollouts]
        metrics = {
            "critic/score/mean": fmean(x for group in every for x in group.scores),
            "critic/rewards/mean": fmean(x for group in every for x in group.rewards),
            "response_length/mean": fmean(len(rollout.token_ids) for rollout in rollouts),
            "response_length/clip_ratio": fmean(r.finish_reason == "length" for r in rollouts),
            "prompt_length/mean": fmean(len(rollout.prompt_ids) for rollout in rollouts),
            "train/num_gen_batches": len(every) // wanted,
            "train/useful_groups": len(useful) / len(every),
        }
        return useful[:wanted] if config.filter_groups and useful else every[:wanted], metrics

    def _sampled(
        self, problems: list[Problem], n: int, **settings: Any
    ) -> list[tuple[Problem, list[Rollout]]]:
        """This rank's share of the problems, with the samples that one rank would have drawn."""
        share = self._ranks.share(len(problems))
        own = problems[share.start : share.stop]
        rollouts = self._engine.generate(
            [problem.ids for problem in own],
            n=n,
            first_prompt_index=share.start,
            progress=lambda tokens: self._progress(tokens * self._ranks.count),
            **self._config.rollout.sampling | settings,
        )
        return [(problem, rollouts[i * n :][:n]) for i, problem in enumerate(own)]

    def _next_groups(self) -> list[Group]:
        config = self._config
        problems = self._task.draw(self.drawn, config.rollout.prompts)
        sampled = self._sampled(problems, config.rollout.n, seed=(config.seed << 32) + self.drawn)
        self.drawn += len(problems)
        return self._ranks.gather([self._group(*pair) for pair in sampled])

    def _group(self, problem: Problem, rollouts: list[Rollout]) -> Group:
        config, limit = self._config.grpo, self._config.rollout.max_tokens
        scores = [self._task.reward(problem, rollout.text) for rollout in rollouts]
        rewards = [
            score + grpo.overlong_reward(len(rollout.token_ids), limit, config)
            for score, rollout in zip(scores, rollouts, strict=True)
        ]
        exact = torch.tensor(rewards, dtype=torch.float64)
        advantages = grpo.advantages(exact, config.norm_adv_by_std_in_grpo)
        return Group(rollouts, scores, rewards, advantages.tolist())

    def evaluate(self) -> Metrics:
        """The engine's mean reward on the held-out problems, always with the same seed."""
        config = self._config.eval
        sampled = self._sampled(self._task.held_out, config.n, temperature=config.temperature)
        own = [self._task.reward(problem, r.text) for problem, samples in sampled for r in samples]
        return {
            f"val-core/{self._task.name}/reward/mean@{config.n}": fmean(self._ranks.gather(own))
        }
