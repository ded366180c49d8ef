"""A run's folder: its settings, and a line of metrics for each step."""

import json
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lowroll.errors import LowrollError, gist
from lowroll.files import flush, write_whole, writing
from lowroll.offpolicy.metrics import as_json
from lowroll.train.config import Config
from lowroll.train.sampling import Metrics
from lowroll.train.settings import checked, flattened

FORMAT_VERSION = 1
STEP = "training/global_step"
_SETTINGS, _METRICS, _LOCK = "run.json", "metrics.jsonl", ".lock"
# A checkpoint's tensors and its place in the prompts mean nothing under other values of these.
_FIXED = ("model", "seed", "task.", "lora.", "optimizer.dtype")
BOOKKEEPING = ("out", "steps", "tensorboard", "eval.", "checkpoint.", "cluster.")


def is_unused(folder: Path) -> bool:
    """Whether it is a folder with nothing in it but what a run leaves while it loads."""
    return folder.is_dir() and {p.name for p in folder.iterdir()} <= {_LOCK, f"{_SETTINGS}.new"}


def read_settings(run: Path) -> dict[str, Any]:
    """By dotted keys. Settings that a later release added have their defaults."""
    try:
        document = json.loads((run / _SETTINGS).read_bytes())
        if document["format_version"] != FORMAT_VERSION:
            raise LowrollError(f"{run} is from a later release of lowroll. Upgrade it.")
        return flattened(checked(document["config"]).model_dump())
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise LowrollError(
            f"{run} is not a run: {_SETTINGS} cannot be read ({gist(error)})."
        ) from error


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

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """The settings that differ from the folder's, before and now. Some may not."""
        before, now = read_settings(self.folder), flattened(self._config.model_dump())
        changed = {k: (before[k], v) for k, v in now.items() if before[k] != v}
        for key, (old, new) in changed.items():
            if key.startswith(_FIXED):
                raise LowrollError(
                    f"{self.folder} holds a run with {key} = {old!r}, not {new!r}. Give another "
                    "--out to start a new one."
                )
        return {key: pair for key, pair in changed.items() if not key.startswith(BOOKKEEPING)}

    def start(self, step: int | None) -> None:
        """Keep the metrics up to a checkpoint's step. Those after it are about to be made again."""
        if not self._writes:
            return
        kept = [row for row in read_metrics(self.folder) if step and row[STEP] <= step]
        document = {"format_version": FORMAT_VERSION, "config": self._config.model_dump()}
        with writing(self.folder):
            write_whole(self.folder / _SETTINGS, json.dumps(document, indent=2))
            write_whole(self.folder / _METRICS, "".join(map(_line, kept)))
            if self._config.tensorboard:
                self._board = _summary_writer()(
                    self.folder / "tensorboard", purge_step=step + 1 if step else 0
                )

    def add(self, metrics: Metrics) -> None:
        if not self._writes:
            return
        with writing(self.folder):
            with (self.folder / _METRICS).open("a", encoding="utf-8") as file:
                file.write(_line(metrics))
            flush(self.folder / _METRICS)
            if self._board:
                for name, value in metrics.items():
                    self._board.add_scalar(name, value, metrics[STEP])
                self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()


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
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not (is_unused(folder) or (folder / _SETTINGS).exists()):
            raise LowrollError(f"{folder} holds other files than a run's. Give another --out.")
        try:
            lock = FileLock(folder / _LOCK).acquire(timeout=0)
        except Timeout:
            raise LowrollError(f"Another run is writing {folder}.") from None
    with lock, closing(Records(config, folder, writes)) as records:
        yield records
