"""The JSON files of a checkpoint, read so that a wrong value is named."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, short_message

_KINDS = {
    str: "a string",
    int: "an integer",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


@dataclass(frozen=True)
class JsonSection:
    """An object in a JSON file, found under the dotted keys in `trail`. Null counts as absent."""

    values: dict[str, Any]
    path: Path
    trail: str = ""

    @classmethod
    def read(cls, path: Path) -> "JsonSection":
        try:
            values = json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
        except (OSError, ValueError, RecursionError) as error:
            raise LowrollError(f"Cannot read {path} as JSON: {short_message(error)}") from error
        if not isinstance(values, dict):
            raise LowrollError(f"{path} must hold a JSON object.")
        return cls(values, path)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise self.refuse(key, f"it must be {_KINDS[kind]}")
        return default if value is None else value

    def need(self, key: str, kind: type) -> Any:
        if (value := self.get(key, kind)) is None:
            raise LowrollError(f"{self.path} lacks {self.trail}{key}.")
        return value

    def section(self, key: str) -> "JsonSection":
        """The object under a key; an empty one if there is none."""
        return JsonSection(self.get(key, dict, {}), self.path, f"{self.trail}{key}.")

    def names(self, key: str) -> tuple[str, ...]:
        names = self.get(key, list, [])
        if not all(isinstance(name, str) for name in names):
            raise self.refuse(key, "it must be a list of strings")
        return tuple(names)

    def sides(self, key: str) -> tuple[int, int]:
        sides = self.need(key, list)
        if len(sides) != 2 or not all(type(side) is int and 0 < side < 2**31 for side in sides):
            raise self.refuse(key, "it must be two positive integers")
        return sides[0], sides[1]

    def choice(self, key: str, known: tuple[str, ...], default: str | None = None) -> str:
        """One of the known strings, in whichever case it is written."""
        value = self.need(key, str) if default is None else self.get(key, str, default)
        for each in known:
            if each.lower() == value.lower():
                return each
        raise self.refuse(key, f"lowroll reads {', '.join(known)}")

    def refuse(self, key: str, reason: str) -> LowrollError:
        value = json.dumps(self.values.get(key))[:80]
        return LowrollError(f"In {self.path}, {self.trail}{key} is {value}, but {reason}.")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
    return values
