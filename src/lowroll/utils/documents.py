"""Our own JSON formats. Each carries a version, and is checked against a schema by pydantic.

A schema is a dataclass whose field names are the stored keys, so they must never be renamed.
pydantic is imported at the first read, as an engine on a plain checkpoint has no need of it.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from lowroll.errors import LowrollError, short_message
from lowroll.utils.files import read_limited

Schema = TypeVar("Schema")


class LaterVersion(LowrollError):
    """A refusal of something that a later release wrote. It is not damaged."""


class ConflictingKey(ValueError):
    """A key that one JSON object holds twice, with different values."""

    def __str__(self) -> str:
        return f"the key {self.args[0]!r} appears twice, with different values"


def refuse_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, as the `object_pairs_hook` that never lets a repeated key hide one."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise ConflictingKey(key)
    return fields


@cache
def _adapter(schema: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(schema)


def validate(schema: type[Schema], value: object) -> Schema:
    """Build a schema from parsed JSON, or raise a ValueError that names the first bad key."""
    from pydantic import ValidationError

    try:
        return _adapter(schema).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise ValueError(f"it lacks {where!r}") from None
        raise ValueError(f"{where or 'its content'}: {first['msg']}") from None


def check_version(source: object, found: object, latest: int) -> None:
    """Refuse a format version that this release does not know. It reads 1 to `latest`."""
    if found not in range(1, latest + 1):
        raise LaterVersion(
            f"{source} is from a later release of lowroll: it has the format version "
            f"{found!r:.20}, and this release reads up to {latest}. Upgrade lowroll."
        )


@dataclass(frozen=True)
class DocumentFormat(Generic[Schema]):
    """A versioned JSON format.

    Attributes:
        what: completes the error "FILE is not ...".
        schema: the stored keys and their types. Those that a version added have defaults.
        version: the one that is written. All earlier ones are read.
        version_key: the key that holds the version.
        max_bytes: the size past which a file is refused.
    """

    what: str
    schema: type[Schema]
    version: int = 1
    version_key: str = "format_version"
    max_bytes: int = 2**28

    def stamp(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Put the version before a document's other keys."""
        return {self.version_key: self.version, **fields}

    def parse(self, document: object, source: object) -> Schema:
        """Check parsed JSON. Errors call it `source`."""
        with self._damage_in(source):
            if not isinstance(document, dict) or document.get(self.version_key) is None:
                raise ValueError(f"it lacks {self.version_key!r}")
            check_version(source, document[self.version_key], self.version)
            return validate(self.schema, document)

    def read(self, path: Path) -> Schema:
        """Read and check a file."""
        data = read_limited(path, self.max_bytes)
        with self._damage_in(path):
            return self.parse(json.loads(data, object_pairs_hook=refuse_conflicts), path)

    @contextmanager
    def _damage_in(self, source: object) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            raise LowrollError(f"{source} is not {self.what}: {short_message(error)}.") from error


def read_journal(path: Path, schema: type[Schema]) -> Iterator[Schema]:
    """Read a JSON Lines file that is appended to, without a last line that a kill cut short."""
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), start=1):
        try:
            if line.strip():
                yield validate(schema, json.loads(line))
        except (ValueError, RecursionError) as error:
            if line.endswith(b"\n"):
                raise LowrollError(
                    f"{path}, line {number} is damaged. Delete that line."
                ) from error
