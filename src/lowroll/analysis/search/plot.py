"""KL against bytes."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lowroll.analysis.search.searcher import Found
from lowroll.utils import plotting
from lowroll.utils.files import translate_io_errors


def plot(found: Found, path: Path) -> None:
    with rc_context(plotting.STYLE):
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        _draw(figure.subplots(), found)
        with translate_io_errors(path):
            figure.savefig(path, dpi=120)


def _draw(axes: Axes, found: Found) -> None:
    for label, points, style in (
        ("searched plans", sorted([*found.curve, found.chosen], key=lambda p: p.nbytes), "C0.-"),
        ("the chosen plan", [found.chosen], "C2o"),
        ("the default plan", [found.default], "C7s"),
        ("keeping the last layers", [found.last_layers], "C1^"),
    ):
        sizes, estimates = (
            [point.nbytes / 2**30 for point in points],
            [point.kl for point in points],
        )
        axes.plot(sizes, [each.value for each in estimates], style, label=label)
        lows, highs = [e.low or e.value for e in estimates], [e.high or e.value for e in estimates]
        axes.vlines(sizes, lows, highs, color=style[:2], alpha=0.5)
    axes.set(xlabel="weights, GiB", ylabel="KL a token, on held-out prompts", yscale="log")
    plotting.plain_ticks(axes.yaxis)
    axes.legend()
