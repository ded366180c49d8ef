"""The steps of a check: the headers, then each weight's values, then the targets."""

import os
from collections.abc import Callable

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

    valid_weights = []
    done = 0
    total = sum(weight.codes.nbytes for weight in ckpt.weights if weight.codes)
    for weight in ckpt.weights:
        if weight.codes is None:  # a scale without its weight, which `check_coverage` has reported
            continue
        if header_issue := structure.check_headers(ckpt, weight):
            found.append(header_issue)
        elif value_issues := list(values.check_values(ckpt, weight)):
            found += value_issues
        else:
            valid_weights.append(weight)
            found += comparison.compare(weight) if comparison else values.check_bias(ckpt, weight)
        done += weight.codes.nbytes
        progress(done, total)
    found += values.check_kv_scales(ckpt)
    found += values.check_fused_scales(ckpt, valid_weights, fails=target != "transformers")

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


def _entries_in_wrong_precision(ckpt: CheckedCheckpoint, found: list[issues.Issue]) -> set[str]:
    names = {issue.name for issue in found if issue.type in _WRONG_PRECISION}
    return {
        entry.name
        for entry in ckpt.plan.entries
        if any(weight.name in names for weight in ckpt.inventory.by_entry[entry.name])
        or any(piece.name in names for piece in entry.pieces)
    }
