"""Reading a run's settings from a TOML file and the command line's overrides."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lowroll.errors import LowrollError, short_message, suggestion
from lowroll.tasks.readers import textfile
from lowroll.train.config import Config, ConfigSection
from lowroll.utils.files import read_limited

MAX_BYTES = 2**20


def load_config(path: Path | None, overrides: Iterable[str] = ()) -> Config:
    """Read and validate settings. An override is `section.key=value`, in TOML or as bare text."""
    document = _read_toml(path) if path else {}
    document.setdefault("out", f"runs/{path.stem if path else 'train'}")
    for override in overrides:
        _apply_override(document, override)
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        # A value that fits no member of a union has an error for each, and the first is reported.
        messages: dict[object, str] = {}
        for detail in error.errors():
            messages.setdefault(detail["loc"][:2], _error_message(detail))
        raise LowrollError(" ".join(messages.values())) from None


def _read_toml(path: Path) -> dict[str, Any]:
    data = read_limited(path.expanduser(), MAX_BYTES)
    try:
        return tomllib.loads(textfile.decode(data, path))
    except (ValueError, RecursionError) as error:
        raise LowrollError(f"{path} is not TOML: {short_message(error)}.") from error


def _apply_override(document: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise LowrollError(f"An override is KEY=VALUE, as in optimizer.lr=1e-5, not {override!r}.")
    *sections, name = key.split(".")
    for section in sections:
        document = document.setdefault(section, {})
        if not isinstance(document, dict):
            raise LowrollError(f"Cannot set {key}: {section} is not a section.")
    document[name] = text
    # In TOML, a folder called 2024 would be a number, and so would the threshold 0.5_5.
    is_text = key in ("model", "out") or ("threshold" in key and "_" in text)
    if not is_text or text.startswith(('"', "'", "[")):
        with suppress(ValueError, RecursionError):
            document[name] = tomllib.loads(f"value = {text}")["value"]


def _known_keys(section: type[ConfigSection] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, ConfigSection):
            yield from _known_keys(field.annotation, f"{name}.")


def _error_message(detail: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a sentence that names the setting."""
    key = ".".join(map(str, detail["loc"][:2]))
    if detail["type"] == "extra_forbidden":
        name = str(detail["loc"][-1])
        elsewhere = [known for known in _known_keys() if known.rpartition(".")[2] == name]
        hint = f" Did you mean {' or '.join(map(repr, elsewhere))}?" if elsewhere else ""
        return f"Unknown setting {key!r:.80}.{hint or suggestion(key, _known_keys())}"
    if detail["type"] == "missing":
        hints = {"model": " Give model=NAME.", "task": " Give task.name=gsm8k, or task.prompts."}
        return f"The setting {key} is missing.{hints.get(key, '')}"
    rule = "should be a section" if detail["type"] == "model_type" else detail["msg"]
    if rule[0].isupper():  # The key replaces the subject of pydantic's "Input should be ...".
        rule = rule.split(" ", 1)[1]
    return f"{key} {rule}, not {detail['input']!r:.60}."
