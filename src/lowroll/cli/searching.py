"""The part of `lowroll plan` that meets a budget."""

import math
import re
from typing import TYPE_CHECKING

from lowroll.cli import terminal
from lowroll.cli.sizes import parse_bytes
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.analysis.search import Budget, Found
    from lowroll.analysis.statistics import Estimate

_GROWTH = re.compile(r"(\+?)(\d{1,6}(?:\.\d+)?) ?%")


def budget_for(max_kl: float | None, max_bytes: str | None) -> "Budget":
    from lowroll.analysis.search import Budget

    if max_bytes is None:
        if max_kl is None or not 0 < max_kl < math.inf:
            raise LowrollError(f"--max-kl must be a positive number, not {max_kl}.")
        return Budget(max_kl=max_kl)
    if max_kl is not None:
        raise LowrollError("Give either --max-kl or --max-bytes.")
    if growth := _GROWTH.fullmatch(max_bytes.strip()):
        return Budget(max_growth=bool(growth[1]) + float(growth[2]) / 100)
    return Budget(max_bytes=parse_bytes(max_bytes, "--max-bytes"))


def _worded(estimate: "Estimate | None") -> str:
    if estimate is None:
        return "-"
    interval = "" if estimate.low is None else f" ({estimate.low:.2g} – {estimate.high:.2g})"
    return f"{estimate.value:.3g}{interval}"


def say(found: "Found") -> None:
    from lowroll.utils.memory import format_bytes

    rows = [["plan", "weights", "to the default", "KL a token", "the chosen plan's, to this"]]
    for name, point, ratio in (
        ("chosen", found.chosen, None),
        ("default", found.default, found.to_default),
        ("last layers kept", found.last_layers, found.to_last_layers),
    ):
        growth = f"{point.nbytes / found.default.nbytes - 1:+.1%}"
        rows.append([name, format_bytes(point.nbytes), growth, _worded(point.kl), _worded(ratio)])
    intervals = ", with 95% intervals" * (found.default.kl.high is not None)
    terminal.say(
        f"\nOn {found.tokens:,} tokens of {found.prompts:,} held-out prompts{intervals}:\n"
    )
    terminal.say_table(rows, numeric=range(1, 5))
    if found.prompts_needed:
        terminal.say_wrapped(
            "\nToo few prompts to compare these plans. Half are held out, so it would take about "
            f"{found.prompts_needed:,}; --limit and --prompts FILE give more."
        )
