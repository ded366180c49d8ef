"""Where a conversion is written until it is complete: a hidden folder beside its destination."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from lowroll.errors import LowrollError, short_message
from lowroll.utils.files import fsync, is_draft, translate_io_errors, write_text_atomically
from lowroll.utils.isolation import warn
from lowroll.weights import CalibratedScales

STATE_VERSION = 1
_OURS = ("lock", "state.json", "model", "replaced")
_LOCK, _STATE, _MODEL, _REPLACED = _OURS


@dataclass
class Record:
    """All that a later run needs in order to go on. A change to it needs a new STATE_VERSION."""

    jobs_done: int = 0
    scales: CalibratedScales = field(default_factory=CalibratedScales)
    calibration: list[str] = field(default_factory=list)


class Staging:
    """Holds the unfinished checkpoint in `folder`, and a record of how far it has got."""

    def __init__(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        if not isinstance(out, str | os.PathLike) or not os.fspath(out):
            raise LowrollError(f"The output must be the path of a folder, not {out!r}.")
        self.out, self._overwrite = Path(os.path.realpath(Path(out).expanduser())), overwrite
        self._root = self.out.parent / f".{self.out.name}.partial"
        self.folder = self._root / _MODEL
        self._identity: str | None = None

    def check(self, sources: Iterable[Path]) -> None:
        """Refuse a destination that would touch these files, or replace something unasked."""
        for path in sources:
            folder = path.parent.resolve()
            if self.out.is_relative_to(folder) or any(
                each.is_relative_to(ours)
                for each in (folder, path.resolve())
                for ours in (self.out, self._root)
            ):
                raise LowrollError(
                    f"The output {self.out} overlaps the source {folder}, which is never changed. "
                    "Choose a folder elsewhere."
                )
        with translate_io_errors(self.out):
            if self.out.exists():
                self._check_replaceable()

    def _check_replaceable(self) -> None:
        if not self.out.is_dir():
            raise LowrollError(f"The output {self.out} is a file; it must be a folder.")
        if os.path.ismount(self.out) or Path.cwd().is_relative_to(self.out):
            raise LowrollError(
                f"The output {self.out} cannot be replaced in one step, as it is a mount point or "
                "holds the working directory. Name a new folder inside it."
            )
        if any(self.out.iterdir()):
            if not self._overwrite:
                raise LowrollError(f"{self.out} already exists; --overwrite replaces it.")
            if not ((self.out / "config.json").is_file() and any(self.out.glob("*.safetensors"))):
                raise LowrollError(f"{self.out} is not a checkpoint, so it is not overwritten.")

    @contextmanager
    def held(self, identity: str | None) -> Iterator[Record]:
        """Keeps other conversions out, and gives the record that the same one left, or a new one.

        `identity` sums up the source and the settings. Without one, nothing is ever resumed.
        """
        self._identity = identity
        with translate_io_errors(self.out):
            self._root.mkdir(parents=True, exist_ok=True)
            if any(
                path.name not in _OURS and not is_draft(path, _STATE)
                for path in self._root.iterdir()
            ):
                raise LowrollError(f"{self._root} is in the way, and is not lowroll's. Move it.")
            try:
                lock = FileLock(self._root / _LOCK).acquire(timeout=0)
            except Timeout as error:
                raise LowrollError(f"Another conversion is writing {self.out}.") from error
            try:
                with lock:
                    yield self._last_record() or Record()
            finally:
                if not (self._root / _STATE).exists():
                    shutil.rmtree(self._root, ignore_errors=True)

    def _last_record(self) -> Record | None:
        try:
            state = json.loads((self._root / _STATE).read_bytes())
            reason = "had another source, other settings or another release of lowroll"
            if (state["version"], state["identity"]) == (STATE_VERSION, self._identity):
                record = state["record"]
                return Record(
                    record["jobs_done"],
                    CalibratedScales.from_document(record["scales"]),
                    record["calibration"],
                )
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"left a damaged record ({short_message(error)})"
        warn(f"Starting afresh: the interrupted conversion {reason}.")
        return None

    def save(self, record: Record) -> None:
        if self._identity is not None:
            fields = {
                "jobs_done": record.jobs_done,
                "scales": record.scales.document(),
                "calibration": record.calibration,
            }
            state = {"version": STATE_VERSION, "identity": self._identity, "record": fields}
            write_text_atomically(self._root / _STATE, json.dumps(state))

    def forget(self) -> None:
        """Without a record, all that is staged is deleted when `held` ends."""
        (self._root / _STATE).unlink(missing_ok=True)

    def restart(self) -> None:
        self.forget()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()

    def publish(self) -> None:
        """Move the finished folder into place. One that it replaces is deleted only afterwards."""
        fsync(self.folder)
        self.check([])  # hours may have passed
        replaced = self._root / _REPLACED
        if self.out.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self.out.rename(replaced)
        try:
            self.folder.rename(self.out)
        except OSError:
            if replaced.exists():
                replaced.rename(self.out)
            raise
        self.forget()
