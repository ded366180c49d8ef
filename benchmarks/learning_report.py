"""The plot and the tables of learning.py. Every interval is Student's, at 95%, over the seeds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from lowroll.train.run_folder import STEP
from lowroll.utils import plotting

from harness import show

HELD_OUT = "val-core/prompts/reward/mean@1"
KL = "rollout_corr/k3_kl"
# The quantiles 0.975 and 0.8 of Student's t, by the number of seeds.
T_QUANTILES = {2: (12.706, 1.376), 5: (2.776, 0.941)}


@dataclass
class Result:
    """A run's metrics by step, and its last held-out reward in BF16 and in its rollout format."""

    metrics: list[dict[str, float]]
    in_bf16: float
    in_format: float

    def series(self, metric: str) -> dict[float, float]:
        return {row[STEP]: row[metric] for row in self.metrics if metric in row}


Arms = dict[str, list[Result]]


def standard_error(by_seed: ArrayLike) -> np.ndarray:
    return np.std(by_seed, axis=0, ddof=1) / np.sqrt(len(by_seed))


def interval(by_seed: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over the first axis, and half the width of its interval."""
    return np.mean(by_seed, axis=0), T_QUANTILES[len(by_seed)][0] * standard_error(by_seed)


def finals(results: list[Result]) -> np.ndarray:
    """Return the last rewards as [seeds, in BF16 or in the rollout format]."""
    return np.array([[result.in_bf16, result.in_format] for result in results])


def show_tables(arms: Arms) -> None:
    """Print each arm's rewards, and their differences from its baseline's, paired by seed.

    The baseline is the arm that is named before the comma, or else the first.
    """
    first = next(iter(arms))
    rows, errors = [], []
    for name, results in arms.items():
        kls = np.mean([list(result.series(KL).values()) for result in results], axis=0)
        rewards = map("{:.3f} ± {:.3f}".format, *interval(finals(results)))
        rows.append([name, f"{kls[0]:.2g}", f"{kls[-1]:.2g}", *rewards])
    show(["Arm", "KL, first step", "KL, last step", "In BF16", "In its format"], *rows)
    rows = []
    for name in list(arms)[1:]:
        plain, comma, _ = name.partition(",")
        baseline = plain if comma and plain in arms else first
        differences = finals(arms[name]) - finals(arms[baseline])
        errors.append(standard_error(differences))
        rows.append([name, baseline, *map("{:+.3f} ± {:.3f}".format, *interval(differences))])
    show(["Arm", "Less", "In BF16", "In its format"], *rows)
    found = sum(T_QUANTILES[len(arms[first])]) * np.sqrt(np.mean(np.square(errors)))
    print(f"A true difference of {found:.3f} would be found four times in five.")


def _draw_by_step(axes: Axes, arms: Arms, metric: str) -> None:
    for index, results in enumerate(arms.values()):
        steps = list(results[0].series(metric))
        mean, half = interval([list(result.series(metric).values()) for result in results])
        axes.plot(steps, mean, color=f"C{index}", linewidth=1.5)
        axes.fill_between(steps, mean - half, mean + half, color=f"C{index}", alpha=0.1, lw=0)
    axes.set_xlabel("step")


def _draw_finals(axes: Axes, arms: Arms) -> None:
    for index, results in enumerate(arms.values()):
        for mean, half, shift, fill in zip(
            *interval(finals(results)), (-0.17, 0.17), ("white", None), strict=True
        ):
            axes.errorbar(mean, index + shift, xerr=half, fmt="o", color=f"C{index}", mfc=fill)
    axes.set_yticks(range(len(arms)), list(arms))
    for index, label in enumerate(axes.get_yticklabels()):
        label.set_color(f"C{index}")
    axes.invert_yaxis()
    axes.set_xlabel("○ in BF16    ● in its rollout format")


def plot(arms: Arms, out: Path) -> None:
    """Draw the reward and the KL by step, and the last rewards, whose labels are the legend."""
    with rc_context(plotting.STYLE):
        figure = Figure(figsize=(12, 3.8), layout="constrained")
        reward, kl, last = figure.subplots(1, 3)
        _draw_by_step(reward, arms, HELD_OUT)
        reward.set_title("Held-out reward of the rollouts")
        _draw_by_step(kl, arms, KL)
        kl.set_title("Mismatch KL per token")
        kl.set_yscale("symlog", linthresh=1e-4, linscale=0.3)  # so that 0 has a place
        kl.set_ylim(-2e-5, max(0.2, 1.5 * kl.dataLim.y1))
        kl.yaxis.set_major_formatter("{x:g}")
        _draw_finals(last, arms)
        last.set_title("Held-out reward at the end")
        figure.savefig(out, dpi=110)
