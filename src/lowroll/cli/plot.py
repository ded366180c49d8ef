"""The command `lowroll plot`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowroll.cli import terminal


def plot(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders of `lowroll train`.")],
    out: Annotated[Path, Option(metavar="FILE", help="PNG, SVG or PDF.")] = Path("runs.png"),
) -> None:
    """Plot reward and mismatch KL by step. Runs that differ only in their seed are averaged."""
    from lowroll.train import plots

    plots.plot(runs, out)
    terminal.echo(f"Wrote {out}.")
