"""Asking a model the questions that it has not yet answered."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lowroll.engine import Engine
from lowroll.engine.loading import fingerprint, is_quantized
from lowroll.errors import LowrollError
from lowroll.evaluation.answers import answers_of
from lowroll.planning import family_of, plan, read_config
from lowroll.planning.choices import given_name
from lowroll.remote import Remote, connect
from lowroll.rollout import Rollout
from lowroll.tasks import gsm8k


@dataclass(frozen=True)
class Contender:
    """A model in one format. It is started only if there is something left to ask it."""

    model: str
    format: str
    fingerprint: str
    version: int
    start: Callable[[], Engine | Remote]


def local(model: str, format: str | None, device: str, **options: Any) -> Contender:
    """`options` are the engine's. Those that concern quantizing leave `bf16` as it is."""
    family_of(config := read_config(model))
    stored = format is None and is_quantized(model, config)
    format = None if stored else given_name(format or "bf16")
    options = {} if format == "bf16" else options
    if format:  # so that no format is refused after the others have run
        plan(model, format, activations=options.get("activations"), keep=options.get("keep"))
    options |= {} if device == "cpu" else {"device": device}
    start = partial(Engine, model, format, **options)
    return Contender(model, format or "as stored", fingerprint(model, format, **options), 0, start)


def served(url: str, api_key: str | None) -> Contender:
    engine = connect(url, api_key=api_key)
    about = engine.about
    return Contender(about.model, about.format, about.fingerprint, about.version, lambda: engine)


def evaluate(
    contender: Contender,
    problems: list[gsm8k.Problem],
    prompts: list[str],
    max_tokens: int,
    folder: Path,
    progress: Callable[[int], object],
) -> tuple[list[dict[str, bool]], Path]:
    """Each question's scores, and the file that holds the answers."""
    settings = {key: getattr(contender, key) for key in ("model", "format", "fingerprint")}
    settings |= {"task": "gsm8k", "max_tokens": max_tokens}
    with answers_of(folder, f"gsm8k_{contender.format}", settings) as answers:
        pending = [index for index, prompt in enumerate(prompts) if answers.get(prompt) is None]
        progress(len(prompts) - len(pending))

        def save(place: int, rollout: Rollout) -> None:
            if (
                rollout.version != contender.version
                or rollout.later_versions
                or rollout.finish_reason == "abort"
            ):
                raise LowrollError("The server's weights changed during the evaluation.")
            index = pending[place]
            scores = gsm8k.score(rollout.text, problems[index].answer)
            answers.add(
                prompts[index],
                rollout.text,
                question=index,
                tokens=len(rollout.token_ids),
                **scores,
            )
            progress(1)

        if pending:
            contender.start().generate(
                [prompts[index] for index in pending],
                max_tokens=max_tokens,
                temperature=0,
                stop=gsm8k.STOPS,
                finished=save,
            )
        pairs = zip(prompts, problems, strict=True)
        return [
            gsm8k.score(answers.get(p) or "", problem.answer) for p, problem in pairs
        ], answers.path
