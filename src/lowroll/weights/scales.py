"""The scales that come from calibration rather than from weights."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class CalibratedScales:
    """The static scales of a model's activations and KV cache.

    All are multipliers that fp32 holds exactly. A dialect that stores a divisor stores 1/x.

    Attributes:
        inputs: static activation scales, by `Entry.group`. A layer's experts share theirs.
        kv: the FP8 KV cache's key and value scales, by the attention module's name in memory.
    """

    inputs: dict[str, float] = field(default_factory=dict)
    kv: dict[str, tuple[float, float]] = field(default_factory=dict)

    def document(self) -> dict[str, Any]:
        """Describe the scales as layouts and unfinished conversions store them."""
        return {"inputs": self.inputs, "kv": self.kv}

    @classmethod
    def from_document(cls, fields: dict[str, Any]) -> "CalibratedScales":
        """Rebuild the scales from what `document` gave."""
        inputs = {group: float(value) for group, value in fields["inputs"].items()}
        return cls(inputs, {name: (float(k), float(v)) for name, (k, v) in fields["kv"].items()})
