"""Plots of reward and mismatch by step, for several runs side by side."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lowroll.errors import LowrollError, check_choice, short_list
from lowroll.train.run_folder import BOOKKEEPING_KEYS, STEP, is_unused, read_metrics, read_run_info
from lowroll.train.sampling import Metrics
from lowroll.utils import plotting
from lowroll.utils.files import translate_io_errors
from lowroll.utils.isolation import warn

_HELD_OUT = "held out"  # one name for a metric whose own depends on the task and on eval.n
_PANELS = {
    "critic/score/mean": "Reward in training",
    _HELD_OUT: "Held-out reward",
    "rollout_corr/k3_kl": "Mismatch KL (k3)",
}
_LINEAR_BELOW = 1e-6  # on the KL's axis, so that an exact run shows at zero


def plot(runs: Sequence[Path], out: Path) -> None:
    """Draw a line for each group of runs, in a panel for each metric, and save the picture."""
    check_choice("type of picture", out.suffix.lower(), (".png", ".svg", ".pdf"))
    groups = group_runs(runs)
    labels = [
        plotting.label(label) + (f" ({len(group)} runs)" if len(group) > 1 else "")
        for label, group in groups.items()
    ]
    with rc_context(plotting.STYLE):
        figure = Figure(figsize=(12, 4), layout="constrained")
        for axes, (metric, title) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
            for index, group in enumerate(groups.values()):
                _draw(axes, metric, group, f"C{index}")
            axes.set(title=title, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_yscale("symlog", linthresh=_LINEAR_BELOW)  # the last panel is the KL's
        axes.set_ylim(-0.2 * _LINEAR_BELOW, 3 * max(_LINEAR_BELOW, axes.dataLim.y1))
        axes.yaxis.set_major_formatter("{x:g}")
        plotting.legend(figure, axes.lines, labels, ncols=3 if max(map(len, labels)) <= 45 else 1)
        with translate_io_errors(out):
            figure.savefig(out, dpi=110)


def group_runs(runs: Sequence[Path]) -> dict[str, list[list[Metrics]]]:
    """Group the metrics of runs that differ only in their seed, labelled by what sets them apart.

    A run that has not finished a step is left out with a warning, rather than refused.
    """
    settings = {run: read_run_info(run).config.flatten() for run in runs if not is_unused(run)}
    metrics = {run: rows for run in settings if (rows := read_metrics(run))}
    if empty := [str(run) for run in runs if run not in metrics]:
        if not metrics:
            raise LowrollError(f"No step has finished yet in {short_list(empty)}.")
        warn(f"Left out, as no step has finished yet: {short_list(empty)}.")
    first, *others = (settings[run] for run in metrics)
    keys = [key for key in first if not key.startswith(("seed", *BOOKKEEPING_KEYS))]
    differing = [key for key in keys if any(other[key] != first[key] for other in others)]
    label_keys = differing or ["rollout.format", "mismatch.handling"]
    groups = defaultdict(list)
    for run, rows in metrics.items():
        label = ", ".join(filter(None, (_describe(key, settings[run][key]) for key in label_keys)))
        groups[label].append(_rename_held_out(settings[run]["task.name"] or "prompts", rows))
    return groups


def _rename_held_out(task_name: str, rows: list[Metrics]) -> list[Metrics]:
    """Rename the reward over all held-out prompts, but not those of single data sources."""
    overall = re.compile(rf"val-core/{re.escape(task_name)}/reward/mean@\d+")
    return [{_HELD_OUT if overall.fullmatch(k) else k: v for k, v in row.items()} for row in rows]


def _describe(key: str, value: object) -> str:
    """Write a setting for a label. A flag is its name if it is on, and otherwise nothing."""
    name = key.rpartition(".")[2]
    if isinstance(value, bool):
        return name if value else ""
    text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if name in ("format", "handling") else f"{name}={text}"


def _draw(axes: Axes, metric: str, runs: list[list[Metrics]], color: str) -> None:
    """Draw a metric's mean over runs, in a band from the lowest value to the highest."""
    by_step = defaultdict[float, list[float]](list)
    for row in (row for rows in runs for row in rows if metric in row):
        by_step[row[STEP]].append(row[metric])
    steps = sorted(by_step)
    low = [np.min(by_step[step]) for step in steps]
    mean = [np.mean(by_step[step]) for step in steps]
    high = [np.max(by_step[step]) for step in steps]
    axes.plot(steps, mean, color=color, linewidth=1.3, marker="." if len(steps) < 20 else "")
    axes.fill_between(steps, low, high, color=color, alpha=0.12, linewidth=0)
