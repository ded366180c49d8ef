"""A run's folder: its settings, and a line of metrics and a few samples for each step."""

import json
import math
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lowroll.errors import LowrollError, short_message
from lowroll.offpolicy.metrics import as_json
from lowroll.train.config import Config
from lowroll.train.sampling import Metrics
from lowroll.train.settings import checked, flattened
from lowroll.utils.files import fsync, is_draft, translate_io_errors, write_text_atomically

FORMAT_VERSION = 2
STEP = "training/global_step"
PLOT = "plot.png"
_SETTINGS, _METRICS, _SAMPLES, _LOCK = "run.json", "metrics.jsonl", "samples", ".lock"
# A checkpoint's tensors and its place in the prompts mean nothing under other values of these.
_FIXED = ("model", "seed", "task.", "lora.", "optimizer.dtype")
BOOKKEEPING = (
    *("out", "steps", "tensorboard", "samples", "eval.", "checkpoint.", "cluster."),
    *("task.reward_workers", "task.reward_timeout", "task.reward_on_timeout"),
)


@dataclass(frozen=True)
class _Stored:
    """What run.json holds.

    Attributes:
        settings: by dotted keys. Those that a later release added have their defaults.
        inputs: a hash of each file that the run read, by its name.
        saved_step: the step of the last checkpoint that it wrote, or 0.
    """

    settings: dict[str, Any]
    inputs: dict[str, str]
    saved_step: int


def is_unused(folder: Path) -> bool:
    """Whether it is a folder with nothing in it but what a run leaves while it loads."""
    return folder.is_dir() and all(
        path.name == _LOCK or is_draft(path, _SETTINGS) for path in folder.iterdir()
    )


def _read_stored(run: Path) -> _Stored:
    try:
        document = json.loads((run / _SETTINGS).read_bytes())
        if document["format_version"] not in (1, FORMAT_VERSION):
            raise LowrollError(f"{run} is from a later release of lowroll. Upgrade it.")
        settings = flattened(checked(document["config"]).model_dump())
        if document["format_version"] == 1:  # only a run that ended, and so saved, has a plot
            return _Stored(settings, {}, settings["steps"] if (run / PLOT).exists() else 0)
        return _Stored(settings, dict(document["inputs"]), int(document["saved_step"]))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise LowrollError(
            f"{run} is not a run: {_SETTINGS} cannot be read ({short_message(error)})."
        ) from error


def read_settings(run: Path) -> dict[str, Any]:
    """By dotted keys. Settings that a later release added have their defaults."""
    return _read_stored(run).settings


def read_metrics(run: Path) -> list[Metrics]:
    """Without a last line that was cut short, as it is if the run was killed while writing it."""
    path, rows = run / _METRICS, []
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                rows.append(
                    {k: math.nan if v is None else v + 0 for k, v in json.loads(line).items()}
                )
                int(rows[-1][STEP])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            if line.endswith(b"\n"):
                raise LowrollError(
                    f"{path}, line {number} is damaged. Delete that line."
                ) from error
    return rows


class Records:
    """Of several ranks, only the first `writes`."""

    def __init__(self, config: Config, folder: Path, writes: bool) -> None:
        self._config, self.folder, self._writes, self._board = config, folder, writes, None
        self._inputs = dict[str, str]()
        self._stored = _read_stored(folder) if (folder / _SETTINGS).exists() else None

    def _differences(self) -> dict[str, tuple[Any, Any]]:
        """Give the settings that bear on the results and differ from the folder's."""
        before = (self._stored or _read_stored(self.folder)).settings
        return {
            key: (before[key], value)
            for key, value in flattened(self._config.model_dump()).items()
            if before[key] != value and not key.startswith(BOOKKEEPING)
        }

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """The settings that differ from the folder's, before and now. Some may not."""
        changed = self._differences()
        for key, (old, new) in changed.items():
            if key.startswith(_FIXED):
                raise LowrollError(
                    f"{self.folder} holds a run with {key} = {old!r}, not {new!r}. Give another "
                    "--out to start a new one."
                )
        return changed

    def changed_inputs(self, digests: Mapping[str, str]) -> list[str]:
        """Name the files that are not as they were when the run last read them."""
        before = self._stored.inputs if self._stored else {}
        return [name for name, digest in digests.items() if before.get(name, digest) != digest]

    def check_nothing_was_saved(self) -> None:
        """Refuse to start afresh in the folder of a run whose checkpoints were taken away."""
        if self._stored and self._stored.saved_step:
            raise LowrollError(
                f"{self.folder} holds the records of a run whose checkpoint, of step "
                f"{self._stored.saved_step}, is gone. Put it back to go on, or give another --out."
            )

    def start(self, step: int, digests: Mapping[str, str]) -> None:
        """Keep the records up to a checkpoint's step. Those after it are about to be made again."""
        if not self._writes:
            return
        self._inputs, rows = dict(digests), read_metrics(self.folder)
        kept = [row for row in rows if step and row[STEP] <= step]
        with translate_io_errors(self.folder):
            if self._is_another_run(step) and any(row[STEP] > step for row in rows):
                self._set_aside()
            for path in self.folder.glob(f"{_SAMPLES}/step-*.jsonl"):
                if path.name > _samples_name(step):
                    path.unlink()
            self.note_saved(step)
            write_text_atomically(self.folder / _METRICS, "".join(map(_line, kept)))
            if self._config.tensorboard:
                self._board = _summary_writer()(
                    self.folder / "tensorboard", purge_step=step + 1 if step else 0
                )

    def _is_another_run(self, step: int) -> bool:
        """Whether the steps after this one may not come out as they are recorded."""
        if not self._stored:
            return False
        is_lost = self._stored.saved_step > step or not step
        return is_lost or bool(self._differences() or self.changed_inputs(self._inputs))

    def _set_aside(self) -> None:
        folders = (self.folder / "earlier" / str(number) for number in count(1))
        aside = next(folder for folder in folders if not folder.exists())
        aside.mkdir(parents=True)
        for name in (_SETTINGS, _METRICS):
            shutil.copy2(self.folder / name, aside)
        if (self.folder / _SAMPLES).is_dir():
            shutil.copytree(self.folder / _SAMPLES, aside / _SAMPLES)
        warnings.warn(
            f"Some recorded steps have no checkpoint, and are made again. Their records are kept "
            f"in {aside}.",
            stacklevel=1,
        )

    def note_saved(self, step: int) -> None:
        """Write run.json, with the step of the latest checkpoint."""
        if self._writes:
            document = {
                "format_version": FORMAT_VERSION,
                "config": self._config.model_dump(),
                "inputs": self._inputs,
                "saved_step": step,
            }
            with translate_io_errors(self.folder):
                write_text_atomically(self.folder / _SETTINGS, json.dumps(document, indent=2))

    def add_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        if self._writes and samples:
            lines = "".join(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)
            with translate_io_errors(self.folder):
                (self.folder / _SAMPLES).mkdir(exist_ok=True)
                path = self.folder / _SAMPLES / _samples_name(step)
                path.write_text(lines, encoding="utf-8", errors="backslashreplace")

    def add(self, metrics: Metrics) -> None:
        if not self._writes:
            return
        with translate_io_errors(self.folder):
            with (self.folder / _METRICS).open("a", encoding="utf-8") as file:
                file.write(_line(metrics))
            fsync(self.folder / _METRICS)
            if self._board:
                for name, value in metrics.items():
                    self._board.add_scalar(name, value, metrics[STEP])
                self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()


def _samples_name(step: int) -> str:
    return f"step-{step:06d}.jsonl"


def _line(metrics: Metrics) -> str:
    return json.dumps(as_json(metrics)) + "\n"


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise LowrollError("tensorboard = true needs lowroll's `tensorboard` extra.") from error
    return SummaryWriter


@contextmanager
def held(config: Config, writes: bool = True) -> Iterator[Records]:
    """The run's folder, with other runs kept out."""
    folder = Path(config.out).expanduser()
    if not writes:
        yield Records(config, folder, writes)
        return
    if config.tensorboard:
        _summary_writer()
    with translate_io_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not (is_unused(folder) or (folder / _SETTINGS).exists()):
            raise LowrollError(f"{folder} holds other files than a run's. Give another --out.")
        try:
            lock = FileLock(folder / _LOCK).acquire(timeout=0)
        except Timeout:
            raise LowrollError(f"Another run is writing {folder}.") from None
    with lock, closing(Records(config, folder, writes)) as records:
        yield records
