"""A plan as JSON, so that a sender can follow an engine's."""

from typing import Any

import torch

from lowroll.errors import LowrollError, short_message
from lowroll.formats import Scheme
from lowroll.planning.plans import CheckpointTensor, Entry, Plan, Role

FORMAT_VERSION = 1
_ROLES = {
    "LINEAR": Role.LINEAR,
    "EXPERTS": Role.EXPERTS,
    "ROUTER": Role.ROUTER,
    "ROUTER_BIAS": Role.ROUTER_BIAS,
    "ROUTER_PART": Role.ROUTER_PART,
    "SHARED_GATE": Role.SHARED_GATE,
    "EMBEDDING": Role.EMBEDDING,
    "HEAD": Role.HEAD,
    "CONVOLUTION": Role.CONVOLUTION,
    "NORM": Role.NORM,
    "BIAS": Role.BIAS,
    "TOWER": Role.TOWER,
    "OTHER": Role.OTHER,
}
_ROLE_NAMES = {role: name for name, role in _ROLES.items()}


def to_document(plan: Plan) -> dict[str, Any]:
    """Describe a plan. An update carries the checksum of this, so even the keys' order is fixed."""
    return {
        "format_version": FORMAT_VERSION,
        "model_type": plan.model_type,
        "format": plan.format,
        "entries": list(map(_entry_document, plan.entries)),
    }


def _entry_document(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "shape": entry.shape,
        "dtype": str(entry.dtype).removeprefix("torch."),
        "role": _ROLE_NAMES[entry.role],
        "scheme": entry.scheme and entry.scheme.document(),
        "reason": entry.reason,
        "pieces": [
            {
                "name": piece.name,
                "shape": piece.shape,
                "expert": piece.expert,
                "part": piece.part,
                "rearranged": piece.rearranged,
            }
            for piece in entry.pieces
        ],
        "group": entry.group,
        "activations": entry.activations,
        "tied": entry.tied,
        "parts": entry.parts,
        "transposed": entry.transposed,
        "interleaved": entry.interleaved,
    }


def from_document(document: dict[str, Any]) -> Plan:
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise LowrollError(
            f"The plan has the format version {version!r:.20}, and this release of lowroll reads "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    try:
        entries = tuple(map(_entry, document["entries"]))
        return Plan(document["model_type"], document["format"], entries)
    except (LookupError, TypeError, AttributeError) as error:
        raise LowrollError(f"The plan is damaged: {short_message(error)}") from error


def _entry(fields: dict[str, Any]) -> Entry:
    pieces = (
        CheckpointTensor(
            each["name"], tuple(each["shape"]), each["expert"], each["part"], each["rearranged"]
        )
        for each in fields["pieces"]
    )
    return Entry(
        name=fields["name"],
        shape=tuple(fields["shape"]),
        dtype=vars(torch)[fields["dtype"]],
        role=_ROLES[fields["role"]],
        scheme=Scheme.from_document(fields["scheme"]) if fields["scheme"] else None,
        reason=fields["reason"],
        pieces=tuple(pieces),
        group=fields["group"],
        activations=fields["activations"],
        tied=tuple(fields["tied"]),
        parts=fields["parts"],
        transposed=fields["transposed"],
        interleaved=fields["interleaved"],
    )
