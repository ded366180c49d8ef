"""Reading files of limited size, and writing them so that a crash leaves the old ones whole."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from lowroll.errors import LowrollError, short_message

_FULL = (errno.ENOSPC, errno.EDQUOT)


def read_limited(path: Path, max_bytes: int) -> bytes:
    """Read a whole file, or refuse one that is larger than `max_bytes`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise LowrollError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > max_bytes:
        raise LowrollError(f"{path} holds more than the limit of {max_bytes:,} bytes.")
    return data


@contextmanager
def translate_io_errors(out: Path) -> Iterator[None]:
    """Turn an I/O error in work that can be resumed into a refusal that names `out`."""
    try:
        yield
    except (OSError, SafetensorError) as error:  # the second gives its number only as text
        if getattr(error, "errno", None) in _FULL or any(
            f"os error {n})" in str(error) for n in _FULL
        ):
            cause = getattr(error, "strerror", None) or short_message(error)
            raise LowrollError(
                f"The disk is too full for {out}: {cause}. Make room, and the same command goes "
                "on where it stopped."
            ) from error
        raise LowrollError(f"Cannot write {out}: {short_message(error)}") from error


def fsync(path: Path) -> None:
    """Force a file, or all files in a folder, onto the disk."""
    for each in (path, *path.rglob("*")):
        if each.is_file():
            with each.open("r+b") as file:
                os.fsync(file.fileno())


def publish(draft: Path, path: Path) -> None:
    """Give a finished file or folder its real name, once all of it is on the disk."""
    fsync(draft)
    draft.replace(path)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which replaces `path` only if the block ends without an error."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.new")
    try:
        yield draft
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")


def is_draft(path: Path, name: str) -> bool:
    """Say whether `path` is what a killed process left of an atomic write of the file `name`."""
    return path.match(f"{name}*.new")
