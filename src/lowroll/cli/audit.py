"""The command `lowroll audit`: of formats on lowroll's engine, or of another engine's rollouts."""

import re
import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Context, Option

from lowroll.cli import options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.cli.devices import choose_device
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.analysis.audit.results import AuditResult, Explanation
    from lowroll.rollout import Rollout
    from lowroll.tasks import Row

T = TypeVar("T")

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def audit(
    context: Context,
    model: options.ModelName = DEFAULT_MODEL,
    against: Annotated[
        str | None,
        Option(metavar="SOURCE", help="What MODEL, a quantized checkpoint, was made from."),
    ] = None,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            help=f"{options.FORMATS} or a plan's .json, to compare with bf16. Repeatable; "
            "fp8_block unless --against.",
        ),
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
    quantize_head: options.QuantizeHead = False,
    device: options.Device = "cpu",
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

    device = choose_device(context, device)
    if against == "":
        raise LowrollError("--against needs the source's folder or its name on the Hub.")
    formats = formats or ([] if against else ["fp8_block"])
    trainer_model: str | None = model
    if is_url(model) and not url:  # The server then says which model it holds.
        url = model
        trainer_model = None
    if rollouts or url:
        others = [explain, out, activations, calibration, keep, quantize_head, len(formats) > 1]
        if any(others) or (rollouts and (prompts or url)):
            raise LowrollError(
                f"{'--rollouts only scores a file' if rollouts else 'A server is only compared'}. "
                "It takes one --format, --limit, --json and the settings of sampling."
            )
        if against and formats:
            raise LowrollError("With --against, the checkpoint settles the format, so give none.")
        sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        if rollouts:
            sampled = _read_rollouts(model, against, rollouts, sampling, limit)
        else:
            sampling |= {"n": n, "max_tokens": max_tokens, "seed": seed}
            rows = _read_prompts(prompts, column, limit)
            models = trainer_model, against
            model, sampled = _sample_server(str(url), api_key, *models, rows, raw, sampling)
        _diagnose(model, against, formats, sampled, device, as_json)
        return
    if top_p is not None or top_k is not None:
        raise LowrollError("--top-p and --top-k go with --rollouts FILE or --url.")
    if column is not None and prompts is None and calibration is None:
        raise LowrollError("--column names a column of --prompts FILE, which was not given.")
    from lowroll.analysis.audit import AuditSettings, ReportFolder, run_audit

    rows = _read_prompts(prompts, column, limit)
    folder = ReportFolder(out, overwrite)
    settings = AuditSettings(
        model=model,
        formats=tuple(formats),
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
        device=device,
        against=against,
        quantize_head=quantize_head,
    )
    calibration_ids = calibration_prompts(
        settings.source, calibration, column, activations, kv_format
    )
    with terminal.stage_bars() as progress:
        result = run_audit(settings, rows, calibration_ids, folder.path, progress, explain)

    # It is shown before it is saved, so that a full disk does not lose it.
    if as_json:
        terminal.echo_json(result.document())
    else:
        _print_audit(model, result)
    folder.write(result)
    terminal.echo_err(f"\nReport: {folder.report}")


def _first(items: list[T], limit: int, noun: str) -> list[T]:
    """Apply `--limit` to what a file holds, with a note if it leaves any out."""
    if len(items) > limit:
        terminal.echo_err(
            f"Using the first {limit} of {len(items):,} {noun}; --limit changes that."
        )
    return items[:limit]


def _read_prompts(file: Path | None, column: str | None, limit: int) -> list["Row"]:
    from lowroll.tasks import BUILT_IN_PROMPTS, Row, read_rows

    if file is None:
        return [Row(prompt) for prompt in BUILT_IN_PROMPTS[:limit]]
    return _first(read_rows(file, column), limit, "prompts")


def _print_audit(model: str, result: "AuditResult") -> None:
    from lowroll.analysis.audit import table_rows

    header, *rows = table_rows(result)
    trainer = f"transformers in {result.environment['trainer_dtype']}"
    source = result.settings.against
    terminal.echo(f"\n{model}, against {f'{source} on ' if source else ''}{trainer}")
    terminal.echo_columns([[re.sub(", (?=router |as stored)", "\n", h) for h in header], *rows])
    for paragraph in result.verdict:
        terminal.echo_wrapped(f"\n{paragraph}")
    for explanation in result.explanations:
        _print_explanation(explanation)

    advice = result.recommendation
    terminal.echo_wrapped(f"\nRecommendation: {advice.summary}.\n\n{advice.reason}\n")
    for command in advice.commands:
        terminal.echo(f"  {command}")  # on one line, so that it can be copied
    terminal.echo_wrapped(f"\n{advice.note}")
    if not shutil.which("lowroll"):
        own = shlex.join([sys.executable, "-m", "lowroll"])
        terminal.echo_err(f"\nlowroll is not on your PATH. In its place, type: {own}")


def _print_explanation(explanation: "Explanation") -> None:
    terminal.echo(f"\nThe KL of {explanation.variant}")
    for title, shares in (("source", explanation.source_shares), ("kind", explanation.kind_shares)):
        words = (f"{name} {share:.0%}" for name, share in shares.items())
        terminal.echo_wrapped(f"By {title}: {', '.join(words)}.")
    rows = [[cost.name, f"{cost.kl:.2e}", f"{cost.ablated:.2e}"] for cost in explanation.ablated]
    terminal.echo_table([["the costliest groups", "estimated", "measured alone"], *rows], (1, 2))


def _check_models(model: str, against: str | None) -> None:
    """Refuse a quantized checkpoint without its source, and a source that cannot be its own."""
    from lowroll.analysis.audit.checkpoint import AuditedCheckpoint, check_unquantized

    if against:
        AuditedCheckpoint(model, against)
    else:
        check_unquantized(model)


def _read_rollouts(
    model: str, against: str | None, file: Path, sampling: dict[str, Any], limit: int
) -> list["Rollout"]:
    from lowroll.planning import read_config
    from lowroll.tasks.readers.rollouts import read_rollouts

    _check_models(model, against)
    vocab_size = read_config(model).get_text_config().vocab_size
    return _first(read_rollouts(file, vocab_size, sampling), limit, "rollouts")


def _sample_server(
    url: str,
    api_key: str | None,
    model: str | None,
    against: str | None,
    rows: list["Row"],
    raw: bool,
    sampling: dict[str, Any],
) -> tuple[str, list["Rollout"]]:
    """Return the trainer's model, by default the one that the server names, and its rollouts."""
    from lowroll.remote import connect
    from lowroll.tasks import encode_prompts

    with connect(url, api_key=api_key) as engine:
        try:
            model = model or engine.about.model
            _check_models(model, against)
        except LowrollError as error:
            remedy = "Name the trainer's model, as in `lowroll audit MODEL --url URL`."
            raise LowrollError(f"{error} {remedy}") from error
        prompts = encode_prompts(against or model, rows, sampling["max_tokens"], raw)
        given = {key: value for key, value in sampling.items() if value is not None}
        with terminal.stage_bars() as progress:
            progress.begin("sampling", len(prompts) * sampling["n"] * sampling["max_tokens"])
            return model, engine.generate(prompts, progress=progress.advance, **given)


def _diagnose(
    model: str,
    against: str | None,
    formats: list[str],
    rollouts: list["Rollout"],
    device: str,
    as_json: bool,
) -> None:
    """Score another engine's rollouts, and print what is wrong with them."""
    from lowroll.analysis.audit.checkpoint import AuditedCheckpoint
    from lowroll.analysis.audit.diagnosis import FORMAT_VERSION, diagnose

    held = AuditedCheckpoint(model, against) if against else formats[0]
    with terminal.stage_bars() as progress:
        result = diagnose(against or model, held, rollouts, progress, device)
    if as_json:
        models = {"model": model} | ({"against": against} if against else {})
        terminal.echo_json({"format_version": FORMAT_VERSION, **models, **asdict(result)})
        return
    values = (result.mismatch[f"rollout_corr/{name}"] for name in ("kl", "k3_kl"))
    kl, k3_kl = ("not finite" if value is None else f"{value:.3g}" for value in values)
    terminal.echo_wrapped(
        f"\n{result.tokens:,} tokens of {result.rollouts:,} rollouts: kl {kl}, k3_kl {k3_kl}. "
        f"Their logprobs lie {result.gap:.3g} from the trainer's on average, and those of "
        f"lowroll's engine in {result.format} {result.expected_gap:.3g}."
    )
    no_fault = "None of the usual faults shows."
    if needed := result.tokens_needed:
        no_fault += f" Too few tokens to rule them out: it would take about {needed:,}."
    for paragraph in [cause.message for cause in result.causes] or [no_fault]:
        terminal.echo_wrapped(f"\n{paragraph}")
