"""The report's plots, as SVG that takes its ink colour from the page."""

import io
from collections.abc import Callable

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lowroll.audit.results import Finding

_INK = "#010203"  # stands for the page's text colour until the SVG is written
_COLOURS = ("#8a8f98", "#e07b39", "#3b82d6", "#b565c9", "#2fa37c")
_STYLE = {
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK
    ),
}


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _bars(axes: Axes, findings: list[Finding], values: list[float], label: str) -> None:
    names = [finding.name.replace(", ", ",\n") for finding in findings]
    axes.barh(names, values, height=0.6, color=[_colour(i) for i in range(len(findings))])
    axes.invert_yaxis()
    axes.set_xlabel(label)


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
        axes.plot(sizes, above, color=_colour(index), label=finding.name)
    axes.set(xscale="log", xlabel="|trainer logprob − rollout logprob|", ylabel="tokens above it")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside upper center", ncols=3, fontsize=8)


def _layers(axes: Axes, findings: list[Finding]) -> None:
    for index, finding in enumerate(findings):
        shares = finding.changed_expert_sets_by_layer
        axes.plot(shares, ".-", color=_colour(index), label=finding.name)
    axes.set(xlabel="MoE layer", ylabel="tokens")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside upper center", ncols=3, fontsize=8)


def _speed(axes: Axes, findings: list[Finding]) -> None:
    _bars(axes, findings, [f.tokens_per_second for f in findings], "tokens/s, prefill included")


def _memory(axes: Axes, findings: list[Finding]) -> None:
    _bars(axes, findings, [f.weight_bytes / 2**30 for f in findings], "GiB")


def _svg(draw: Callable[[Axes, list[Finding]], None], findings: list[Finding]) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure, text = Figure(figsize=(5.2, 2.9), layout="constrained"), io.StringIO()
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
    drawings |= {"Speed": _speed, "Weight memory": _memory}
    return {title: _svg(draw, findings) for title, draw in drawings.items()}
