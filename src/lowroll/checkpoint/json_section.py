"""A reader for other projects' JSON configs, whose errors name the file, the key and the value.

lowroll's own formats have schemas, and are read by `utils/documents.py`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, short_message
from lowroll.utils.documents import refuse_conflicts

_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


@dataclass(frozen=True)
class JsonSection:
    """An object in a JSON file. A key whose value is null counts as absent.

    Attributes:
        prefix: the dotted keys that lead to the object, for errors.
    """

    values: dict[str, Any]
    path: Path
    prefix: str = ""

    @classmethod
    def read(cls, path: Path) -> "JsonSection":
        """Read the top-level object of a file."""
        try:
            values = json.loads(path.read_bytes(), object_pairs_hook=refuse_conflicts)
        except (OSError, ValueError, RecursionError) as error:
            raise LowrollError(f"Cannot read {path} as JSON: {short_message(error)}") from error
        if not isinstance(values, dict):
            raise LowrollError(f"{path} must hold a JSON object.")
        return cls(values, path)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """Return an optional value, refusing one of another type."""
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise self.error(key, f"it must be {_TYPE_NAMES[kind]}")
        return default if value is None else value

    def require(self, key: str, kind: type) -> Any:
        """Return a value that must be there, refusing one of another type."""
        if (value := self.get(key, kind)) is None:
            raise LowrollError(f"{self.path} lacks {self.prefix}{key}.")
        return value

    def section(self, key: str) -> "JsonSection":
        """Return the object under a key, or an empty one if there is none."""
        return JsonSection(self.get(key, dict, {}), self.path, f"{self.prefix}{key}.")

    def strings(self, key: str) -> tuple[str, ...]:
        """Return an optional list of strings."""
        strings = self.get(key, list, [])
        if not all(isinstance(string, str) for string in strings):
            raise self.error(key, "it must be a list of strings")
        return tuple(strings)

    def string_lists(self, *keys: str) -> dict[str, tuple[str, ...]]:
        """Return the list of strings under each of these keys that is present."""
        return {key: self.strings(key) for key in keys if self.values.get(key) is not None}

    def block_size(self, key: str) -> tuple[int, int]:
        """Return a required pair of positive integers."""
        sides = self.require(key, list)
        if len(sides) != 2 or not all(type(side) is int and 0 < side < 2**31 for side in sides):
            raise self.error(key, "it must be two positive integers")
        return sides[0], sides[1]

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        """Return the choice that a value names, in any case. It is required without a default."""
        value = self.require(key, str) if default is None else self.get(key, str, default)
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
        raise self.error(key, f"lowroll reads {', '.join(choices)}")

    def error(self, key: str, reason: str) -> LowrollError:
        """Build the error that refuses a key's value. `reason` follows the word "but"."""
        value = json.dumps(self.values.get(key))[:80]
        return LowrollError(f"In {self.path}, {self.prefix}{key} is {value}, but {reason}.")
