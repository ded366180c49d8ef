"""The scales that come from calibration rather than from weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CalibratedScales:
    """The static scales of a model's activations and KV cache.

    All are multipliers that fp32 holds exactly. A dialect that stores a divisor stores 1/x.

    Layouts and unfinished conversions store the fields under these names. They have no defaults,
    so that a file that lacks one is refused.

    Attributes:
        inputs: static activation scales, by `Entry.group`. A layer's experts share theirs.
        kv: the FP8 KV cache's key and value scales, by the attention module's name in memory.
    """

    inputs: dict[str, float]
    kv: dict[str, tuple[float, float]]

    @classmethod
    def empty(cls) -> "CalibratedScales":
        """Make the scales of a model that has none."""
        return cls({}, {})
