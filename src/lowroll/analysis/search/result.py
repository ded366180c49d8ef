"""The result of a search, as JSON and as a plot of KL against bytes."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lowroll.analysis.statistics import Estimate
from lowroll.planning import Plan
from lowroll.utils import plotting
from lowroll.utils.files import translate_io_errors


@dataclass(frozen=True)
class PlanPoint:
    """A plan's size, and its KL per token on the held-out prompts."""

    nbytes: int
    kl: Estimate


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The plan that was found, and how it compares with others on the held-out prompts.

    The field names, and those of `PlanPoint`, are the keys under `measured` in a plan file.

    Attributes:
        plan: the plan that was found.
        chosen: its figures.
        default: those of the format's own plan.
        last_layers: those of keeping the last layers, at no fewer bytes.
        to_default: the paired ratio of the chosen plan's KL to that of `default`.
        to_last_layers: the same for `last_layers`.
        curve: the search's plans at other sizes.
        prompts: how many were held out.
        tokens: how many were sampled for them.
    """

    plan: Plan
    chosen: PlanPoint
    default: PlanPoint
    last_layers: PlanPoint
    to_default: Estimate | None
    to_last_layers: Estimate | None
    curve: list[PlanPoint]
    prompts: int
    tokens: int

    @property
    def prompts_needed(self) -> int | None:
        """About how many prompts in all would settle the comparisons, if these left one open."""
        ratios = filter(None, (self.to_default, self.to_last_layers))
        needs = [ratio.prompts_needed(self.prompts, 1) for ratio in ratios]
        return max((2 * held_out for held_out in needs if held_out), default=None)

    def document(self) -> dict[str, Any]:
        """Return the figures as JSON, without the plan."""
        figures = {key: value for key, value in asdict(self).items() if key != "plan"}
        return figures | {"prompts_needed": self.prompts_needed}


def save_plot(result: SearchResult, path: Path) -> None:
    """Save a plot of each measured plan's KL against its size."""
    curve = sorted([*result.curve, result.chosen], key=lambda point: point.nbytes)
    with rc_context(plotting.STYLE):
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        _draw_points(axes, curve, "C0", ".-", "searched plans")
        _draw_points(axes, [result.chosen], "C2", "o", "the chosen plan")
        _draw_points(axes, [result.default], "C7", "s", "the default plan")
        _draw_points(axes, [result.last_layers], "C1", "^", "keeping the last layers")
        axes.set(xlabel="weights, GiB", ylabel="KL a token, on held-out prompts", yscale="log")
        plotting.plain_ticks(axes.yaxis)
        axes.legend()
        with translate_io_errors(path):
            figure.savefig(path, dpi=120)


def _draw_points(axes: Axes, points: list[PlanPoint], colour: str, style: str, label: str) -> None:
    sizes = [point.nbytes / 2**30 for point in points]
    axes.plot(sizes, [point.kl.value for point in points], style, color=colour, label=label)
    lows = [point.kl.low or point.kl.value for point in points]
    highs = [point.kl.high or point.kl.value for point in points]
    axes.vlines(sizes, lows, highs, color=colour, alpha=0.5)
