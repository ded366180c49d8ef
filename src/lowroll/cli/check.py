"""The command `lowroll check`."""

from statistics import median
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from lowroll.cli import options, terminal
from lowroll.cli.plan import ExpertParallel, Target, TensorParallel

if TYPE_CHECKING:
    from lowroll.conversion.check import CheckReport, Finding

FORMAT_VERSION = 1


def check(
    checkpoint: Annotated[str, Argument(help="A Hugging Face Hub name or a folder.")],
    against: Annotated[
        str | None,
        Option(metavar="SOURCE", help="What it was made from. Gives the error of each tensor."),
    ] = None,
    target: Target = None,
    tensor_parallel: TensorParallel = 1,
    expert_parallel: ExpertParallel = False,
    show_all: Annotated[
        bool, Option("--all", help="Give the error of each layer and expert a row.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Find what is wrong with anyone's quantized checkpoint. Exits with 1 if anything is."""
    from lowroll.conversion.check import check as run_check

    with terminal.stage_bars() as progress:
        progress.begin("checking")
        report = run_check(
            checkpoint,
            against=against,
            target=target,
            tensor_parallel=tensor_parallel,
            expert_parallel=expert_parallel,
            progress=progress.update,
        )
    if as_json:
        settings = {"against": against, "target": target, "tensor_parallel": tensor_parallel}
        settings |= {"expert_parallel": True} if expert_parallel else {}
        header = {"format_version": FORMAT_VERSION, "checkpoint": checkpoint}
        terminal.echo_json({**header, **settings, **report.document()})
    else:
        _print_report(report, show_all)
    raise Exit(1 if report.findings else 0)


def _print_report(report: "CheckReport", show_all: bool) -> None:
    if report.errors:
        _print_errors(report.errors, show_all)
    for label, findings in (("Note", report.notes), ("Finding", report.findings)):
        for finding in findings:
            _print_finding(label, finding)
    count = len(report.findings)
    verdict = f"{count} finding{'s' if count > 1 else ''}" if count else "no findings"
    dialect = f", {report.dialect} dialect" if report.dialect else ""
    terminal.echo(f"Checked {report.weights:,} weights ({report.format}{dialect}): {verdict}.")


def _print_errors(errors: dict[str, float], show_all: bool) -> None:
    """Print a table of the errors, with a row for each tensor or for each kind of tensor."""
    from lowroll.planning.modules import fold_indices

    groups: dict[str, list[float]] = {}
    for name, error in errors.items():
        groups.setdefault(name if show_all else fold_indices(name), []).append(error)
    rows = [["tensor", "count", "median error", "largest error"]]
    for name, group in groups.items():
        percents = [f"{100 * error:.3g}%" for error in (median(group), max(group))]
        rows.append([name, str(len(group)), *percents])
    terminal.echo_table(rows, numeric=(1, 2, 3))
    terminal.echo()


def _print_finding(label: str, finding: "Finding") -> None:
    terminal.echo(f"{label} {finding.kind} ({len(finding.names):,}): {finding.cause}")
    for example in finding.examples:
        terminal.echo(f"    {example}")
    if rest := len(finding.names) - len(finding.examples):
        terminal.echo(f"    and {rest:,} more")
    terminal.echo(f"  Remedy: {finding.remedy}\n")
