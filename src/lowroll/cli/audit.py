"""`lowroll audit`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lowroll.cli import diagnosing, options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.analysis.audit.results import Explanation, Recommendation
    from lowroll.tasks import Row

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
    url: Annotated[
        str | None, Option(help="Sample from this server, and name what is wrong. Also as MODEL.")
    ] = None,
    api_key: options.ApiKey = None,
    top_p: Annotated[float | None, Option(help="For --rollouts or --url.")] = None,
    top_k: Annotated[int | None, Option(help="For --rollouts or --url.")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The report's folder; by default a new one in lowroll-audit."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an audit in --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Measure what low-precision rollouts cost in mismatch, and gain in speed and memory.

    It ends by recommending a format and a way to handle its mismatch, with the command.
    """
    from lowroll.remote import is_url

    url, local = (model, None) if is_url(model) and not url else (url, model)
    if rollouts or url:
        others = [explain, out, activations, calibration, keep, len(formats or ()) > 1]
        if any(others) or (rollouts and (prompts or url)):
            raise LowrollError(
                f"{'--rollouts only scores a file' if rollouts else 'A server is only compared'}. "
                "It takes one --format, --limit, --json and the settings of sampling."
            )
        given = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        if rollouts:
            found = diagnosing.from_file(model, rollouts, given, limit)
        else:
            asked = given | {"n": n, "max_tokens": max_tokens, "seed": seed}
            texts = _texts(prompts, column, limit)
            model, found = diagnosing.from_server(url, api_key, local, texts, raw, asked)
        diagnosing.say(model, (formats or ["fp8_block"])[0], found, as_json)
        return
    if (top_p, top_k) != (None, None):
        raise LowrollError("--top-p and --top-k go with --rollouts FILE or --url.")
    from lowroll.analysis.audit import ReportFolder, Settings, run_audit
    from lowroll.analysis.audit.table import table_rows

    if column is not None and prompts is calibration is None:
        raise LowrollError("--column names a column of --prompts FILE, which was not given.")
    texts = _texts(prompts, column, limit)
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
        prompt_file=str(prompts) if prompts else None,
        column=column,
        raw=raw,
    )
    samples = calibration_prompts(model, calibration, column, activations, kv_format)
    with terminal.progress_bars() as progress:
        result = run_audit(settings, texts, samples, folder.path, progress, explain)

    # Shown before it is saved, so that a full disk does not lose it.
    if as_json:
        terminal.say_json(result.document())
    else:
        rows = table_rows(result)
        rows[0] = [name.replace(", router ", "\nrouter ") for name in rows[0]]
        terminal.say(f"\n{model}, against transformers in {result.environment['trainer_dtype']}")
        terminal.say_columns(rows)
        for line in result.verdict:
            terminal.say_wrapped(f"\n{line}")
        for explanation in result.explanations:
            _say_explanation(explanation)
        _say_recommendation(result.recommendation)
    folder.write(result)
    terminal.tell(f"\nReport: {folder.report}")


def _say_recommendation(advice: "Recommendation") -> None:
    terminal.say_wrapped(f"\nRecommendation: {advice.summary}.\n\n{advice.reason}\n")
    for command in advice.commands:
        terminal.say(f"  {command}")  # on one line, so that it can be copied
    terminal.say_wrapped(f"\n{advice.note}")
    if not shutil.which("lowroll"):
        own = shlex.join([sys.executable, "-m", "lowroll"])
        terminal.tell(f"\nlowroll is not on your PATH. In its place, type: {own}")


def _say_explanation(explanation: "Explanation") -> None:
    terminal.say(f"\nThe KL of {explanation.variant}")
    for title, shares in (("source", explanation.source_shares), ("kind", explanation.kind_shares)):
        words = (f"{name} {share:.0%}" for name, share in shares.items())
        terminal.say_wrapped(f"By {title}: {', '.join(words)}.")
    rows = [
        [group.name, f"{group.kl:.2e}", f"{group.ablated:.2e}"] for group in explanation.ablated
    ]
    terminal.say_table([["the costliest groups", "estimated", "measured alone"], *rows], (1, 2))


def _texts(prompts: Path | None, column: str | None, limit: int) -> list["Row"]:
    from lowroll.tasks import BUILT_IN_PROMPTS, Row, read_rows

    texts = read_rows(prompts, column) if prompts else list(map(Row, BUILT_IN_PROMPTS))
    if prompts and len(texts) > limit:
        terminal.tell(f"Using the first {limit} of {len(texts):,} prompts; --limit changes that.")
    return [*texts[:limit]]
