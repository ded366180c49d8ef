"""The command `lowroll layout`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lowroll.cli import options, terminal


def layout(
    model: options.ModelName,
    out: Annotated[Path, Option(metavar="FILE.json", help="The file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --out.")] = False,
) -> None:
    """Save how a checkpoint holds its tensors, for a trainer that cannot work that out, as verl."""
    from lowroll.checkpoint.writer.layout import Layout

    options.check_json_out(out, overwrite)
    Layout.load(model).save(out)
    terminal.echo_err(f"Layout: {out}")
