"""The precision that a user asks for, as one value."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from lowroll.formats import scheme_for
from lowroll.planning.plan_file import Format, resolve_format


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
    quantize_head: bool = False
    kv_format: str = "bf16"

    def __post_init__(self) -> None:
        if isinstance(self.keep, Iterator):  # It is read more than once.
            object.__setattr__(self, "keep", list(self.keep))

    @property
    def selects_tensors(self) -> bool:
        """Whether these settings depart from the usual choice of tensors for the format."""
        return bool(self.keep or self.quantize_router)

    @property
    def keywords(self) -> dict[str, Any]:
        """The settings as `Engine` and `make_exact` take them."""
        return dict(vars(self))

    def in_format(self, format: str, compared: Collection[str]) -> "Precision":
        """Apply these settings to one of several formats that are compared.

        INT8 inputs go to those that can have them, and the others keep their default. If none can,
        they go to all, which refuse them.
        """
        is_exempt = self.activations == "int8" and any(map(_takes_int8_inputs, compared))
        if is_exempt and not _takes_int8_inputs(format):
            return replace(self, format=format, activations=None)
        return replace(self, format=format)


def _takes_int8_inputs(format: str) -> bool:
    resolved = resolve_format(format)
    scheme = scheme_for(resolved) if isinstance(resolved, str) else None
    return bool(scheme and (scheme.is_int8 or "int8" in scheme.activation_choices))


def needs_calibration(activations: str | None, kv_format: str) -> bool:
    """Say whether these settings use static scales, which must be stored or calibrated."""
    return activations == "static" or kv_format == "fp8"
