"""The static input scales and KV scales that a conversion writes."""

from collections.abc import Callable, Iterable
from typing import Any

from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.inventory import Inventory
from lowroll.checkpoint.writer.spec import OutputSpec
from lowroll.errors import LowrollError, short_list
from lowroll.planning import Model, Precision
from lowroll.weights import CalibratedScales


def needs_scales(target: OutputSpec) -> bool:
    return "static" in target.activations or target.kv_format == "fp8"


def stored_scales(
    checkpoint: Checkpoint, inventory: Inventory, target: OutputSpec
) -> CalibratedScales | None:
    """The source's own scales, if they are all that the target needs."""
    scales = checkpoint.scales(target.plan)
    if target.kv_format == "fp8" and not scales.kv:
        return None
    for entry in target.plan.entries:
        if entry.scheme and entry.activations == "static":
            rule = inventory.placed[entry.name][0].rule
            if entry.group not in scales.inputs or rule is None:
                return None
            # An input's scale depends on the type that it is rounded to, not on the weights.
            if rule.scheme.element is not entry.scheme.element:
                return None
    return scales


def calibrate(
    model: Model,
    target: OutputSpec,
    precision: Precision,
    prompts: Iterable[Any] | None,
    progress: Callable[[int], None],
) -> tuple[CalibratedScales, list[str]]:
    """Scales from running the model on the prompts, and the report on their coverage."""
    if prompts is None:
        raise LowrollError(
            "Static activations and an FP8 KV cache need scales that this model does not store. "
            "Give prompts to calibrate on (calibration=, or --calibration FILE)."
        )
    from lowroll.engine import Engine

    engine = Engine(model, **precision.keywords, calibration=prompts, progress=progress)
    assert engine.calibration
    static = (entry for entry in target.plan.entries if entry.activations == "static")
    if lacking := [e.name for e in static if e.group not in engine.calibration.scales.inputs]:
        raise LowrollError(
            f"The source holds {short_list(lacking)} unquantized, and is run as it is stored, so "
            "calibration gave them no scale. Keep them (--keep), or convert to bf16 first."
        )
    return engine.calibration.scales, engine.calibration.report()
