"""A plan as JSON, so that a sender can follow an engine's."""

from dataclasses import asdict
from typing import Any

import torch

from lowroll.errors import LowrollError, gist
from lowroll.formats import Element, Scheme
from lowroll.planning.records import Entry, Piece, Plan, Role

FORMAT_VERSION = 1


def to_document(plan: Plan) -> dict[str, Any]:
    def entry(each: Entry) -> dict[str, Any]:
        scheme = each.scheme and asdict(each.scheme)
        if scheme:
            scheme |= {key: scheme[key].name for key in ("element", "scale_type")}
        plain = {"dtype": str(each.dtype).removeprefix("torch."), "role": each.role.name}
        return {**vars(each), **plain, "scheme": scheme, "pieces": list(map(vars, each.pieces))}

    header = {
        "format_version": FORMAT_VERSION,
        "model_type": plan.model_type,
        "format": plan.format,
    }
    return {**header, "entries": list(map(entry, plan.entries))}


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
        raise LowrollError(f"The plan is damaged: {gist(error)}") from error


def _entry(fields: dict[str, Any]) -> Entry:
    if scheme := fields["scheme"]:
        scheme = Scheme(**scheme | {key: Element[scheme[key]] for key in ("element", "scale_type")})
    typed = {
        "shape": tuple(fields["shape"]),
        "dtype": vars(torch)[fields["dtype"]],
        "role": Role[fields["role"]],
        "scheme": scheme,
        "pieces": tuple(
            Piece(**each | {"shape": tuple(each["shape"])}) for each in fields["pieces"]
        ),
        "tied": tuple(fields["tied"]),
    }
    return Entry(**fields | typed)
