"""`lowroll check`."""

from statistics import median
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from lowroll.cli import options, terminal
from lowroll.cli.plan import Target, TensorParallel, folded

if TYPE_CHECKING:
    from lowroll.conversion.check import Finding, Report

FORMAT_VERSION = 1


def check(
    checkpoint: Annotated[str, Argument(help="A Hugging Face Hub name or a folder.")],
    against: Annotated[
        str | None,
        Option(metavar="SOURCE", help="What it was made from. Gives the error of each tensor."),
    ] = None,
    target: Target = None,
    tensor_parallel: TensorParallel = 1,
    every: Annotated[
        bool, Option("--all", help="Give the error of each layer and expert a row.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Find what is wrong with anyone's quantized checkpoint. Exits with 1 if anything is."""
    from lowroll.conversion.check import check as run_check

    with terminal.progress_bars() as progress:
        task = progress.add_task("checking", total=None)
        report = run_check(
            checkpoint,
            against=against,
            target=target,
            tensor_parallel=tensor_parallel,
            progress=lambda done, total: progress.update(task, completed=done, total=total),
        )
    if as_json:
        asked = {"against": against, "target": target, "tensor_parallel": tensor_parallel}
        header = {"format_version": FORMAT_VERSION, "checkpoint": checkpoint}
        terminal.say_json({**header, **asked, **report.document()})
    else:
        _say(report, every)
    raise Exit(1 if report.findings else 0)


def _say(report: "Report", every: bool) -> None:
    if report.errors:
        _say_errors(report.errors, every)
    for label, findings in (("Note", report.notes), ("Finding", report.findings)):
        for finding in findings:
            _say_finding(label, finding)
    count = len(report.findings)
    verdict = f"{count} finding{'s' * (count > 1)}" if count else "no findings"
    dialect = f", {report.dialect} dialect" if report.dialect else ""
    terminal.say(f"Checked {report.weights:,} weights ({report.format}{dialect}): {verdict}.")


def _say_errors(errors: dict[str, float], every: bool) -> None:
    groups: dict[str, list[float]] = {}
    for name, error in errors.items():
        groups.setdefault(name if every else folded(name), []).append(error)
    rows = [["tensor", "count", "median error", "largest error"]]
    for name, alike in groups.items():
        rows.append([name, str(len(alike)), *(f"{100 * f(alike):.3g}%" for f in (median, max))])
    terminal.say_table(rows, numeric=(1, 2, 3))
    terminal.say()


def _say_finding(label: str, finding: "Finding") -> None:
    count, rest = len(finding.names), len(finding.names) - len(finding.examples)
    terminal.say(f"{label} {finding.kind} ({count:,}): {finding.cause}")
    for example in (*finding.examples, *[f"and {rest:,} more"] * (rest > 0)):
        terminal.say(f"    {example}")
    terminal.say(f"  Remedy: {finding.remedy}\n")
