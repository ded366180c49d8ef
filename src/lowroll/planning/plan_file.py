"""The plan file: a format for each matrix, which applies to any model of the same shapes."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, short_list
from lowroll.formats import Scheme, activations_for, format_name, scheme_for
from lowroll.formats.scheme import full_name
from lowroll.planning.head import head_name, with_int8_head
from lowroll.planning.multimodal import multimodal_type, text_name
from lowroll.planning.plans import HEAD_SCHEME, HEAD_SUFFIX, Entry, Plan, Role
from lowroll.utils.documents import DocumentFormat
from lowroll.utils.files import translate_io_errors, write_text_atomically

_QUANTIZABLE = (Role.LINEAR, Role.EXPERTS, Role.ROUTER)


@dataclass
class _MatrixRecord:
    """The stored keys of one matrix. `activations` is checked only beside a quantized format."""

    format: str
    shape: tuple[int, ...]
    activations: Any = None


@dataclass
class _PlanFileRecord:
    """The stored keys that are read. `model` serves only in messages, so it may be anything."""

    model: Any
    model_type: str
    tensors: dict[str, _MatrixRecord]


_PLAN_FILE = DocumentFormat(
    "a plan as `lowroll plan --out` writes it", _PlanFileRecord, max_bytes=2**26
)


@dataclass(frozen=True)
class TensorPrecision:
    """The decision for one matrix, with the shape that it was made for."""

    shape: tuple[int, ...]
    scheme: Scheme | None
    activations: str


@dataclass(frozen=True)
class PrecisionMap:
    """A plan's decisions, without the rest of what it knows about its model.

    Attributes:
        source: what errors call it.
        model: the name of the model that it was made for.
        model_type: that model's type.
        tensors: the decision for each matrix that can be quantized, by its name in memory. The LM
            head is among them only if it is held in INT8.
    """

    source: str
    model: str
    model_type: str
    tensors: Mapping[str, TensorPrecision]

    @classmethod
    def of(cls, plan: Plan) -> "PrecisionMap":
        """Extract a plan's decisions."""
        matrices = {entry.name: entry for entry in plan.entries if entry.role in _QUANTIZABLE}
        if head := plan.int8_head:
            matrices[head_name(head)] = head
        tensors = {
            n: TensorPrecision(e.shape, e.scheme, e.activations) for n, e in matrices.items()
        }
        return cls("The plan", "another model", plan.model_type, tensors)

    @property
    def fingerprint(self) -> str:
        """The text that stands for these decisions in stored digests. It must never change."""
        tensors = ", ".join(
            f"{name!r}: Choice(shape={each.shape}, "
            f"scheme={each.scheme and each.scheme.fingerprint}, activations={each.activations!r})"
            for name, each in self.tensors.items()
        )
        return (
            f"Choices(source={self.source!r}, model={self.model!r}, "
            f"model_type={self.model_type!r}, tensors={{{tensors}}})"
        )

    def apply(self, unquantized: Plan, model: str) -> Plan:
        """Apply the decisions to the `bf16` plan of the named model, or of its text part."""
        decisions = {text_name(name): decision for name, decision in self.tensors.items()}
        # The head's shape is not compared: a vocabulary that has grown takes the same decision.
        head = unquantized.head and decisions.pop(text_name(head_name(unquantized.head)), None)
        planned = {name: decision.shape for name, decision in decisions.items()}
        actual = {text_name(e.name): e.shape for e in unquantized.entries if e.role in _QUANTIZABLE}
        differing = [name for name in actual | planned if actual.get(name) != planned.get(name)]
        if differing or multimodal_type(unquantized.model_type) != multimodal_type(self.model_type):
            detail = f": they differ in {short_list(differing, 1)}" if differing else ""
            raise LowrollError(
                f"{self.source} was made for {self.model} ({self.model_type}), not for "
                f"{model or 'this one'} ({unquantized.model_type}){detail}."
            )
        entries = [_decide(e, decisions.get(text_name(e.name))) for e in unquantized.entries]
        plan = with_entries(unquantized, entries)
        if not (head and head.scheme):
            return plan
        if head.scheme != HEAD_SCHEME:
            raise LowrollError(
                f"{self.source} gives the LM head {head.scheme.name}. It takes only int8 or bf16."
            )
        return with_int8_head(plan, head.activations)


def _decide(entry: Entry, decision: TensorPrecision | None) -> Entry:
    """Apply a decision to an entry. What is kept by default, and stays so, retains its reason."""
    caution = entry.caution
    is_kept_by_default = entry.role is Role.ROUTER or (caution and caution.keeps)
    if decision is None or (is_kept_by_default and not decision.scheme):
        return entry
    reason = f"{entry.job}, by the plan"
    return replace(entry, scheme=decision.scheme, activations=decision.activations, reason=reason)


def with_entries(plan: Plan, entries: list[Entry]) -> Plan:
    """Replace a plan's entries, and name its format after their schemes."""
    plan = replace(plan, entries=tuple(entries))
    head = plan.int8_head
    formats = sorted({e.scheme.name for e in entries if e.scheme and e is not head})
    return replace(plan, format=("+".join(formats) or "bf16") + (HEAD_SUFFIX if head else ""))


Format = str | os.PathLike[str] | Plan | PrecisionMap
"""A format's name, a plan, or a plan file: a path, or a string that ends in `.json`."""


def resolve_format(format: Format) -> str | PrecisionMap:
    """Resolve a name or alias to the format's proper name, and a plan to its decisions."""
    if isinstance(format, PrecisionMap):
        return format
    if isinstance(format, Plan):
        return PrecisionMap.of(format)
    if isinstance(format, os.PathLike) or str(format).lower().endswith(".json"):
        return _read(Path(format).expanduser())
    return format_name(format)


def format_label(format: str) -> str:
    """Return a format's proper name, or the path of a plan file once that has been checked."""
    resolved = resolve_format(format)
    return resolved if isinstance(resolved, str) else format


def _read(path: Path) -> PrecisionMap:
    record = _PLAN_FILE.read(path)
    tensors = {}
    for name, matrix in record.tensors.items():
        try:
            scheme = scheme_for(matrix.format)
            activations = activations_for(scheme, matrix.activations if scheme else None)
        except LowrollError as error:
            raise LowrollError(f"In {path}, for {name}: {error}") from None
        tensors[name] = TensorPrecision(matrix.shape, scheme, activations)
    return PrecisionMap(str(path), str(record.model), record.model_type, tensors)


def save(plan: Plan, model: str, path: Path, measured: dict[str, Any] | None = None) -> None:
    """Write a plan file, with a line for each matrix so that it is easy to edit.

    `measured` holds the figures of a search. They are for people, and are never read back.
    """
    lines = []
    for name, decision in PrecisionMap.of(plan).tensors.items():
        fields: dict[str, Any] = {"format": full_name(decision.scheme)}
        if decision.activations != activations_for(decision.scheme, None):
            fields["activations"] = decision.activations
        lines.append(f"    {json.dumps(name)}: {json.dumps(fields | {'shape': decision.shape})}")
    header = {"model": model, "model_type": plan.model_type, "bytes": plan.bytes_after}
    if measured:
        header["measured"] = measured
    opening = json.dumps(_PLAN_FILE.stamp(header), indent=2).removesuffix("\n}")
    text = opening + ',\n  "tensors": {\n' + ",\n".join(lines) + "\n  }\n}\n"
    with translate_io_errors(path):
        write_text_atomically(path, text)
