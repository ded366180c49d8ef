"""Asking models the questions that they have not yet answered, and scoring all answers."""

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lowroll.analysis.evaluation.answers import AnswerCache, open_answers
from lowroll.analysis.evaluation.summary import Scores
from lowroll.analysis.evaluation.tasks import EvalTask
from lowroll.compat import checked_plan
from lowroll.engine import Engine
from lowroll.engine.loading import fingerprint, is_quantized
from lowroll.errors import LowrollError
from lowroll.planning import Precision, family_of, read_config
from lowroll.planning.plan_file import format_label
from lowroll.planning.plans import HEAD_SUFFIX
from lowroll.remote import connect
from lowroll.rollout import Rollout
from lowroll.sync import RolloutEngine
from lowroll.utils.devices import device_name
from lowroll.utils.progress import Advance, Progress


@dataclass(frozen=True)
class EvalModel:
    """A model in one format. Its engine is started only if there is something left to ask.

    Attributes:
        fingerprint: changes with anything that could change its answers.
        version: that of the weights which must give every answer.
    """

    name: str
    format: str
    fingerprint: str
    version: int
    start: Callable[[], RolloutEngine]


def local_model(
    model: str,
    format: str | None,
    precision: Precision,
    calibration: list[list[int]] | None,
    device: str,
    adapter: Path | None,
    compared: Collection[str] = (),
) -> EvalModel:
    """Describe a model that runs in this process, in `format` or else as it is stored.

    `precision` gives the other settings for all the formats that are `compared`. They leave `bf16`
    as it is, except that it takes an INT8 head where it is no baseline for another format.
    """
    config = read_config(model)
    family_of(config)  # refuses an unknown architecture
    if format is not None or not is_quantized(model, config):
        format = format_label(format or "bf16")
        if format == "bf16":
            precision = Precision(quantize_head=precision.quantize_head and len(compared) < 2)
        else:
            precision = precision.in_format(format, compared)
        checked_plan(model, precision)  # so that no format is refused after others have run
    # These keywords go into the fingerprint, so one more would orphan all stored answers.
    options: dict[str, Any] = {}
    if format != "bf16":
        options = {key: precision.keywords[key] for key in ("activations", "kv_format", "keep")}
        options["calibration"] = calibration
    if precision.quantize_head:
        options["quantize_head"] = True
    if (device := device_name(device)) != "cpu":
        options["device"] = device
    start = partial(Engine, model, format, adapter=adapter, **options)
    digest = fingerprint(model, format, adapter=adapter, **options)
    label = (format or "as stored") + (HEAD_SUFFIX if precision.quantize_head else "")
    return EvalModel(model, label, digest, 0, start)


def served_model(url: str, api_key: str | None) -> EvalModel:
    """Describe the model that a server holds now."""
    engine = connect(url, api_key=api_key)
    info = engine.about
    return EvalModel(info.model, info.format, info.fingerprint, info.version, lambda: engine)


def evaluate(
    models: list[EvalModel], task: EvalTask, folder: Path, progress: Progress
) -> list[dict[str, Any]]:
    """Score each model on a task, and compare it with the first. Answers are kept in `folder`."""
    results = []
    baseline: list[Scores] = []
    for model in models:
        progress.begin(model.format, len(task.questions))
        settings = {"model": model.name, "format": model.format, "fingerprint": model.fingerprint}
        settings |= {"task": task.name, **task.settings}
        with open_answers(folder, f"{task.name}_{model.format}", settings) as answers:
            _ask_missing(model, task, answers, progress.advance)
            gc.collect()  # An engine is part of a reference cycle, and the next needs its memory.
            scores = task.score([answers[question.key] for question in task.questions])
        baseline = baseline or scores
        summary = task.summarize(scores, baseline)
        results.append({"format": model.format, **summary, "answers": str(answers.path)})
    return results


def _ask_missing(model: EvalModel, task: EvalTask, answers: AnswerCache, advance: Advance) -> None:
    """Generate the answers that are not stored. Identical questions are asked once."""
    missing = {q.key: index for index, q in enumerate(task.questions) if q.key not in answers}
    advance(len(task.questions) - len(missing))
    if not missing:
        return

    def save(indices: list[int], position: int, rollout: Rollout) -> None:
        is_other_version = rollout.version != model.version or rollout.later_versions
        if is_other_version or rollout.finish_reason == "abort":
            raise LowrollError("The server's weights changed during the evaluation.")
        index = indices[position]
        details = {"question": index, "tokens": len(rollout.token_ids)}
        answers.add(task.questions[index].key, rollout.text, details | task.details(index, rollout))
        advance(1)

    # One call of `generate` takes one set of tools and template variables.
    calls: dict[str, list[int]] = {}
    for index in missing.values():
        calls.setdefault(repr(task.questions[index].chat), []).append(index)
    engine = model.start()
    for indices in calls.values():
        engine.generate(
            [task.questions[index].prompt for index in indices],
            temperature=0,
            finished=partial(save, indices),
            **task.sampling,
            **task.questions[indices[0]].chat.document(),
        )
