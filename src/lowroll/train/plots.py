"""Reward and mismatch by step, for several runs side by side."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lowroll.errors import LowrollError, check_choice, short_list
from lowroll.train.records import BOOKKEEPING, STEP, is_unused, read_metrics, read_settings
from lowroll.train.sampling import Metrics
from lowroll.utils import plotting
from lowroll.utils.files import translate_io_errors

_HELD_OUT = "held out"  # one name for a metric whose own depends on the task and on eval.n
_PANELS = {
    "critic/score/mean": "Reward in training",
    _HELD_OUT: "Held-out reward",
    "rollout_corr/k3_kl": "Mismatch KL (k3)",
}
_ZERO_BELOW = 1e-6  # the KL's axis is linear under this, so that an exact run shows at zero


def _begun(runs: Sequence[Path]) -> list[tuple[dict[str, Any], list[Metrics]]]:
    """Their settings and metrics. One that has only just started does not hold up the others."""
    found = {run: (read_settings(run), read_metrics(run)) for run in runs if not is_unused(run)}
    begun = {run: (settings, rows) for run, (settings, rows) in found.items() if rows}
    if early := [str(run) for run in runs if run not in begun]:
        if not begun:
            raise LowrollError(f"No step has finished yet in {short_list(early)}.")
        warnings.warn(f"Left out, as no step has finished yet: {short_list(early)}.", stacklevel=1)
    return list(begun.values())


def by_label(runs: Sequence[Path]) -> dict[str, list[list[Metrics]]]:
    """Runs that differ only in their seed go together, named by what sets them apart."""
    settings, metrics = zip(*_begun(runs), strict=True)
    telling = [
        key
        for key, value in settings[0].items()
        if not key.startswith(("seed", *BOOKKEEPING)) and any(s[key] != value for s in settings)
    ]
    groups = defaultdict(list)
    for own, rows in zip(settings, metrics, strict=True):
        words = [_word(key, own[key]) for key in telling or ("rollout.format", "mismatch.handling")]
        groups[", ".join(filter(None, words))].append(_with_held_out(own, rows))
    return groups


def _with_held_out(settings: dict[str, Any], rows: list[Metrics]) -> list[Metrics]:
    """Rename the reward over all held-out prompts, apart from those of single data sources."""
    overall = re.compile(
        rf"val-core/{re.escape(settings['task.name'] or 'prompts')}/reward/mean@\d+"
    )
    return [{_HELD_OUT if overall.fullmatch(k) else k: v for k, v in row.items()} for row in rows]


def _word(key: str, value: object) -> str:
    name = key.rpartition(".")[2]
    if isinstance(value, bool):
        return name * value
    text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if name in ("format", "handling") else f"{name}={text}"


def _draw(axes: Axes, metric: str, runs: list[list[Metrics]], colour: str) -> None:
    """The mean of the runs, in a band from the lowest to the highest."""
    by_step = defaultdict[float, list[float]](list)
    for row in (row for rows in runs for row in rows):
        by_step[row[STEP]] += [row[metric]] if metric in row else []
    steps = sorted(step for step, values in by_step.items() if values)
    low, mean, high = ([f(by_step[step]) for step in steps] for f in (np.min, np.mean, np.max))
    axes.plot(steps, mean, color=colour, linewidth=1.3, marker="." if len(steps) < 20 else "")
    axes.fill_between(steps, low, high, color=colour, alpha=0.12, linewidth=0)


def plot(runs: Sequence[Path], out: Path) -> None:
    check_choice("type of picture", out.suffix.lower(), (".png", ".svg", ".pdf"))
    groups = by_label(runs)
    with rc_context(plotting.STYLE):
        figure = Figure(figsize=(12, 4), layout="constrained")
        for axes, (metric, title) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
            for index, group in enumerate(groups.values()):
                _draw(axes, metric, group, f"C{index}")
            axes.set(title=title, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_yscale("symlog", linthresh=_ZERO_BELOW)
        axes.set_ylim(-0.2 * _ZERO_BELOW, 3 * max(_ZERO_BELOW, axes.dataLim.y1))
        axes.yaxis.set_major_formatter("{x:g}")
        labels = [plotting.label(k) + f" ({len(g)} runs)" * (len(g) > 1) for k, g in groups.items()]
        plotting.legend(figure, axes.lines, labels, ncols=3 if max(map(len, labels)) <= 45 else 1)
        with translate_io_errors(out):
            figure.savefig(out, dpi=110)
