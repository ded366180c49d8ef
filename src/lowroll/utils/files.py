"""Writing files so that a crash or a full disk leaves the old ones whole."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from lowroll.errors import LowrollError, short_message

_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def translate_io_errors(out: Path) -> Iterator[None]:
    """Words the errors of work that can be resumed."""
    try:
        yield
    except (OSError, SafetensorError) as error:  # the second gives its number only as text
        if getattr(error, "errno", None) in _FULL or any(
            f"os error {n})" in str(error) for n in _FULL
        ):
            raise LowrollError(
                f"The disk is too full for {out}: {getattr(error, 'strerror', None) or short_message(error)}"
                ". Make room, and the same command goes on where it stopped."
            ) from error
        raise LowrollError(f"Cannot write {out}: {short_message(error)}") from error


def fsync(path: Path) -> None:
    """Put a file, or all files in a folder, on the disk."""
    for each in (path, *path.rglob("*")):
        if each.is_file():
            with each.open("r+b") as file:
                os.fsync(file.fileno())


def write_text_atomically(path: Path, text: str) -> None:
    """By way of a file whose name ends in `.new`."""
    fresh = path.with_name(f"{path.name}.new")
    fresh.write_text(text, encoding="utf-8")
    fsync(fresh)
    fresh.replace(path)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Give a draft that replaces the file once it is written. Each process has its own."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
