"""`lowroll audit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lowroll.cli import options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.errors import LowrollError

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
    temperature: options.Temperature = 1.0,
    seed: options.Seed = 0,
    activations: options.Activations = None,
    kv_format: options.KvFormat = "bf16",
    calibration: options.Calibration = None,
    keep: options.Keep = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The report's folder; by default a new one in lowroll-audit."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an audit in --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Measure what low-precision rollouts cost in mismatch, and gain in speed and memory."""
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
        temperature=temperature,
        seed=seed,
    )
    samples = calibration_prompts(model, calibration, column, activations, kv_format)
    with terminal.progress_bars() as progress:
        result = run_audit(settings, texts[:limit], raw, samples, progress)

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
    folder.write(result)
    terminal.tell(f"\nReport: {folder.report}")
