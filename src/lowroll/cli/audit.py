"""`lowroll audit`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lowroll.cli import options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.audit.results import Explanation

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def audit(
    model: options.ModelName = DEFAULT_MODEL,
    formats: Annotated[
        list[str] | None,
        Option("--format", help="Compare this with bf16. Repeatable; fp8_block by default."),
    ] = None,
    prompts: options.PromptFile = None,
    column: options.Column = None,
    raw: options.Raw = False,
    limit: Annotated[int, Option(min=1, help="Use only this many prompts, from the top.")] = 24,
    n: options.Samples = 1,
    max_tokens: options.MaxTokens = 64,
    temperature: Annotated[
        float | None, Option(help="By default 1, or what --rollouts holds.")
    ] = None,
    seed: options.Seed = 0,
    activations: options.Activations = None,
    kv_format: options.KvFormat = "bf16",
    calibration: options.Calibration = None,
    keep: options.Keep = None,
    explain: Annotated[
        bool, Option("--explain", help="Also say which roundings and tensors cause the mismatch.")
    ] = False,
    rollouts: Annotated[
        Path | None,
        Option(metavar="FILE", help="Score these, from any engine, and name what is wrong."),
    ] = None,
    top_p: Annotated[float | None, Option(help="What --rollouts were sampled with.")] = None,
    top_k: Annotated[int | None, Option(help="What --rollouts were sampled with.")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The report's folder; by default a new one in lowroll-audit."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an audit in --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Measure what low-precision rollouts cost in mismatch, and gain in speed and memory."""
    if rollouts:
        if any([prompts, explain, out, activations, calibration, keep, len(formats or ()) > 1]):
            raise LowrollError(
                "--rollouts only scores a file. It takes one --format, --limit, --json and the "
                "settings that they were sampled with."
            )
        given = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        _diagnose(model, (formats or ["fp8_block"])[0], rollouts, given, limit, as_json)
        return
    if (top_p, top_k) != (None, None):
        raise LowrollError("--top-p and --top-k describe --rollouts FILE, which was not given.")
    from lowroll.audit import ReportFolder, Settings, run_audit
    from lowroll.audit.table import table_rows
    from lowroll.tasks import BUILT_IN_PROMPTS, TextOrChat, read_prompts

    if column is not None and prompts is calibration is None:
        raise LowrollError("--column names a column of --prompts FILE, which was not given.")
    texts: list[TextOrChat] = read_prompts(prompts, column) if prompts else list(BUILT_IN_PROMPTS)
    if prompts and len(texts) > limit:
        terminal.tell(f"Using the first {limit} of {len(texts):,} prompts; --limit changes that.")
    folder = ReportFolder(out, overwrite)
    settings = Settings(
        model=model,
        formats=tuple(formats or ["fp8_block"]),
        activations=activations,
        kv_format=kv_format,
        keep=tuple(keep or ()),
        n=n,
        max_tokens=max_tokens,
        temperature=1.0 if temperature is None else temperature,
        seed=seed,
    )
    samples = calibration_prompts(model, calibration, column, activations, kv_format)
    with terminal.progress_bars() as progress:
        result = run_audit(settings, texts[:limit], raw, samples, progress, explain)

    # Shown before it is saved, so that a full disk does not lose it.
    if as_json:
        terminal.say_json(result.document())
    else:
        rows = table_rows(result)
        rows[0] = [name.replace(", ", "\n") for name in rows[0]]
        terminal.say(f"\n{model}, against transformers in {result.environment['trainer_dtype']}\n")
        terminal.say_table(rows, numeric=range(1, len(rows[0])))
        for line in result.verdict:
            terminal.say_wrapped(f"\n{line}")
        for explanation in result.explanations:
            _say_explanation(explanation)
    folder.write(result)
    terminal.tell(f"\nReport: {folder.report}")


def _say_explanation(explanation: "Explanation") -> None:
    terminal.say(f"\nThe KL of {explanation.variant}")
    for title, shares in (("source", explanation.source_shares), ("kind", explanation.kind_shares)):
        words = (f"{name} {share:.0%}" for name, share in shares.items())
        terminal.say_wrapped(f"By {title}: {', '.join(words)}.")
    rows = [
        [group.name, f"{group.kl:.2e}", f"{group.ablated:.2e}"] for group in explanation.ablated
    ]
    terminal.say_table([["the costliest groups", "estimated", "measured alone"], *rows], (1, 2))


def _diagnose(
    model: str, format: str, file: Path, given: dict[str, Any], limit: int, as_json: bool
) -> None:
    from lowroll.audit import diagnosis
    from lowroll.audit.run import check_unquantized
    from lowroll.planning import read_config
    from lowroll.tasks.rollouts import read_rollouts

    check_unquantized(model)
    rollouts = read_rollouts(file, read_config(model).get_text_config().vocab_size, given)
    if len(rollouts) > limit:
        terminal.tell(
            f"Using the first {limit} of {len(rollouts):,} rollouts; --limit changes that."
        )
    with terminal.progress_bars() as progress:
        found = diagnosis.diagnose(model, format, rollouts[:limit], progress)
    if as_json:
        header = {"format_version": diagnosis.FORMAT_VERSION, "model": model}
        terminal.say_json(header | asdict(found))
        return
    kl, k3 = (found.mismatch[f"rollout_corr/{name}"] or 0 for name in ("kl", "k3_kl"))
    terminal.say_wrapped(
        f"\n{found.tokens:,} tokens of {found.rollouts:,} rollouts: kl {kl:.3g}, k3_kl {k3:.3g}. "
        f"Their logprobs lie {found.gap:.3g} from the trainer's on average, and those of lowroll's "
        f"engine in {found.format} {found.expected_gap:.3g}."
    )
    for line in [cause.message for cause in found.causes] or ["None of the usual faults shows."]:
        terminal.say_wrapped(f"\n{line}")
