"""The `lowroll` command. Commands import torch only once they run, so `--help` answers at once."""

import atexit
import gc
import io
import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from lowroll.cli import train_settings
from lowroll.cli.audit import audit
from lowroll.cli.backends import backends
from lowroll.cli.check import check
from lowroll.cli.convert import convert
from lowroll.cli.devices import out_of_gpu_memory
from lowroll.cli.evaluate import evaluate
from lowroll.cli.generate import generate
from lowroll.cli.help import FORMAT_LIST, RootCommand, Subcommand
from lowroll.cli.layout import layout
from lowroll.cli.plan import plan
from lowroll.cli.plot import plot
from lowroll.cli.serve import serve
from lowroll.cli.terminal import echo_err
from lowroll.cli.train import train
from lowroll.errors import LowrollError, short_message

app = typer.Typer(
    cls=RootCommand,
    epilog=f"{FORMAT_LIST}\n\nBegin with `lowroll audit`. Every command has its own --help.",
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (audit, generate, plan, convert, check, layout, backends, serve):
    app.command(cls=Subcommand)(_command)
app.command(cls=Subcommand, epilog=train_settings.EPILOG)(train)
app.command(cls=Subcommand)(plot)
app.command("eval", cls=Subcommand)(evaluate)


def _show_version(asked: bool) -> None:
    if asked:
        print(version("lowroll"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Low-precision RL rollouts for Mixture-of-Experts models, with their mismatch measured."""


def _skip_final_gc() -> None:
    """Spare the seconds that Python spends collecting torch's modules as it exits.

    Triton's bindings report whatever is left uncollected as a leak, so with them the GC does run.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run a command. Bad input ends with status 2 and one message; Ctrl-C ends with 130."""
    atexit.register(_skip_final_gc)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: echo_err(f"Warning: {message}")
        try:
            app(prog_name="lowroll")
        except LowrollError as error:
            echo_err(f"Error: {error}")
            sys.exit(2)
        except MemoryError as error:
            cause = short_message(error)
            echo_err(f"Error: Not enough memory ({cause}). Choose a smaller model or batch.")
            sys.exit(2)
        except RuntimeError as error:
            if not (message := out_of_gpu_memory(error)):
                raise
            echo_err(f"Error: {message}")
            sys.exit(2)
