"""The precision that a user asks for, as one value."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from lowroll.planning.plan_file import Format


@dataclass(frozen=True)
class Precision:
    """The settings that decide a model's numerics. `Engine` describes each of them.

    Public functions and commands take them as keywords, and pass this on.
    """

    format: Format = "bf16"
    _: KW_ONLY
    activations: str | None = None
    keep: Iterable[str] | None = None
    quantize_router: bool = False
    kv_format: str = "bf16"

    def __post_init__(self) -> None:
        if isinstance(self.keep, Iterator):  # It is read more than once.
            object.__setattr__(self, "keep", list(self.keep))

    @property
    def selects_tensors(self) -> bool:
        """Whether these settings depart from the usual choice of tensors to quantize."""
        return bool(self.keep or self.quantize_router)

    @property
    def keywords(self) -> dict[str, Any]:
        """The settings as `Engine` and `make_exact` take them."""
        return dict(vars(self))


def needs_calibration(activations: str | None, kv_format: str) -> bool:
    """Say whether these settings use static scales, which must be stored or calibrated."""
    return activations == "static" or kv_format == "fp8"
