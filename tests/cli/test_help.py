"""The text of `--help` at 80 columns."""

import re
from typing import Annotated

import pytest
import typer

from lowroll.cli import app
from lowroll.cli.help import Subcommand
from lowroll.formats import FORMATS

ROOT = typer.main.get_command(app)
COMMANDS = {"": ROOT, **ROOT.commands}


@pytest.fixture(autouse=True)
def _eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def lists_every_format(text):
    return set(FORMATS) <= set(re.findall(r"\w+", text))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_and_loses_nothing(command, name):
    shown = command(*name.split(), "--help").stdout
    own = COMMANDS[name]
    flowing = " ".join(shown.split())
    assert max(map(len, shown.splitlines())) <= 80
    assert shown.isascii()
    assert not re.search(r"[<{]|\x08", shown.partition("Options:")[0])
    summaries = [each.help.partition("\n\n")[0] for each in getattr(own, "commands", {}).values()]
    for text in (own.help, own.epilog or "", *summaries, *(p.help for p in own.params)):
        assert " ".join(text.replace("\b", "").split()) in flowing
    for parameter in own.params:
        assert parameter.help, parameter.name
        if parameter.param_type_name == "option":
            assert set(parameter.opts) <= set(re.findall(r"(?<= )-[\w-]+", shown))
        if parameter.default not in (None, False):
            assert f"default: {parameter.default}" in shown
        if "--format" in parameter.opts:
            assert lists_every_format(re.search(r"(?s)\n  --format.*?\n  -", shown)[0])


def test_the_bare_command_lists_commands_and_formats(command):
    result = command()
    assert (result.returncode, result.stdout) == (2, command("--help").stdout)
    assert lists_every_format(result.stdout)


def test_train_lists_its_settings_line_for_line(command):
    shown = command("train", "--help").stdout
    marked = [part for part in COMMANDS["train"].epilog.split("\n\n") if part.startswith("\b")]
    assert marked
    assert all(f"\n  {line}\n" in shown for part in marked for line in part.splitlines()[1:])


def test_marked_paragraphs_keep_their_lines(capsys):
    settings = "\b\n[rollout]\n  format   fp8_block\n  n        8\n\n\b\n[eval]\n  every    10"
    other = typer.Typer(rich_markup_mode=None)

    @other.command(cls=Subcommand, epilog=f"The\nsettings:\n\n{settings}")
    def run(count: Annotated[int, typer.Option(help="How many.")] = 1):
        """Do it."""

    other(["--help"], standalone_mode=False)
    assert capsys.readouterr().out.endswith(
        "  The settings:\n\n  [rollout]\n    format   fp8_block\n    n        8\n\n"
        "  [eval]\n    every    10\n"
    )
