"""The steps of a check: the headers, then each weight's values, then the targets."""

import os
from collections.abc import Callable, Iterator

from lowroll.checkpoint import StoredWeight
from lowroll.compat.shapes import check_deployment
from lowroll.conversion.check import issues, structure, targets, values
from lowroll.conversion.check.checked import CheckedCheckpoint
from lowroll.conversion.check.comparison import SourceComparison
from lowroll.conversion.check.report import CheckReport, group_issues

# These issues make an entry's precision wrong or unknown, which no ignore list could put right.
_WRONG_PRECISION = (
    issues.QUANTIZED_ROUTER,
    issues.QUANTIZED_GATE,
    issues.SKIPPED_EXPERTS,
    issues.CONTRADICTION,
    issues.MISSING_WEIGHT,
)


def check(
    checkpoint: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    target: str | None = None,
    tensor_parallel: int = 1,
    expert_parallel: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> CheckReport:
    """Examine a checkpoint. Only files that cannot be read at all raise.

    Args:
        checkpoint: a folder or a Hub name, in any dialect or unquantized.
        against: the checkpoint that it was made from.
        target: `vllm`, `sglang` or `transformers`.
        tensor_parallel: the number of ranks that the shapes must split over.
        expert_parallel: whether each of those ranks holds whole experts.
        progress: called with the bytes examined so far, and their total.
    """
    check_deployment(target, tensor_parallel)
    ckpt = CheckedCheckpoint(checkpoint)
    comparison = None if against is None else SourceComparison(ckpt, CheckedCheckpoint(against))
    found = list(structure.check_coverage(ckpt))
    found += structure.check_quantized_layers(ckpt)
    found += structure.check_model_config(ckpt)
    if comparison:
        found += comparison.check_mtp_layers()

    # A scale without its weight has been reported by `check_coverage`.
    stored = [weight for weight in ckpt.weights if weight.codes]
    header_issues = {weight.name: structure.check_headers(ckpt, weight) for weight in stored}
    found += filter(None, header_issues.values())
    if foreign := structure.foreign_tensor(ckpt):
        found.append(issues.UNREAD_VALUES.at(foreign))
    else:
        readable = [weight for weight in stored if not header_issues[weight.name]]
        found += _check_values(ckpt, readable, comparison, target, progress)

    found += targets.check_ignore_lists(ckpt, target, _entries_in_wrong_precision(ckpt, found))
    found += targets.check_loading(ckpt, target, tensor_parallel, expert_parallel)
    return CheckReport(
        dialect=ckpt.dialect,
        format=ckpt.plan.format,
        weights=len(ckpt.weights),
        findings=group_issues(issue for issue in found if issue.type.fails),
        notes=group_issues(issue for issue in found if not issue.type.fails),
        errors=comparison.errors if comparison else None,
    )


def _check_values(
    ckpt: CheckedCheckpoint,
    weights: list[StoredWeight],
    comparison: SourceComparison | None,
    target: str | None,
    progress: Callable[[int, int], None],
) -> Iterator[issues.Issue]:
    """Read the weights whose headers are valid, and the KV scales."""
    valid_weights = []
    done = 0
    total = sum(weight.header.nbytes for weight in weights)
    for weight in weights:
        if value_issues := list(values.check_values(ckpt, weight)):
            yield from value_issues
        else:
            valid_weights.append(weight)
            yield from comparison.compare(weight) if comparison else values.check_bias(ckpt, weight)
        done += weight.header.nbytes
        progress(done, total)
    yield from values.check_kv_scales(ckpt)
    yield from values.check_fused_scales(ckpt, valid_weights, target)


def _entries_in_wrong_precision(ckpt: CheckedCheckpoint, found: list[issues.Issue]) -> set[str]:
    names = {issue.name for issue in found if issue.type in _WRONG_PRECISION}
    return {
        entry.name
        for entry in ckpt.plan.entries
        if any(weight.name in names for weight in ckpt.inventory.by_entry[entry.name])
        or any(piece.name in names for piece in entry.pieces)
    }
