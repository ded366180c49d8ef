"""The search in `lowroll plan`: the flags of its budget, and the table of its result."""

import math
import re
from typing import TYPE_CHECKING

from lowroll.cli import terminal
from lowroll.cli.sizes import parse_bytes
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.analysis.search import Budget, SearchResult
    from lowroll.analysis.statistics import Estimate

_GROWTH = re.compile(r"(\+?)(\d{1,6}(?:\.\d+)?) ?%")


def parse_budget(max_kl: float | None, max_bytes: str | None) -> "Budget":
    """Read `--max-kl` or `--max-bytes`. The latter is a size, or a share such as +10% or 110%."""
    from lowroll.analysis.search import Budget

    if max_bytes is None:
        if max_kl is None or not 0 < max_kl < math.inf:
            raise LowrollError(f"--max-kl must be a positive number, not {max_kl}.")
        return Budget(max_kl=max_kl)
    if max_kl is not None:
        raise LowrollError("Give either --max-kl or --max-bytes.")
    if growth := _GROWTH.fullmatch(max_bytes.strip()):
        plus, percent = growth.groups()
        return Budget(max_growth=float(percent) / 100 + (1 if plus else 0))
    return Budget(max_bytes=parse_bytes(max_bytes, "--max-bytes"))


def _cell(estimate: "Estimate | None") -> str:
    if estimate is None:
        return "-"
    interval = "" if estimate.low is None else f" ({estimate.low:.2g} – {estimate.high:.2g})"
    return f"{estimate.value:.3g}{interval}"


def print_result(result: "SearchResult") -> None:
    """Print how the chosen plan compares with the default and with keeping the last layers."""
    from lowroll.utils.memory import format_bytes

    rows = [["plan", "weights", "to the default", "KL a token", "the chosen plan's, to this"]]
    for name, point, ratio in (
        ("chosen", result.chosen, None),
        ("default", result.default, result.to_default),
        ("last layers kept", result.last_layers, result.to_last_layers),
    ):
        growth = f"{point.nbytes / result.default.nbytes - 1:+.1%}"
        rows.append([name, format_bytes(point.nbytes), growth, _cell(point.kl), _cell(ratio)])
    intervals = "" if result.default.kl.high is None else ", with 95% intervals"
    terminal.echo(
        f"\nOn {result.tokens:,} tokens of {result.prompts:,} held-out prompts{intervals}:\n"
    )
    terminal.echo_table(rows, numeric=range(1, 5))
    if result.prompts_needed:
        terminal.echo_wrapped(
            "\nToo few prompts to compare these plans. Half are held out, so it would take about "
            f"{result.prompts_needed:,}; --limit and --prompts FILE give more."
        )
