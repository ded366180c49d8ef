"""What a check finds."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

EXAMPLES = 3


@dataclass(frozen=True)
class Problem:
    """One thing that can be wrong, in any number of places.

    Attributes:
        kind: a stable name for it. docs/checkpoints.md lists them.
        fails: whether it fails the check. If not, it is only noted.
    """

    kind: str
    cause: str
    remedy: str
    fails: bool = True

    def at(self, name: str, detail: str = "") -> "Sighting":
        return Sighting(self, name, detail or name)

    def failing_if(self, condition: bool) -> "Problem":
        return replace(self, fails=condition)


@dataclass(frozen=True)
class Sighting:
    """A problem in one tensor or module. The detail names it too."""

    problem: Problem
    name: str
    detail: str


@dataclass(frozen=True)
class Finding:
    """A problem with all the places that it was seen in, and details of the first few."""

    kind: str
    cause: str
    remedy: str
    names: tuple[str, ...]
    examples: tuple[str, ...]

    def document(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "cause": self.cause,
            "remedy": self.remedy,
            "names": self.names,
            "examples": self.examples,
            "count": len(self.names),
        }


@dataclass(frozen=True)
class Report:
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
        return {
            "passed": not self.findings,
            "dialect": self.dialect,
            "format": self.format,
            "weights": self.weights,
            "findings": [each.document() for each in self.findings],
            "notes": [each.document() for each in self.notes],
            "errors": self.errors,
        }


def gather(sightings: Iterable[Sighting]) -> tuple[tuple[Finding, ...], tuple[Finding, ...]]:
    """Findings and notes: one for each problem, in the order in which they were first seen."""
    places: dict[Problem, dict[str, str]] = {}
    for sighting in sightings:
        places.setdefault(sighting.problem, {}).setdefault(sighting.name, sighting.detail)

    def those(fails: bool) -> tuple[Finding, ...]:
        return tuple(
            Finding(p.kind, p.cause, p.remedy, tuple(seen), tuple(seen.values())[:EXAMPLES])
            for p, seen in places.items()
            if p.fails is fails
        )

    return those(fails=True), those(fails=False)
