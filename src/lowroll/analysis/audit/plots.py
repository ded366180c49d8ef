"""The report's plots, as SVG that takes its ink colour from the page."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lowroll.analysis.audit.results import Bucket, Explanation, Finding
from lowroll.utils import plotting

T = TypeVar("T")

_INK = "#010203"  # stands for the page's text colour until the SVG is written
_COLOURS = ("#8a8f98", "#e07b39", "#3b82d6", "#b565c9", "#2fa37c", "#d6455d", "#c2a11f", "#31b0c9")
_HEIGHT = 2.9
_STYLE = {
    "svg.fonttype": "none",
    **plotting.STYLE,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK
    ),
}


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _name(finding: Finding) -> str:
    return plotting.label(finding.format, 24) + finding.name.removeprefix(finding.format)


def _rows(axes: Axes, findings: list[Finding], label: str) -> None:
    axes.set_yticks(range(len(findings)), [_name(f).replace(", ", ",\n") for f in findings])
    axes.set(xlabel=label, ylim=(len(findings) - 0.5, -0.5))
    axes.figure.set_figheight(max(_HEIGHT, 0.6 + 0.36 * len(findings)))  # type: ignore[union-attr]


def _bars(axes: Axes, findings: list[Finding], values: list[float], label: str) -> None:
    rows = range(len(findings))
    axes.barh(rows, values, height=0.6, color=list(map(_colour, rows)))
    _rows(axes, findings, label)


def _legend(axes: Axes, findings: list[Finding]) -> None:
    figure = axes.figure
    assert isinstance(figure, Figure)
    plotting.legend(figure, axes.lines, list(map(_name, findings)), ncols=2, fontsize=8)
    figure.set_figheight(_HEIGHT + 0.08 * len(findings))


def _kl(axes: Axes, findings: list[Finding]) -> None:
    _bars(axes, findings, [f.full_kl.value for f in findings], "KL(rollout ‖ trainer) a token")
    for row, finding in enumerate(findings):
        if finding.full_kl.low is not None and finding.full_kl.high is not None:
            axes.plot([finding.full_kl.low, finding.full_kl.high], [row, row], "|-", color=_INK)
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _gaps(axes: Axes, findings: list[Finding]) -> None:
    sizes = np.geomspace(1e-5, 10, 120)
    for index, finding in enumerate(findings):
        gaps = np.sort(np.abs(finding.gaps))
        above = 1 - np.searchsorted(gaps, sizes) / len(gaps)
        axes.plot(sizes, above, color=_colour(index))
    axes.set(xscale="log", xlabel="|trainer logprob − rollout logprob|", ylabel="tokens above it")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plotting.plain_ticks(axes.xaxis)
    _legend(axes, findings)


def _layers(axes: Axes, findings: list[Finding]) -> None:
    for index, finding in enumerate(findings):
        shares = finding.changed_expert_sets_by_layer
        axes.plot(shares, ".-", color=_colour(index))
    axes.set(xlabel="MoE layer", ylabel="tokens")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes, findings)


def _speed(axes: Axes, findings: list[Finding]) -> None:
    timed = [(index, f, f.speed.timings) for index, f in enumerate(findings) if f.speed]
    for row, (index, _, timings) in enumerate(timed):
        axes.plot(timings, [row] * len(timings), "o", color=_colour(index), alpha=0.6)
    _rows(axes, [finding for _, finding, _ in timed], "tokens/s in decoding")
    axes.set_xlim(left=0)


def _memory(axes: Axes, findings: list[Finding]) -> None:
    _bars(axes, findings, [f.weight_bytes / 2**30 for f in findings], "GiB")


def _heat(axes: Axes, explanation: Explanation) -> None:
    """Cells are drawn as shapes, since the page loads no images."""
    kinds = list(dict.fromkeys(group.kind for group in explanation.groups))
    shares = np.full((len(kinds), max(group.layer for group in explanation.groups) + 1), np.nan)
    for group in explanation.groups:
        shares[kinds.index(group.kind), group.layer] = group.part / (explanation.estimated or 1)
    scale = PowerNorm(0.5, 0, max(np.nanmax(shares), 1e-9))
    cells = axes.pcolormesh(
        range(shares.shape[1]), range(len(kinds)), shares, cmap="YlOrRd", norm=scale
    )
    axes.set(xlabel="layer", yticks=range(len(kinds)), yticklabels=kinds)
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    bar = axes.figure.colorbar(cells, format=PercentFormatter(1))
    assert bar.solids
    bar.solids.set_rasterized(False)
    bar.solids.set_edgecolor("face")


def _by_bucket(label: str, axes: Axes, buckets: list[Bucket]) -> None:
    names = [f"{bucket.low:g}–{bucket.high:g}" for bucket in buckets]
    axes.bar(names, [bucket.kl for bucket in buckets], color=_colour(2))
    axes.set(xlabel=label, ylabel="KL a token")
    axes.tick_params("x", labelsize=8)


def _svg(draw: Callable[[Axes, T], None], findings: T, width: float = 5.2) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure, text = Figure(figsize=(width, _HEIGHT), layout="constrained"), io.StringIO()
        draw(figure.subplots(), findings)
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=blank)
    svg = text.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor")


def plots(findings: list[Finding]) -> dict[str, str]:
    """Each plot by its title."""
    drawings = {
        "Full-vocabulary KL, with 95% intervals": _kl,
        "How far sampled tokens differ": _gaps,
    }
    if findings[0].changed_expert_sets:
        drawings["Tokens sent to other experts than in the trainer"] = _layers
    drawings |= {"Speed, with a dot for each timing": _speed, "Weight memory": _memory}
    return {title: _svg(draw, findings) for title, draw in drawings.items()}


def explanation_plots(explanation: Explanation) -> dict[str, str]:
    """The first is twice as wide."""
    position = partial(_by_bucket, "position in the sample")
    probability = partial(_by_bucket, "probability of the sampled token")
    return {
        "Share of the estimated KL, by layer and kind": _svg(_heat, explanation, 10.4),
        "By position": _svg(position, explanation.by_position),
        "By token probability": _svg(probability, explanation.by_probability),
    }
