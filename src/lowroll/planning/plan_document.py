"""A whole plan as JSON: what an engine tells a sender of weights, and what a layout file holds."""

from dataclasses import dataclass
from typing import Any

import torch

from lowroll.errors import LowrollError, short_message
from lowroll.formats import Scheme
from lowroll.planning.plans import CheckpointTensor, Entry, Plan, Role
from lowroll.utils.documents import DocumentFormat


@dataclass
class _EntryRecord:
    """The stored keys of an `Entry`, in the order in which they are written."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str
    scheme: dict[str, Any] | None
    reason: str
    pieces: tuple[CheckpointTensor, ...]
    group: str
    activations: str
    tied: tuple[str, ...]
    parts: int
    transposed: bool
    interleaved: bool


@dataclass
class _PlanRecord:
    """The stored keys of a `Plan`."""

    model_type: str
    format: str
    entries: list[_EntryRecord]


_PLAN_DOCUMENT = DocumentFormat("as lowroll writes it", _PlanRecord)


def to_document(plan: Plan) -> dict[str, Any]:
    """Describe a plan. An update carries the checksum of this, so even the keys' order is fixed."""
    header = _PLAN_DOCUMENT.stamp({"model_type": plan.model_type, "format": plan.format})
    return header | {"entries": list(map(_encode_entry, plan.entries))}


def from_document(document: dict[str, Any]) -> Plan:
    """Rebuild a plan from what `to_document` gave."""
    record = _PLAN_DOCUMENT.parse(document, "The plan")
    try:
        return Plan(record.model_type, record.format, tuple(map(_decode_entry, record.entries)))
    except (LookupError, TypeError) as error:  # an unknown name of a type, a role or an element
        raise LowrollError(f"The plan is damaged: {short_message(error)}") from error


def _encode_entry(entry: Entry) -> dict[str, Any]:
    fields = {key: getattr(entry, key) for key in _EntryRecord.__annotations__}
    fields["dtype"] = str(entry.dtype).removeprefix("torch.")
    fields["role"] = entry.role.name
    fields["scheme"] = entry.scheme.document() if entry.scheme else None
    fields["pieces"] = [dict(vars(tensor)) for tensor in entry.pieces]
    return fields


def _decode_entry(record: _EntryRecord) -> Entry:
    fields = dict(vars(record))
    fields["dtype"] = vars(torch)[record.dtype]
    fields["role"] = Role[record.role]
    fields["scheme"] = Scheme.from_document(record.scheme) if record.scheme else None
    return Entry(**fields)
