"""Asking a model the questions that it has not yet answered."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lowroll.analysis.evaluation.answers import answers_of
from lowroll.analysis.evaluation.exams import Exam, Scores
from lowroll.compat import plan
from lowroll.engine import Engine
from lowroll.engine.loading import fingerprint, is_quantized
from lowroll.errors import LowrollError
from lowroll.planning import family_of, read_config
from lowroll.planning.plan_file import given_name
from lowroll.remote import Remote, connect
from lowroll.rollout import Rollout


@dataclass(frozen=True)
class Contender:
    """A model in one format. It is started only if there is something left to ask it."""

    model: str
    format: str
    fingerprint: str
    version: int
    start: Callable[[], Engine | Remote]


def local(
    model: str, format: str | None, device: str, adapter: Path | None = None, **options: Any
) -> Contender:
    """`options` are the engine's. Those that concern quantizing leave `bf16` as it is."""
    family_of(config := read_config(model))
    stored = format is None and is_quantized(model, config)
    format = None if stored else given_name(format or "bf16")
    options = {} if format == "bf16" else options
    if format:  # so that no format is refused after the others have run
        plan(model, format, activations=options.get("activations"), keep=options.get("keep"))
    options |= {} if device == "cpu" else {"device": device}
    options |= {"adapter": adapter} if adapter else {}
    start = partial(Engine, model, format, **options)
    return Contender(model, format or "as stored", fingerprint(model, format, **options), 0, start)


def served(url: str, api_key: str | None) -> Contender:
    engine = connect(url, api_key=api_key)
    about = engine.about
    return Contender(about.model, about.format, about.fingerprint, about.version, lambda: engine)


def evaluate(
    contender: Contender, exam: Exam, folder: Path, progress: Callable[[int], object]
) -> tuple[list[Scores], Path]:
    """Give each question's scores, and the file that holds the answers."""
    settings = {key: getattr(contender, key) for key in ("model", "format", "fingerprint")}
    settings |= {"task": exam.name, **exam.settings}
    with answers_of(folder, f"{exam.name}_{contender.format}", settings) as answers:
        # Questions that are alike are asked once.
        pending = {q.key: i for i, q in enumerate(exam.questions) if q.key not in answers}
        progress(len(exam.questions) - len(pending))

        def save(indices: list[int], place: int, rollout: Rollout) -> None:
            if (
                rollout.version != contender.version
                or rollout.later_versions
                or rollout.finish_reason == "abort"
            ):
                raise LowrollError("The server's weights changed during the evaluation.")
            index = indices[place]
            details = {"question": index, "tokens": len(rollout.token_ids)}
            details |= exam.details(index, rollout)
            answers.add(exam.questions[index].key, rollout.text, **details)
            progress(1)

        # One call of `generate` takes one set of tools and template variables.
        calls: dict[str, list[int]] = {}
        for index in pending.values():
            calls.setdefault(repr(exam.questions[index].chat), []).append(index)
        engine = contender.start() if pending else None
        for indices in calls.values():
            assert engine
            engine.generate(
                [exam.questions[index].prompt for index in indices],
                temperature=0,
                finished=partial(save, indices),
                **exam.sampling,
                **exam.questions[indices[0]].chat.document(),
            )
        return exam.score([answers[question.key] for question in exam.questions]), answers.path
