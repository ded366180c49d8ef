"""What is asked, and how it is scored: GSM8K as lm-eval defines it, or the user's own task."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lowroll.analysis.evaluation.answers import Answer
from lowroll.chat import NO_OPTIONS, ChatOptions
from lowroll.rewards.scoring import Reward, numbers_of
from lowroll.rollout import Rollout
from lowroll.tasks import gsm8k
from lowroll.tasks.encoding import as_turn
from lowroll.tasks.problems import Problem

Scores = dict[str, float]
"""One answer's score under each way of scoring."""


@dataclass(frozen=True)
class Question:
    """A prompt as `generate` takes it."""

    prompt: Any
    chat: ChatOptions = NO_OPTIONS

    @property
    def key(self) -> str:
        """The text by whose hash its answer is stored."""
        if isinstance(self.prompt, str):
            return self.prompt
        return json.dumps([self.prompt, self.chat.document()], default=repr)


class Exam(Protocol):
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
        """Give what is stored beside an answer's text."""

    def score(self, answers: Sequence[Answer]) -> list[Scores]: ...


class Gsm8k:
    def __init__(self, problems: list[gsm8k.Problem], prompts: list[str], max_tokens: int) -> None:
        self.name, self._problems = "gsm8k", problems
        self.questions = [Question(prompt) for prompt in prompts]
        self.settings: dict[str, Any] = {"max_tokens": max_tokens}
        self.sampling = self.settings | {"stop": gsm8k.STOPS}

    def details(self, index: int, rollout: Rollout) -> dict[str, Any]:
        return gsm8k.score(rollout.text, self._problems[index].answer)

    def score(self, answers: Sequence[Answer]) -> list[Scores]:
        pairs = zip(answers, self._problems, strict=True)
        return [{**gsm8k.score(answer.text, problem.answer)} for answer, problem in pairs]


class OwnTask:
    """The user's prompts and reward. Scores are not stored, so a mended reward asks nothing again.

    A problem that has no token ids, as for a server, is sent as a chat, or as text if `raw`.
    """

    def __init__(self, problems: list[Problem], reward: Reward, raw: bool, **sampling: Any) -> None:
        self.name, self.problems, self._reward = "prompts", problems, reward
        self.questions = [_question(problem, raw) for problem in problems]
        self.sampling = self.settings = sampling

    def details(self, index: int, rollout: Rollout) -> dict[str, Any]:
        return {"where": self.problems[index].row.where, "token_ids": rollout.token_ids}

    def score(self, answers: Sequence[Answer]) -> list[Scores]:
        pairs = zip(self.problems, answers, strict=True)
        scores = self._reward.score([problem.sample(a.text, a.token_ids) for problem, a in pairs])
        return [{key: value for key, (value,) in numbers_of([each]).items()} for each in scores]


def _question(problem: Problem, raw: bool) -> Question:
    if problem.ids:
        return Question(problem.ids)
    prompt = problem.row.prompt if raw else as_turn(problem.row.prompt)
    return Question(prompt, NO_OPTIONS if isinstance(prompt, str) else problem.row.chat)
