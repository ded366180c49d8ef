"""The layout of `--help`: plain text that fits the terminal, with no word or flag ever cut."""

import inspect
import re
import textwrap
from typing import Any

from typer import Exit
from typer.core import TyperCommand, TyperGroup

from lowroll.cli.options import FORMATS
from lowroll.cli.runs import resolve_runs

FORMAT_LIST = f"Formats: {FORMATS}, bf16 or a plan's .json."
_WIDEST_TERM = 22  # A longer flag has its text on the next line.
_NO_BREAK = "\N{NO-BREAK SPACE}"


def _wrap(text: str, width: int, indent: str = "  ") -> list[str]:
    lines = textwrap.wrap(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_NO_BREAK, " ") for line in lines]


def _paragraphs(text: str | None, width: int) -> list[list[str]]:
    """Wrap each paragraph. As in click, one that begins with a backspace keeps its lines."""
    paragraphs = []
    for block in inspect.cleandoc(text or "").split("\n\n"):
        block = block.strip("\n")
        if block.startswith("\b"):
            paragraphs.append(textwrap.indent(block[1:].removeprefix("\n"), "  ").splitlines())
        else:
            paragraphs.append(_wrap(block, width))
    return paragraphs


def _section(title: str, rows: list[tuple[str, str]], width: int) -> list[str]:
    """Lay out terms and their texts in two columns. With no rows there is no section."""
    if not rows:
        return []
    column = 4 + min(max(len(term) for term, _ in rows), _WIDEST_TERM)
    lines = [f"{title}:"]
    for term, text in rows:
        first, *rest = _wrap(text, width, " " * column) or [""]
        is_beside = len(term) <= _WIDEST_TERM
        lines += [f"  {term}{first[len(term) + 2 :]}"] if is_beside else [f"  {term}", first]
        lines += rest
    return lines


def _term(parameter: Any) -> str:
    """Spell a parameter as it is typed. By default, a value is named by its flag's last word."""
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    flags = sorted([*parameter.opts, *parameter.secondary_opts], key=len)
    if parameter.is_flag:
        return ", ".join(flags)
    return f"{', '.join(flags)} {parameter.metavar or flags[-1].rpartition('-')[2].upper()}"


def _description(parameter: Any, context: Any) -> str:
    """Join a parameter's help, the formats if it takes one, and its default and range."""
    text = parameter.help or ""
    note = parameter.get_help_record(context)[1].removeprefix(text).strip()
    note = re.sub(r"(\d+)<=x<=", r"\1 to ", note).replace("x>=", "at least ")
    if "--format" in parameter.opts and FORMATS not in text:
        text += f" {FORMAT_LIST}"
    return f"{text} {note.replace(' ', _NO_BREAK)}"


class _PlainHelp:
    """A mixin that replaces typer's boxed tables, which waste half of an 80-column terminal."""

    def collect_usage_pieces(self: Any, ctx: Any) -> list[str]:
        pieces = ["[OPTIONS]"]
        for parameter in self.params:
            if parameter.param_type_name == "argument":
                term = _term(parameter)
                pieces.append(term if parameter.required or "[" in term else f"[{term}]")
        return [*pieces, "COMMAND [ARGS]..."] if isinstance(self, TyperGroup) else pieces

    def format_help(self: Any, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        width = formatter.width
        shown = [parameter for parameter in self.get_params(ctx) if not parameter.hidden]
        blocks = _paragraphs(self.help, width)
        for title, kind in (("Arguments", "argument"), ("Options", "option")):
            rows = [(_term(p), _description(p, ctx)) for p in shown if p.param_type_name == kind]
            blocks.append(_section(title, rows, width))
        commands = getattr(self, "commands", {}).items()
        summaries = [(name, command.help.partition("\n\n")[0]) for name, command in commands]
        blocks += [_section("Commands", summaries, width), *_paragraphs(self.epilog, width)]
        for lines in filter(None, blocks):
            formatter.write("\n" + "\n".join(lines) + "\n")


class Subcommand(_PlainHelp, TyperCommand):
    """One of lowroll's commands."""

    def invoke(self, ctx: Any) -> Any:
        resolve_runs(ctx)
        return super().invoke(ctx)


class RootCommand(_PlainHelp, TyperGroup):
    """The `lowroll` command itself. Given nothing, it prints its help on standard output."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args:
            print(ctx.get_help())
            raise Exit(2)
        return super().parse_args(ctx, args)
