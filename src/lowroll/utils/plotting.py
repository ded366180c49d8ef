"""The style and helpers of all plots, which keep matplotlib from reading a name as markup."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}
"""The settings for `rc_context`, around both drawing and saving. Log axes need `plain_ticks`."""


class _DecimalLogFormatter(LogFormatter):
    """A formatter that labels the usual ticks of a log axis, but with decimals such as 0.02."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def plain_ticks(axis: Axis) -> None:
    """Label a log axis without mathtext, in which its usual labels are written."""
    axis.set_major_formatter(_DecimalLogFormatter())
    axis.set_minor_formatter(_DecimalLogFormatter(labelOnlyBase=False))


def label(name: str, max_length: int = 100) -> str:
    """Spell out what no font draws, and keep the end of a name that would crowd out its plot."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)
    return text if len(text) <= max_length else f"…{text[1 - max_length :]}"


def legend(figure: Figure, lines: Sequence[Artist], labels: Sequence[str], **options: Any) -> None:
    """Put a legend above the plots. Left to itself, matplotlib drops labels that begin with `_`."""
    drawn = figure.legend(lines, ["-"] * len(lines), loc="outside upper center", **options)
    for text, own in zip(drawn.get_texts(), labels, strict=True):
        text.set_text(own)
