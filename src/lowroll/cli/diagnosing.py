"""`lowroll audit` on another engine's rollouts."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowroll.cli import terminal
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.rollout import Rollout
    from lowroll.tasks import Row


def from_file(model: str, file: Path, given: dict[str, Any], limit: int) -> list["Rollout"]:
    from lowroll.analysis.audit.auditor import check_unquantized
    from lowroll.planning import read_config
    from lowroll.tasks.readers.rollouts import read_rollouts

    check_unquantized(model)
    rollouts = read_rollouts(file, read_config(model).get_text_config().vocab_size, given)
    if len(rollouts) > limit:
        terminal.tell(
            f"Using the first {limit} of {len(rollouts):,} rollouts; --limit changes that."
        )
    return rollouts[:limit]


def from_server(
    url: Any,
    api_key: str | None,
    model: str | None,
    texts: list["Row"],
    raw: bool,
    settings: dict[str, Any],
) -> tuple[str, list["Rollout"]]:
    """The trainer's model, which by default is the one that the server names, and the rollouts."""
    from lowroll.analysis.audit.auditor import check_unquantized
    from lowroll.remote import connect
    from lowroll.tasks import encode_prompts

    with connect(str(url), api_key=api_key) as engine:
        try:
            check_unquantized(model := model or engine.about.model)
        except LowrollError as error:
            remedy = "Name the trainer's model, as in `lowroll audit MODEL --url URL`."
            raise LowrollError(f"{error} {remedy}") from error
        prompts = encode_prompts(model, texts, settings["max_tokens"], raw)
        given = {key: value for key, value in settings.items() if value is not None}
        with terminal.progress_bars() as bars:
            total = len(prompts) * settings["n"] * settings["max_tokens"]
            advance = partial(bars.advance, bars.add_task("Sampling", total=total))
            return model, engine.generate(prompts, progress=advance, **given)


def say(model: str, format: str, rollouts: list["Rollout"], as_json: bool) -> None:
    from lowroll.analysis.audit import diagnosis

    with terminal.progress_bars() as progress:
        found = diagnosis.diagnose(model, format, rollouts, progress)
    if as_json:
        header = {"format_version": diagnosis.FORMAT_VERSION, "model": model}
        terminal.say_json(header | found.document())
        return
    values = (found.mismatch[f"rollout_corr/{name}"] for name in ("kl", "k3_kl"))
    kl, k3 = ("not finite" if value is None else f"{value:.3g}" for value in values)
    terminal.say_wrapped(
        f"\n{found.tokens:,} tokens of {found.rollouts:,} rollouts: kl {kl}, k3_kl {k3}. "
        f"Their logprobs lie {found.gap:.3g} from the trainer's on average, and those of lowroll's "
        f"engine in {found.format} {found.expected_gap:.3g}."
    )
    nothing = "None of the usual faults shows."
    if found.tokens_needed:
        nothing += f" Too few tokens to rule them out: it would take about {found.tokens_needed:,}."
    for line in [cause.message for cause in found.causes] or [nothing]:
        terminal.say_wrapped(f"\n{line}")
