"""Thresholds, as verl writes them: `2.0`, or `"0.5_5.0"`."""

import math

from lowroll.errors import LowrollError

Threshold = float | str


def parse_bounds(threshold: object, name: str) -> tuple[float | None, float]:
    """The lower bound, if one is given, and the upper."""
    try:
        *lower, upper = map(float, str(threshold).split("_", 1))
    except ValueError:
        lower, upper = [], math.nan
    if str(threshold).count("_") > 1 or not 0 < next(iter(lower), upper) <= upper:
        raise LowrollError(
            f"{name} must be a positive number, or two in rising order as in '0.5_5.0', not "
            f"{threshold!r:.40}."
        )
    return next(iter(lower), None), upper
