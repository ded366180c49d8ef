"""A model's answers on disk, a line for each, so that a run can go on where it stopped."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from lowroll.errors import LowrollError, short_message
from lowroll.utils.documents import check_version, read_journal

FORMAT_VERSION = 1


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Answer:
    """A sample's text, and its tokens if the task stores them."""

    text: str
    token_ids: list[int]


@dataclass(frozen=True)
class _StoredLine:
    """The keys that are read from a line: the header's version, or an answer to a `prompt`."""

    format_version: Any = FORMAT_VERSION
    prompt: str | None = None
    text: str | None = None
    token_ids: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.prompt is not None and self.text is None:
            raise ValueError("an answer needs a text")


class AnswerCache:
    """A file of answers, looked up by their prompts. A new file starts with `header`."""

    def __init__(self, path: Path, file: TextIO, header: dict[str, Any]) -> None:
        self.path = path
        self._file = file
        self._answers: dict[str, Answer] = {}
        lines = path.read_bytes().splitlines(keepends=True)
        if lines and not lines[-1].endswith(b"\n"):  # A run was killed as it wrote this line.
            lines.pop()
            file.truncate(sum(map(len, lines)))
        if not lines:
            self._append({"format_version": FORMAT_VERSION, **header})
        for line in read_journal(path, _StoredLine):
            check_version(path, line.format_version, FORMAT_VERSION)
            if line.prompt and line.text is not None:
                self._answers[line.prompt] = Answer(line.text, line.token_ids)

    def __contains__(self, prompt: str) -> bool:
        return _digest(prompt) in self._answers

    def __getitem__(self, prompt: str) -> Answer:
        return self._answers[_digest(prompt)]

    def add(self, prompt: str, text: str, details: dict[str, Any]) -> None:
        """Store an answer at once, with more keys for its line."""
        self._answers[_digest(prompt)] = Answer(text, details.get("token_ids", []))
        self._append({"prompt": _digest(prompt), "text": text, **details})

    def _append(self, record: dict[str, Any]) -> None:
        print(json.dumps(record), file=self._file, flush=True)


@contextmanager
def open_answers(folder: Path, label: str, settings: dict[str, Any]) -> Iterator[AnswerCache]:
    """Open and lock the file of these settings. Other settings have other files."""
    name = re.sub(r"\W", "_", label)[:60]
    path = folder / f"{name}-{_digest(json.dumps(settings, sort_keys=True))[:12]}.jsonl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f".{path.name}.lock", timeout=0)
        with lock, path.open("a", encoding="ascii") as file:
            yield AnswerCache(path, file, settings)
    except Timeout:
        raise LowrollError(f"Another run is writing {path}.") from None
    except OSError as error:
        raise LowrollError(
            f"Cannot write {path}: {short_message(error)}. What it holds is kept."
        ) from error
