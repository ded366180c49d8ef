"""What is asked, and how it is scored: GSM8K as lm-eval defines it, or the user's own task."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from lowroll.analysis.evaluation.answers import Answer
from lowroll.analysis.evaluation.summary import Scores, summarize, summarize_sources
from lowroll.chat import NO_OPTIONS, ChatOptions
from lowroll.rewards.scoring import Reward, collect_metrics
from lowroll.rollout import Rollout
from lowroll.tasks import gsm8k
from lowroll.tasks.encoding import as_chat
from lowroll.tasks.problems import Problem


@dataclass(frozen=True)
class Question:
    """A prompt as `generate` takes it, with the options of its chat template."""

    prompt: Any
    chat: ChatOptions = NO_OPTIONS

    @property
    def key(self) -> str:
        """The text by whose hash its answer is stored. A change here orphans stored answers."""
        if isinstance(self.prompt, str):
            return self.prompt
        return json.dumps([self.prompt, self.chat.document()], default=repr)


class EvalTask(Protocol):
    """A task's questions, and the way to score their answers.

    Attributes:
        sampling: keywords of `generate`.
        settings: those of them that tell one file of answers from another.
    """

    name: str
    questions: list[Question]
    sampling: dict[str, Any]
    settings: dict[str, Any]

    def details(self, index: int, rollout: Rollout) -> dict[str, Any]:
        """Return what is stored beside the text of the answer to question `index`."""

    def score(self, answers: list[Answer]) -> list[Scores]:
        """Score the answers to all questions, which come in their order."""

    def summarize(self, scores: list[Scores], baseline: list[Scores]) -> dict[str, Any]:
        """Return a model's means, and their differences from the baseline's, as `--json` does."""


class Gsm8kTask:
    """GSM8K's problems, each with the few-shot prompt that asks it."""

    name = "gsm8k"

    def __init__(self, problems: list[gsm8k.Example], prompts: list[str], max_tokens: int) -> None:
        self._problems = problems
        self.questions = [Question(prompt) for prompt in prompts]
        self.settings: dict[str, Any] = {"max_tokens": max_tokens}
        self.sampling = self.settings | {"stop": gsm8k.STOPS}

    def details(self, index: int, rollout: Rollout) -> dict[str, Any]:
        return gsm8k.score(rollout.text, self._problems[index].answer)

    def score(self, answers: list[Answer]) -> list[Scores]:
        pairs = zip(answers, self._problems, strict=True)
        return [gsm8k.score(answer.text, problem.answer) for answer, problem in pairs]

    def summarize(self, scores: list[Scores], baseline: list[Scores]) -> dict[str, Any]:
        return summarize(scores, baseline)


class RewardTask:
    """The user's prompts and reward. Scores are not stored, so a mended reward asks nothing again.

    A problem that has no token ids, as for a server, is sent as a chat, or as text if `raw`.
    """

    name = "prompts"

    def __init__(self, problems: list[Problem], reward: Reward, raw: bool, **sampling: Any) -> None:
        self._problems = problems
        self._reward = reward
        self.questions = [_question(problem, raw) for problem in problems]
        self.sampling = self.settings = sampling

    def details(self, index: int, rollout: Rollout) -> dict[str, Any]:
        return {"where": self._problems[index].row.where, "token_ids": rollout.token_ids}

    def score(self, answers: list[Answer]) -> list[Scores]:
        pairs = zip(self._problems, answers, strict=True)
        scores = self._reward.score(
            [problem.reward_input(a.text, a.token_ids) for problem, a in pairs]
        )
        return [
            {key: value for key, (value,) in collect_metrics([each]).items()} for each in scores
        ]

    def summarize(self, scores: list[Scores], baseline: list[Scores]) -> dict[str, Any]:
        sources = [problem.data_source for problem in self._problems]
        per_source = summarize_sources(scores, baseline, sources)
        return {"scores": summarize(scores, baseline), "data_sources": per_source}


def _question(problem: Problem, raw: bool) -> Question:
    if problem.ids:
        return Question(problem.ids)
    prompt = problem.row.prompt if raw else as_chat(problem.row.prompt)
    return Question(prompt, NO_OPTIONS if isinstance(prompt, str) else problem.row.chat)
