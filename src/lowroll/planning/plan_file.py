"""A plan as a file: each matrix's format, to be applied to any model of the same shapes."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, short_list, short_message
from lowroll.formats import Scheme, activations_for, format_name, scheme_for
from lowroll.formats.scheme import full_name
from lowroll.planning.plans import Entry, Plan, Role
from lowroll.planning.wrappers import text_name, whole_type
from lowroll.utils.files import translate_io_errors, write_text_atomically

FORMAT_VERSION = 1
MAX_BYTES = 2**26
_QUANTIZABLE = (Role.LINEAR, Role.EXPERTS, Role.ROUTER)


@dataclass(frozen=True)
class TensorPrecision:
    shape: tuple[int, ...]
    scheme: Scheme | None
    activations: str


@dataclass(frozen=True)
class PrecisionMap:
    """What a plan decides. `source` is what errors call it, and `model` what it was made for."""

    source: str
    model: str
    model_type: str
    tensors: Mapping[str, TensorPrecision]

    @classmethod
    def of(cls, plan: Plan) -> "PrecisionMap":
        chosen = (entry for entry in plan.entries if entry.role in _QUANTIZABLE)
        tensors = {e.name: TensorPrecision(e.shape, e.scheme, e.activations) for e in chosen}
        return cls("The plan", "another model", plan.model_type, tensors)

    @property
    def fingerprint(self) -> str:
        """The text that stands for these choices in the digest of stored answers."""
        tensors = ", ".join(
            f"{name!r}: Choice(shape={each.shape}, "
            f"scheme={each.scheme and each.scheme.fingerprint}, activations={each.activations!r})"
            for name, each in self.tensors.items()
        )
        return (
            f"Choices(source={self.source!r}, model={self.model!r}, "
            f"model_type={self.model_type!r}, tensors={{{tensors}}})"
        )

    def applied(self, unquantized: Plan, model: str) -> Plan:
        """Apply these to the `bf16` plan of the model of that name, or of its text part."""
        own, theirs = (
            {text_name(name): choice.shape for name, choice in each.tensors.items()}
            for each in (PrecisionMap.of(unquantized), self)
        )
        if (own, whole_type(unquantized.model_type)) != (theirs, whole_type(self.model_type)):
            differ = [name for name in own | theirs if own.get(name) != theirs.get(name)]
            raise LowrollError(
                f"{self.source} was made for {self.model} ({self.model_type}), not for "
                f"{model or 'this one'} ({unquantized.model_type})"
                + (f": they differ in {short_list(differ, 1)}." if differ else ".")
            )
        chosen = {text_name(name): choice for name, choice in self.tensors.items()}
        entries = [_decided(e, chosen.get(text_name(e.name))) for e in unquantized.entries]
        return with_entries(unquantized, entries)


def _decided(entry: Entry, choice: TensorPrecision | None) -> Entry:
    if choice is None or (entry.role is Role.ROUTER and not choice.scheme):
        return entry
    reason = f"{entry.role.value}, by the plan"
    return replace(entry, scheme=choice.scheme, activations=choice.activations, reason=reason)


Format = str | os.PathLike[str] | Plan | PrecisionMap
"""A format's name, a plan, or a plan file: a path, or a string that ends in `.json`."""


def with_entries(plan: Plan, entries: list[Entry]) -> Plan:
    formats = sorted({entry.scheme.name for entry in entries if entry.scheme})
    return Plan(plan.model_type, "+".join(formats) or "bf16", tuple(entries))


def resolve_format(format: Format) -> str | PrecisionMap:
    """A format's proper name, or what a plan decides."""
    if isinstance(format, Plan | PrecisionMap):
        return PrecisionMap.of(format) if isinstance(format, Plan) else format
    if isinstance(format, os.PathLike) or str(format).lower().endswith(".json"):
        return _read(Path(format).expanduser())
    return format_name(format)


def given_name(format: str) -> str:
    """A format's proper name, or the path of a plan file that can be read."""
    return name if isinstance(name := resolve_format(format), str) else format


def _read(path: Path) -> PrecisionMap:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise LowrollError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes.")
        document = json.loads(data)
        if document["format_version"] != FORMAT_VERSION:
            raise LowrollError(f"{path} is from a later release of lowroll. Upgrade it.")
        tensors = {name: _choice(path, name, each) for name, each in document["tensors"].items()}
        return PrecisionMap(str(path), str(document["model"]), document["model_type"], tensors)
    except OSError as error:
        raise LowrollError(f"Cannot read the plan {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else short_message(error)
        raise LowrollError(
            f"{path} is not a plan as `lowroll plan --out` writes it: {cause}."
        ) from error


def _choice(path: Path, name: str, fields: dict[str, Any]) -> TensorPrecision:
    try:
        scheme = scheme_for(fields["format"])
        activations = activations_for(scheme, fields.get("activations") if scheme else None)
    except LowrollError as error:
        raise LowrollError(f"In {path}, for {name}: {error}") from None
    return TensorPrecision(tuple(fields["shape"]), scheme, activations)


def save(plan: Plan, model: str, path: Path, measured: dict[str, Any] | None = None) -> None:
    """With a line for each tensor, to be read and edited. `measured` is only for the reader."""
    lines = []
    for name, choice in PrecisionMap.of(plan).tensors.items():
        fields: dict[str, Any] = {"format": full_name(choice.scheme)}
        if choice.activations != activations_for(choice.scheme, None):
            fields["activations"] = choice.activations
        lines.append(f"    {json.dumps(name)}: {json.dumps(fields | {'shape': choice.shape})}")
    header = {"format_version": FORMAT_VERSION, "model": model, "model_type": plan.model_type}
    header |= {"bytes": plan.bytes_after} | ({"measured": measured} if measured else {})
    opening = json.dumps(header, indent=2).removesuffix("\n}")
    with translate_io_errors(path):
        write_text_atomically(
            path, opening + ',\n  "tensors": {\n' + ",\n".join(lines) + "\n  }\n}\n"
        )
