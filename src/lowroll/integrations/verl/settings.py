"""lowroll's settings within verl's configuration, and what the log says of the plan."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from omegaconf import OmegaConf

from lowroll.errors import LowrollError, suggestion
from lowroll.formats.scheme import full_name
from lowroll.planning import Plan, Precision
from lowroll.planning.modules import fold_indices
from lowroll.utils.documents import validate

ROLLOUT = "actor_rollout_ref.rollout"
_SECTION = f"{ROLLOUT}.engine_kwargs.lowroll"


@dataclass(frozen=True)
class Settings:
    """The format in `rollout.quantization`, and the keys of `rollout.engine_kwargs.lowroll`.

    Attributes:
        format: a format, or a plan's file.
        keep, activations: as in `lowroll.plan`.
        tolerance: as in `lowroll.connect`.
        engine: further keywords of `lowroll.Engine`, if that is the rollout backend.
    """

    format: str
    keep: list[str] | None = None
    activations: str | None = None
    tolerance: float | None = None
    engine: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, rollout: Any) -> "Settings":
        """Read and check them in verl's rollout section, as a dataclass or as OmegaConf has it."""
        values = plain((rollout.engine_kwargs or {}).get("lowroll"))
        known = [each.name for each in fields(cls) if each.name != "format"]
        for key in values:
            if key not in known:
                raise LowrollError(
                    f"Unknown setting {_SECTION}.{key}. There are {', '.join(known)}, and the "
                    f"format is {ROLLOUT}.quantization.{suggestion(key, known)}"
                )
        try:
            settings = validate(cls, values | {"format": rollout.quantization or "bf16"})
        except ValueError as error:
            raise LowrollError(f"{_SECTION} is not valid: {error}.") from None
        if settings.tolerance is not None and not settings.tolerance > 0:
            raise LowrollError(f"{_SECTION}.tolerance must be positive, not {settings.tolerance}.")
        return settings

    @property
    def precision(self) -> Precision:
        return Precision(self.format, activations=self.activations, keep=self.keep)


def plain(section: Any) -> dict[str, Any]:
    """Copy a section of the configuration, which may be absent, into plain containers."""
    return OmegaConf.to_container(OmegaConf.create(section or {}), resolve=True)


def log_plan(plan: Plan, server: str) -> None:
    """Print each kind of tensor with its format, or with the reason for which it is kept."""
    decisions = Counter(
        (fold_indices(tensor.name), full_name(entry.scheme) if entry.scheme else None, entry.reason)
        for entry in plan.entries
        for tensor in entry.pieces
    )
    lines = [
        f"lowroll: rollouts in {plan.format} on {server}. "
        f"{len(plan.quantized):,} tensors are quantized, and {len(plan.kept):,} kept."
    ]
    for (name, format, reason), count in decisions.items():
        lines.append(f"lowroll:   {name} ({count:,}): {format or f'kept: {reason}'}")
    print("\n".join(lines), flush=True)
