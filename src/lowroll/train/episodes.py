"""A task of several turns: preparing its prompts, and playing and scoring its episodes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from lowroll.checkpoint import load_tokenizer
from lowroll.conversation import ResponseFormat
from lowroll.episodes import PerEpisode, run_episodes
from lowroll.errors import LowrollError
from lowroll.rewards.binding import ENVIRONMENT, MESSAGES
from lowroll.rewards.forms import EpisodeInput, RewardInput
from lowroll.rewards.scoring import Reward, RewardColumns, Score
from lowroll.rewards.snapshot import Snapshot
from lowroll.rollout import Rollout, turn_spans
from lowroll.sync import RolloutEngine
from lowroll.tasks.encoding import as_chat
from lowroll.tasks.problems import Problem
from lowroll.train.config import Config
from lowroll.train.environments import Environments, Episode
from lowroll.utils.isolation import warn

NO_PROMPT = "?"
"""What stands for the prompt, until `reset` gives it, in a task that has no prompts of its own."""


class Episodes:
    """The episodes of a task with tools or an environment.

    The `reward` scores them, beside the environments' own `get_reward`. With that it may be None.
    """

    def __init__(self, config: Config, environments: Environments, reward: Reward | None) -> None:
        self._config = config
        self._reward = reward
        self._environments = environments
        self._has_prompts = bool(config.task.name or config.task.prompts)
        self._gives_environments = False
        if not (reward or environments.may_own_reward):
            raise _no_reward()
        tokenizer = load_tokenizer(config.model)
        if tokenizer is None or not tokenizer.chat_template:
            raise LowrollError(f"Episodes need a chat template, and {config.model} has none.")
        self._tokenizer = tokenizer

    def bind(self, columns: Collection[str], answer_column: str | None) -> RewardColumns:
        """Fit the reward and the environments to a task's columns, or refuse."""
        wanted = self._environments.bind(columns)
        if self._reward:
            has_objects = self._config.task.has_environments
            offered = [*columns, MESSAGES, *([ENVIRONMENT] if has_objects else [])]
            wanted |= self._reward.bind(offered, answer_column)
        self._gives_environments = ENVIRONMENT in wanted.required | wanted.optional
        return wanted

    def prepare(self, problems: Sequence[Problem]) -> list[Problem]:
        """Give each problem's chat the tools that its episodes will be shown."""
        rows = [problem.row for problem in problems]
        if not self._config.task.environment and any(row.chat.tools for row in rows):
            warn("The model is shown the task's own tools, and not those of the column 'tools'.")
        shown = list(map(self._environments.shown_tools, problems))
        if any(shown):
            ResponseFormat(self._tokenizer).require_tools()
        return [
            replace(problem, row=replace(row, chat=replace(row.chat, tools=tools)))
            for problem, row, tools in zip(problems, rows, shown, strict=True)
        ]

    def play(
        self, engine: RolloutEngine, problems: Sequence[Problem], step: int, n: int, **settings: Any
    ) -> tuple[list[Rollout], list[Score]]:
        """Sample and score `n` episodes of each problem. One that has failed scores 0."""
        rollout = self._config.rollout
        episodes = [
            Episode(problem, as_chat(problem.row.prompt if self._has_prompts else ""))
            for problem in problems
            for _ in range(n)
        ]
        for episode in episodes:  # in order, so that timing never decides which object is whose
            self._environments.lease(episode)
        rollouts = run_episodes(
            engine,
            [as_chat(problem.row.prompt) for problem in problems],
            PerEpisode(lambda index, _: self._environments.setup(episodes[index])),
            n=n,
            tokenizer=self._tokenizer,
            max_turns=rollout.max_turns,
            timeout=rollout.tool_timeout,
            max_tool_output=rollout.max_tool_output,
            **settings,
        )
        ended = [i for i, each in enumerate(rollouts) if not has_failed(each)]
        samples = [self._reward_input(episodes[i], rollouts[i]) for i in ended]
        given = self._reward.score(samples, step, self._config.steps) if self._reward else None
        scores = [Score(0.0)] * len(rollouts)
        for number, index in enumerate(ended):
            scores[index] = _with_own_score(given[number] if given else None, episodes[index])
            self._environments.release(episodes[index])
        return rollouts, scores

    def _reward_input(self, episode: Episode, rollout: Rollout) -> RewardInput:
        transcript = self._tokenizer.decode(
            rollout.token_ids,
            skip_special_tokens=self._config.rollout.skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        seen = EpisodeInput(
            opening=episode.opening,
            replies=(rollout.messages or [])[len(episode.opening) :],
            transcript=str(transcript),
            environment=Snapshot(episode.environment) if self._gives_environments else None,
        )
        sample = episode.problem.reward_input(rollout.text, rollout.token_ids)
        prompt = sample.prompt if self._has_prompts else episode.opening[-1]["content"]
        return replace(sample, prompt=prompt, episode=seen)


def _with_own_score(score: Score | None, episode: Episode) -> Score:
    """Add what an environment's `get_reward` gave, and report it under its class's name."""
    if (own := episode.own_score) is None:
        if score is None:
            raise _no_reward()
        return score
    score = score or Score(0.0)
    return Score(score.value + own, score.extras | {type(episode.environment).__name__: own})


def _no_reward() -> LowrollError:
    return LowrollError(
        "Nothing scores these episodes. Give a task.reward, such as 'rewards.py:score', or give "
        "every environment a method get_reward()."
    )


def has_failed(rollout: Rollout) -> bool:
    """Tell whether its environment or its server broke a rollout off, so that it is left out."""
    return rollout.finish_reason in ("error", "abort")


def episode_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Average the episodes' turns, their tool calls, and how often they did not end as meant."""

    def count_calls(rollout: Rollout) -> int:
        turns = [message for message in rollout.messages or () if message["role"] == "assistant"]
        sampled = turns[-len(turn_spans(rollout)) :]  # the prompt may hold earlier ones
        return sum(len(message.get("tool_calls") or ()) for message in sampled)

    return {
        "episodes/turns/mean": fmean(len(turn_spans(rollout)) for rollout in rollouts),
        "episodes/max_turns_ratio": fmean(r.finish_reason == "max_turns" for r in rollouts),
        "episodes/error_ratio": fmean(map(has_failed, rollouts)),
        "tools/call_frequency": fmean(map(count_calls, rollouts)),
    }
