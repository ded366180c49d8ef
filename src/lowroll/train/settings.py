"""From a TOML file and the command line's overrides to a checked `Config`."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lowroll.errors import LowrollError, short_message, suggestion
from lowroll.tasks.readers import textfile
from lowroll.train.config import Config, Section

MAX_BYTES = 2**20


def read_config(path: Path | None, overrides: Iterable[str] = ()) -> Config:
    """An override is `section.key=value`, with the value in TOML or as bare text."""
    document = _read_file(path) if path else {}
    document.setdefault("out", f"runs/{path.stem if path else 'train'}")
    for override in overrides:
        _apply(document, override)
    return checked(document)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise LowrollError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes.")
        return tomllib.loads(textfile.decode(data, path))
    except OSError as error:
        raise LowrollError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise LowrollError(f"{path} is not TOML: {short_message(error)}.") from error


def _apply(document: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise LowrollError(f"An override is KEY=VALUE, as in optimizer.lr=1e-5, not {override!r}.")
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(document := document.setdefault(section, {}), dict):
            raise LowrollError(f"Cannot set {key}: {section} is not a section.")
    document[name] = text
    # In TOML, a folder called 2024 would be a number, and so would the threshold 0.5_5.
    if text[:1] in "\"'[" or not (key in ("model", "out") or ("_" in text and "threshold" in key)):
        with suppress(ValueError, RecursionError):
            document[name] = tomllib.loads(f"value = {text}")["value"]


def checked(document: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        # A value that fits no member of a union is reported once for each.
        problems = {tuple(each["loc"][:2]): _worded(each) for each in reversed(error.errors())}
        raise LowrollError(" ".join(reversed(problems.values()))) from None


def keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from keys(field.annotation, f"{name}.")


def _worded(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"][:2]))
    if problem["type"] == "extra_forbidden":
        name = str(problem["loc"][-1])
        elsewhere = [known for known in keys() if known.rpartition(".")[2] == name]
        near = f" Did you mean {' or '.join(map(repr, elsewhere))}?" if elsewhere else ""
        return f"Unknown setting {key!r:.80}.{near or suggestion(key, keys())}"
    if problem["type"] == "missing":
        hint = {"model": " Give model=NAME.", "task": " Give task.name=gsm8k, or task.prompts."}
        return f"The setting {key} is missing.{hint.get(key, '')}"
    rule = "should be a section" if problem["type"] == "model_type" else problem["msg"]
    rule = rule.split(" ", 1)[1] if rule[0].isupper() else rule  # pydantic's "Input should be"
    return f"{key} {rule}, not {problem['input']!r:.60}."


def flattened(document: Mapping[str, Any]) -> dict[str, Any]:
    """A configuration by dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in document.items():
        flat |= (
            {f"{name}.{k}": v for k, v in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
    return flat
