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

from lowroll.analysis.audit.results import Bucket, Explanation, VariantResult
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


def _label(variant: VariantResult) -> str:
    """Return a variant's name, with a long path of a plan file cut short."""
    return plotting.label(variant.format, 24) + variant.name.removeprefix(variant.format)


def _label_rows(axes: Axes, variants: list[VariantResult], label: str) -> None:
    axes.set_yticks(range(len(variants)), [_label(v).replace(", ", ",\n") for v in variants])
    axes.set(xlabel=label, ylim=(len(variants) - 0.5, -0.5))
    axes.figure.set_figheight(max(_HEIGHT, 0.6 + 0.36 * len(variants)))  # type: ignore[union-attr]


def _draw_bars(axes: Axes, variants: list[VariantResult], values: list[float], label: str) -> None:
    rows = range(len(variants))
    axes.barh(rows, values, height=0.6, color=list(map(_colour, rows)))
    _label_rows(axes, variants, label)


def _add_legend(axes: Axes, variants: list[VariantResult]) -> None:
    figure = axes.figure
    assert isinstance(figure, Figure)
    plotting.legend(figure, axes.lines, list(map(_label, variants)), ncols=2, fontsize=8)
    figure.set_figheight(_HEIGHT + 0.08 * len(variants))


def _draw_kl(axes: Axes, variants: list[VariantResult]) -> None:
    kls = [variant.full_kl for variant in variants]
    _draw_bars(axes, variants, [kl.value for kl in kls], "KL(rollout ‖ trainer) a token")
    for row, kl in enumerate(kls):
        if kl.low is not None and kl.high is not None:
            axes.plot([kl.low, kl.high], [row, row], "|-", color=_INK)
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _draw_gaps(axes: Axes, variants: list[VariantResult]) -> None:
    """Draw the share of sampled tokens whose logprobs differ by more than each size."""
    sizes = np.geomspace(1e-5, 10, 120)
    for index, variant in enumerate(variants):
        gaps = np.sort(np.abs(variant.gaps))
        above = 1 - np.searchsorted(gaps, sizes) / len(gaps)
        axes.plot(sizes, above, color=_colour(index))
    axes.set(xscale="log", xlabel="|trainer logprob − rollout logprob|", ylabel="tokens above it")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plotting.plain_ticks(axes.xaxis)
    _add_legend(axes, variants)


def _draw_changed_experts(axes: Axes, variants: list[VariantResult]) -> None:
    for index, variant in enumerate(variants):
        axes.plot(variant.changed_expert_sets_by_layer, ".-", color=_colour(index))
    axes.set(xlabel="MoE layer", ylabel="tokens")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(axes, variants)


def _draw_speed(axes: Axes, variants: list[VariantResult]) -> None:
    timed = [(index, v, v.speed.timings) for index, v in enumerate(variants) if v.speed]
    for row, (index, _, timings) in enumerate(timed):
        axes.plot(timings, [row] * len(timings), "o", color=_colour(index), alpha=0.6)
    _label_rows(axes, [variant for _, variant, _ in timed], "tokens/s in decoding")
    axes.set_xlim(left=0)


def _draw_memory(axes: Axes, variants: list[VariantResult]) -> None:
    _draw_bars(axes, variants, [v.weight_bytes / 2**30 for v in variants], "GiB")


def _draw_heat_map(axes: Axes, explanation: Explanation) -> None:
    """Draw each group's share of the KL. The cells are shapes, since the page loads no images."""
    kinds = list(dict.fromkeys(group.kind for group in explanation.groups))
    shares = np.full((len(kinds), max(group.layer for group in explanation.groups) + 1), np.nan)
    for group in explanation.groups:
        shares[kinds.index(group.kind), group.layer] = group.part
    shares /= explanation.estimated_kl or 1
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


def _draw_buckets(label: str, axes: Axes, buckets: list[Bucket]) -> None:
    names = [f"{bucket.low:g}–{bucket.high:g}" for bucket in buckets]
    axes.bar(names, [bucket.kl for bucket in buckets], color=_colour(2))
    axes.set(xlabel=label, ylabel="KL a token")
    axes.tick_params("x", labelsize=8)


def _render_svg(draw: Callable[[Axes, T], None], data: T, width: float = 5.2) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure = Figure(figsize=(width, _HEIGHT), layout="constrained")
        draw(figure.subplots(), data)
        text = io.StringIO()
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=blank)
    svg = text.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor")


def variant_plots(variants: list[VariantResult]) -> dict[str, str]:
    """Draw the plots that compare the variants, and return each by its title."""
    drawings = {
        "Full-vocabulary KL, with 95% intervals": _draw_kl,
        "How far sampled tokens differ": _draw_gaps,
    }
    if variants[0].changed_expert_sets:
        drawings["Tokens sent to other experts than in the trainer"] = _draw_changed_experts
    drawings |= {"Speed, with a dot for each timing": _draw_speed, "Weight memory": _draw_memory}
    return {title: _render_svg(draw, variants) for title, draw in drawings.items()}


def explanation_plots(explanation: Explanation) -> dict[str, str]:
    """Draw an explanation's plots, and return each by its title. The first is twice as wide."""
    position = partial(_draw_buckets, "position in the sample")
    probability = partial(_draw_buckets, "probability of the sampled token")
    return {
        "Share of the estimated KL, by layer and kind": _render_svg(
            _draw_heat_map, explanation, 10.4
        ),
        "By position": _render_svg(position, explanation.by_position),
        "By token probability": _render_svg(probability, explanation.by_probability),
    }
