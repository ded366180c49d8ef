"""A step's rollouts: sampled in groups, rewarded, and compared within each group."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import torch

from lowroll.engine import Engine
from lowroll.rollout import Rollout
from lowroll.train import grpo
from lowroll.train.config import Config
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
        self, config: Config, task: Task, engine: Engine, progress: Callable[[int], object]
    ) -> None:
        self._config, self._task, self._engine, self._progress = config, task, engine, progress
        self.drawn = 0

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

    def _next_groups(self) -> list[Group]:
        config, n = self._config, self._config.rollout.n
        problems = self._task.draw(self.drawn, config.rollout.prompts)
        rollouts = self._engine.generate(
            [problem.ids for problem in problems],
            n=n,
            seed=(config.seed << 32) + self.drawn,
            progress=self._progress,
            **config.rollout.sampling,
        )
        self.drawn += len(problems)
        return [self._group(each, rollouts[i * n :][:n]) for i, each in enumerate(problems)]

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
        config, problems = self._config.eval, self._task.held_out
        sampling = self._config.rollout.sampling
        sampling["temperature"] = config.temperature
        prompts = [problem.ids for problem in problems]
        rollouts = self._engine.generate(prompts, n=config.n, progress=self._progress, **sampling)
        rewards = (
            self._task.reward(problems[i // config.n], r.text) for i, r in enumerate(rollouts)
        )
        return {f"val-core/{self._task.name}/reward/mean@{config.n}": fmean(rewards)}
