"""A model's answers on disk, a line for each, so that a run can go on where it stopped."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from lowroll.errors import LowrollError, short_message

FORMAT_VERSION = 1


def _key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Answer:
    """A sample's text, and its tokens if the task keeps them."""

    text: str
    token_ids: list[int]


def _answer(record: dict[str, Any]) -> Answer:
    return Answer(record["text"] + "", list(record.get("token_ids", ())))


class Answers:
    """Found by their prompts, so any run of the same model can use them."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self._file, self._answers = path, file, dict[str, Answer]()
        lines = path.read_bytes().splitlines(keepends=True)
        if lines and not lines[-1].endswith(b"\n"):  # the run was killed as it wrote this
            file.truncate(sum(map(len, lines := lines[:-1])))
        self.is_new = not lines
        for number, line in enumerate(lines, start=1):
            try:
                record = json.loads(line) if line.strip() else {}
                if record.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                    raise LowrollError(f"{path} is from a later release of lowroll. Upgrade it.")
                if "prompt" in record:
                    self._answers[record["prompt"]] = _answer(record)
            except (ValueError, AttributeError, LookupError, TypeError) as error:
                raise LowrollError(
                    f"{path}, line {number} is damaged. Delete that line."
                ) from error

    def __contains__(self, prompt: str) -> bool:
        return _key(prompt) in self._answers

    def __getitem__(self, prompt: str) -> Answer:
        return self._answers[_key(prompt)]

    def add(self, prompt: str, text: str, **details: Any) -> None:
        self._answers[_key(prompt)] = _answer({"text": text, **details})
        self.write(prompt=_key(prompt), text=text, **details)

    def write(self, **record: Any) -> None:
        print(json.dumps(record), file=self._file, flush=True)


@contextmanager
def answers_of(folder: Path, label: str, settings: dict[str, Any]) -> Iterator[Answers]:
    """Each set of settings has a file of its own, so nothing is ever mixed or overwritten."""
    name = re.sub(r"\W", "_", label)[:60]
    path = folder / f"{name}-{_key(json.dumps(settings, sort_keys=True))[:12]}.jsonl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(folder / f".{path.name}.lock", timeout=0),
            path.open("a", encoding="ascii") as file,
        ):
            answers = Answers(path, file)
            if answers.is_new:
                answers.write(format_version=FORMAT_VERSION, **settings)
            yield answers
    except Timeout:
        raise LowrollError(f"Another run is writing {path}.") from None
    except OSError as error:
        raise LowrollError(
            f"Cannot write {path}: {short_message(error)}. What it holds is kept."
        ) from error
