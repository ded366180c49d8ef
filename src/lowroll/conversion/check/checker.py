"""The order of a check: headers, then each weight's values, then the readers."""

import os
from collections.abc import Callable

from lowroll.checkpoint.inventory import StoredWeight
from lowroll.compat.shapes import check_deployment
from lowroll.conversion.check import readers, scales, structure, values
from lowroll.conversion.check.comparison import Comparison
from lowroll.conversion.check.report import Report, Sighting, gather
from lowroll.conversion.check.subject import Subject

_STORED_WRONGLY = (
    structure.QUANTIZED_ROUTER,
    structure.QUANTIZED_GATE,
    structure.SKIPPED_EXPERTS,
    structure.CONTRADICTION,
    structure.MISSING_WEIGHT,
)


def check(
    checkpoint: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    target: str | None = None,
    tensor_parallel: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Examine a checkpoint. Only files that cannot be read at all raise.

    Args:
        checkpoint: a folder or a Hub name, in any dialect or unquantized.
        against: the checkpoint that it was made from.
        target: `vllm`, `sglang` or `transformers`.
        tensor_parallel: the number of ranks that the shapes must split over.
        progress: called with the bytes examined so far, and their total.
    """
    check_deployment(target, tensor_parallel)
    subject = Subject(checkpoint)
    comparison = None if against is None else Comparison(subject, Subject(against))
    seen = [*structure.coverage(subject), *structure.choice_of_layers(subject)]
    seen += structure.declared_parts(subject)
    seen += comparison.dropped() if comparison else ()

    sound = []
    done, total = 0, sum(stored.codes.nbytes for stored in subject.weights if stored.codes)
    for stored in subject.weights:
        if stored.codes is None:  # a scale without its weight, which `coverage` has reported
            continue
        if faults := _faults(subject, stored):
            seen += faults
        else:
            sound.append(stored)
            seen += (
                comparison.compare(stored) if comparison else values.rounded_bias(subject, stored)
            )
        done += stored.codes.nbytes
        progress(done, total)
    seen += scales.kv_scales(subject)
    seen += scales.fused_scales(subject, sound, fails=target != "transformers")

    seen += readers.ignore_lists(subject, target, _blamed(subject, seen))
    seen += readers.loading(subject, target, tensor_parallel)
    return Report(
        subject.dialect,
        subject.plan.format,
        len(subject.weights),
        *gather(seen),
        comparison.errors if comparison else None,
    )


def _faults(subject: Subject, stored: StoredWeight) -> list[Sighting]:
    fault = structure.layout_fault(subject, stored)
    return [fault] if fault else list(values.bad_values(subject, stored))


def _blamed(subject: Subject, seen: list[Sighting]) -> set[str]:
    """The entries of the plan whose precision is itself a finding, or is unknown."""
    names = {sighting.name for sighting in seen if sighting.problem in _STORED_WRONGLY}
    placed = subject.inventory.placed
    return {
        entry.name
        for entry in subject.layout.entries
        if any(stored.name in names for stored in placed[entry.name])
        or any(piece.name in names for piece in entry.pieces)
    }
