"""Resumable writing of a conversion, in a hidden folder beside its destination.

The folder `.OUT.partial` holds a lock, the unfinished checkpoint and a record of the progress.
"""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from lowroll.checkpoint.writer.jobs import WriteJob
from lowroll.checkpoint.writer.shard_files import ShardFiles
from lowroll.errors import LowrollError
from lowroll.utils.documents import DocumentFormat
from lowroll.utils.files import fsync, is_draft, translate_io_errors, write_text_atomically
from lowroll.utils.isolation import warn
from lowroll.utils.memory import format_bytes
from lowroll.weights import CalibratedScales
from lowroll.weights.merge_error import UpdateSums

_LOCK = "lock"
_STATE = "state.json"
_MODEL = "model"
_REPLACED = "replaced"
_BYTES_BETWEEN_SAVES = 2**30


@dataclass
class ResumeRecord:
    """The progress of a conversion, which is all that a later run needs in order to resume it.

    Attributes:
        jobs_done: the number of jobs whose tensors are on the disk.
        scales: the calibrated scales, so that calibration runs only once.
        calibration: the lines of its report.
        update_sums: what rounding has cost an adapter in those jobs, by fused group.
    """

    jobs_done: int
    scales: CalibratedScales
    calibration: list[str]
    update_sums: dict[str, UpdateSums] = field(default_factory=dict)


@dataclass
class _StateFile:
    """The keys of state.json. `identity` is a digest of the source and the settings."""

    identity: str | None
    record: ResumeRecord


_STATE_FORMAT = DocumentFormat("a conversion's state", _StateFile, version_key="version")


class Staging:
    """The place where a checkpoint is written until it is complete.

    Attributes:
        out: the destination.
        folder: the unfinished checkpoint.
    """

    def __init__(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        if not isinstance(out, str | os.PathLike) or not os.fspath(out):
            raise LowrollError(f"The output must be the path of a folder, not {out!r}.")
        self.out = Path(os.path.realpath(Path(out).expanduser()))
        self._overwrite = overwrite
        self._root = self.out.parent / f".{self.out.name}.partial"
        self._state_path = self._root / _STATE
        self.folder = self._root / _MODEL
        self._identity: str | None = None

    def check(self, sources: Iterable[Path]) -> None:
        """Refuse a destination that would touch these files, or replace something unasked."""
        for path in sources:
            folder = path.parent.resolve()
            if self.out.is_relative_to(folder) or any(
                source.is_relative_to(written)
                for source in (folder, path.resolve())
                for written in (self.out, self._root)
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
    def lock(self, identity: str | None) -> Iterator[ResumeRecord]:
        """Keep other conversions out, and yield the record that the same one left, or a new one.

        Without an `identity`, nothing is ever resumed. If no record is on the disk when the block
        ends, all that is staged is deleted.
        """
        self._identity = identity
        with translate_io_errors(self.out):
            self._root.mkdir(parents=True, exist_ok=True)
            entries = (path for path in self._root.iterdir() if not is_draft(path, _STATE))
            if any(path.name not in (_LOCK, _STATE, _MODEL, _REPLACED) for path in entries):
                raise LowrollError(f"{self._root} is in the way, and is not lowroll's. Move it.")
            try:
                lock = FileLock(self._root / _LOCK).acquire(timeout=0)
            except Timeout as error:
                raise LowrollError(f"Another conversion is writing {self.out}.") from error
            try:
                with lock:
                    yield self._load_record() or ResumeRecord(0, CalibratedScales.empty(), [])
            finally:
                if not self._state_path.exists():
                    shutil.rmtree(self._root, ignore_errors=True)

    def _load_record(self) -> ResumeRecord | None:
        """Read the record of an interrupted run. Warn of one that is damaged or another's."""
        if not self._state_path.exists():
            return None
        try:
            state = _STATE_FORMAT.read(self._state_path)
            if state.identity == self._identity:
                return state.record
            reason = "had another source, other settings or another release of lowroll."
        except LowrollError as error:
            if isinstance(error.__cause__, OSError):  # It may pass, so the staged work must stay.
                raise
            reason = f"left a record that cannot be used. {error}"
        warn(f"Starting afresh: the interrupted conversion {reason}")
        return None

    def _save_record(self, record: ResumeRecord) -> None:
        if self._identity is not None:
            state = _STATE_FORMAT.stamp(asdict(_StateFile(self._identity, record)))
            write_text_atomically(self._state_path, json.dumps(state))

    def write(
        self,
        jobs: list[WriteJob],
        shard_size: int,
        record: ResumeRecord,
        progress: Callable[[int, int], None],
    ) -> tuple[ShardFiles, int]:
        """Run the jobs that are not on record as done. Return the files, and the bytes resumed.

        `progress` is called with the bytes just written, and the total.
        """
        files = ShardFiles(self.folder, (h for job in jobs for h in job.headers), shard_size)
        if not (record.jobs_done and files.exist()):
            record.jobs_done = 0
            self._state_path.unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
        resumed = sum(job.nbytes for job in jobs[: record.jobs_done])
        needed = sum(files.sizes.values()) - resumed
        if needed > (free := shutil.disk_usage(self.folder).free):
            message = f"{format_bytes(needed)} is needed, and {format_bytes(free)} is free"
            raise OSError(errno.ENOSPC, message)
        if not record.jobs_done:
            files.create()
        progress(resumed, files.weight_bytes)

        unsaved = 0
        try:
            self._save_record(record)
            for done, job in enumerate(jobs[record.jobs_done :], start=record.jobs_done + 1):
                written = 0
                for nbytes in map(files.write, job.chunks):
                    written += nbytes
                    progress(nbytes, files.weight_bytes)
                assert written == job.nbytes, f"{job.headers[0].name} was left unfinished"
                unsaved += written
                if unsaved >= min(shard_size, _BYTES_BETWEEN_SAVES):
                    files.close(sync=True)
                    record.jobs_done = done
                    self._save_record(record)
                    unsaved = 0
        except LowrollError:  # the source has to change, so no later run can resume this one
            self._state_path.unlink(missing_ok=True)
            raise
        finally:
            files.close(sync=False)
        return files, resumed

    def publish(self) -> None:
        """Move the finished folder into place. One that it replaces is deleted only afterwards."""
        fsync(self.folder)  # the slow part, while any old output is still in place
        self.check([])  # hours may have passed
        replaced = self._root / _REPLACED
        if self.out.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self.out.rename(replaced)
        try:
            self.folder.replace(self.out)
        except OSError:
            if replaced.exists():
                replaced.rename(self.out)
            raise
        self._state_path.unlink(missing_ok=True)
