"""`lowroll eval`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lowroll.cli import options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.errors import LowrollError, check_choice

FORMAT_VERSION = 1


def evaluate(
    model: Annotated[str, Argument(metavar="MODEL|URL", help="A Hub name, a folder or a server.")],
    task: Annotated[str, Option(help="gsm8k.")] = "gsm8k",
    formats: Annotated[
        list[str] | None,
        Option("--format", help="Repeatable; the first is the baseline. By default, as stored."),
    ] = None,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="Holds train.jsonl and test.jsonl. By default, the Hub's."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Ask only this many, from the top.")] = None,
    fixed_shots: Annotated[
        bool, Option("--fixed-shots", help="Always the same five examples, which are then cached.")
    ] = False,
    max_tokens: options.MaxTokens = 256,
    activations: options.Activations = None,
    kv_format: options.KvFormat = "bf16",
    calibration: options.Calibration = None,
    keep: options.Keep = None,
    device: options.Device = "cpu",
    api_key: options.ApiKey = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where answers are kept.")] = Path(
        "lowroll-eval"
    ),
    as_json: options.Json = False,
) -> None:
    """Measure accuracy, and how it differs between formats. The same command resumes a run."""
    check_choice("task", task, ["gsm8k"])
    from lowroll import evaluation
    from lowroll.remote import is_url
    from lowroll.rollout import Sampling
    from lowroll.tasks import gsm8k

    Sampling(max_tokens=max_tokens)
    problems = gsm8k.load("test", data)[:limit]
    prompts = gsm8k.prompts(problems, gsm8k.load("train", data), fixed_shots)
    changes = activations or keep or calibration or kv_format != "bf16"
    if is_url(model):
        if formats or changes or device != "cpu":
            raise LowrollError("A server's format is settled when it starts, so give none here.")
        contenders = [evaluation.served(model, api_key)]
    else:
        samples = calibration_prompts(model, calibration, None, activations, kv_format)
        settings = {
            "activations": activations,
            "kv_format": kv_format,
            "keep": keep,
            "calibration": samples,
        }
        wanted = dict.fromkeys(formats) if formats else (None,)
        contenders = [evaluation.local(model, each, device, **settings) for each in wanted]
        if changes and all(contender.format == "bf16" for contender in contenders):
            raise LowrollError("Those options apply to quantized formats; give one with --format.")

    results: list[dict[str, Any]] = []
    baseline: list[dict[str, bool]] = []
    with terminal.progress_bars() as bars:
        for contender in contenders:
            advance = partial(bars.advance, bars.add_task(contender.format, total=len(prompts)))
            scores, path = evaluation.evaluate(
                contender, problems, prompts, max_tokens, out, advance
            )
            baseline = baseline or scores
            summary = evaluation.summarize(scores, baseline)
            results.append({"format": contender.format, **summary, "answers": str(path)})

    if as_json:
        header = {"format_version": FORMAT_VERSION, "model": contenders[0].model, "task": task}
        asked = {"questions": len(prompts), "fixed_shots": fixed_shots, "max_tokens": max_tokens}
        terminal.say_json({**header, **asked, "results": results})
        return
    against = [f"against {contenders[0].format}"] * (len(results) > 1)
    rows = [["format", *(title for name in gsm8k.FILTERS for title in (name, *against))]]
    for result in results:
        cells = (
            [_percent(result[n]), *[_change(result[n]["difference"])] * len(against)]
            for n in gsm8k.FILTERS
        )
        rows.append([result["format"], *(cell for pair in cells for cell in pair)])
    terminal.say(f"\nGSM8K, {len(prompts):,} questions: exact match in %, ± one standard error\n")
    terminal.say_table(rows, numeric=range(1, len(rows[0])))
    terminal.tell(f"\nAnswers: {out}")


def _percent(mean: dict[str, Any], sign: str = "") -> str:
    error = "" if mean["stderr"] is None else f" ± {100 * mean['stderr']:.1f}"
    return f"{100 * mean['value']:{sign}.1f}{error}"


def _change(difference: dict[str, Any] | None) -> str:
    if difference is None:
        return ""
    return f"{_percent(difference, '+')} ({difference['gained']} gained, {difference['lost']} lost)"
