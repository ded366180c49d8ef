"""The tables that `lowroll eval` prints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowroll.cli import terminal

Results = list[dict[str, Any]]


def show_gsm8k(questions: int, filters: Sequence[str], results: Results) -> None:
    against = _against(results)
    rows = [["format", *(title for name in filters for title in (name, *against))]]
    for result in results:
        cells = (_cells(result[name], 100, 1)[: 1 + len(against)] for name in filters)
        rows.append([result["format"], *(cell for pair in cells for cell in pair)])
    terminal.say(f"\nGSM8K, {questions:,} questions: exact match in %, ± one standard error\n")
    terminal.say_table(rows, numeric=range(1, len(rows[0])))


def show_rewards(file: Path, questions: int, results: Results) -> None:
    """Print the means over all prompts, and over each data source if there are several."""
    against = _against(results)
    rows = [["data source", "score", "format", "mean", *against]]
    sources = list(results[0]["data_sources"])
    for source in [None, *sources] if len(sources) > 1 else [None]:
        summaries = [
            (r if source is None else r["data_sources"][source])["scores"] for r in results
        ]
        for key in dict.fromkeys(key for summary in summaries for key in summary):
            for result, summary in zip(results, summaries, strict=True):
                if key in summary:
                    cells = _cells(summary[key], 1, 3)[: 1 + len(against)]
                    rows.append([source or "all", key, result["format"], *cells])
    terminal.say(f"\n{file}, {questions:,} prompts: greedy, ± one standard error\n")
    terminal.say_table(rows, numeric=range(3, len(rows[0])))


def _against(results: Results) -> list[str]:
    return [f"against {results[0]['format']}"] if len(results) > 1 else []


def _cells(summary: dict[str, Any], scale: int, digits: int) -> list[str]:
    """Word a mean, and its difference from the baseline's."""

    def worded(mean: dict[str, Any], sign: str) -> str:
        error = "" if mean["stderr"] is None else f" ± {scale * mean['stderr']:.{digits}f}"
        return f"{scale * mean['value']:{sign}.{digits}f}{error}"

    if (difference := summary["difference"]) is None:
        return [worded(summary, ""), ""]
    counts = f"({difference['gained']} gained, {difference['lost']} lost)"
    return [worded(summary, ""), f"{worded(difference, '+')} {counts}"]
