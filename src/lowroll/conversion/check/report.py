"""The result of a check."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lowroll.conversion.check.issues import Issue, IssueType

_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class Finding:
    """All the issues of one type: where each is, and the details of the first few."""

    kind: str
    cause: str
    remedy: str
    names: tuple[str, ...]
    examples: tuple[str, ...]

    def document(self) -> dict[str, Any]:
        """Describe the finding for `--json`."""
        return {
            "kind": self.kind,
            "cause": self.cause,
            "remedy": self.remedy,
            "names": self.names,
            "examples": self.examples,
            "count": len(self.names),
        }


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`. A checkpoint passes if it has no findings; notes do not count.

    Attributes:
        dialect: None if nothing is declared quantized.
        format: `bf16` if nothing is quantized; for mixed precision, names joined by `+`.
        weights: how many were examined. A quantized one counts once, with its scales.
        errors: given a source, each weight's ‖stored − source‖ / ‖source‖, by its name.
    """

    dialect: str | None
    format: str
    weights: int
    findings: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    errors: dict[str, float] | None

    def document(self) -> dict[str, Any]:
        """Describe the report for `--json`."""
        return {
            "passed": not self.findings,
            "dialect": self.dialect,
            "format": self.format,
            "weights": self.weights,
            "findings": [finding.document() for finding in self.findings],
            "notes": [note.document() for note in self.notes],
            "errors": self.errors,
        }


def group_issues(found: Iterable[Issue]) -> tuple[Finding, ...]:
    """Make a finding of each type of issue, in the order in which the types first occur."""
    by_type: dict[IssueType, dict[str, str]] = {}
    for issue in found:
        by_type.setdefault(issue.type, {}).setdefault(issue.name, issue.detail)
    return tuple(
        Finding(t.kind, t.cause, t.remedy, tuple(details), tuple(details.values())[:_MAX_EXAMPLES])
        for t, details in by_type.items()
    )
