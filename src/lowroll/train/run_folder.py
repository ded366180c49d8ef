"""A run's folder: run.json with its settings, metrics.jsonl, and some samples of each step."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout
from pydantic import AfterValidator, BaseModel, StrictFloat, StrictInt

from lowroll.checkpoint.files import TensorFiles
from lowroll.errors import LowrollError
from lowroll.offpolicy.metrics import as_json
from lowroll.planning import PrecisionMap, resolve_format
from lowroll.rollout import as_iterable
from lowroll.train.config import EPISODE_DEFAULTS, Config
from lowroll.train.sample_log import format_samples
from lowroll.train.sampling import Metrics, RolloutGroup
from lowroll.utils.documents import DocumentFormat, read_journal
from lowroll.utils.files import fsync, is_draft, translate_io_errors, write_text_atomically
from lowroll.utils.isolation import warn
from lowroll.utils.runs import RUN_JSON

STEP = "training/global_step"
PLOT = "plot.png"

_METRICS = "metrics.jsonl"
_SAMPLES = "samples"
_LOCK = ".lock"
_TAIL_BYTES = 2**20
# These cannot change on resuming: a checkpoint's tensors and place in the prompts depend on them.
_FIXED_KEYS = ("model", "seed", "task.", "lora.", "optimizer.dtype")
# Earlier releases refuse these keys, so run.json has them only where they are not the defaults.
_LATER_SETTINGS = (
    ("rollout", "quantize_head", False),
    ("lora", "merge", True),
    ("grpo", "loss_mode", "vanilla"),
    ("mismatch", "top_logprobs", 128),
    ("task", "tools", []),
    ("task", "environment", None),
    ("task", "environment_factory", None),
    *(("rollout", key, default) for key, default in EPISODE_DEFAULTS.items()),
)
BOOKKEEPING_KEYS = (
    *("out", "steps", "tensorboard", "samples", "eval.", "checkpoint.", "cluster."),
    *("task.reward_workers", "task.reward_timeout", "task.reward_on_timeout"),
    "rollout.tool_timeout",
)
"""The prefixes of the settings that do not bear on what a run learns."""


class RunInfo(BaseModel):
    """The content of run.json. The field names are its keys, and version 1 has the first two.

    Attributes:
        format_version: 1 or 2. It covers metrics.jsonl too.
        config: the settings. Those that a later release added have their defaults.
        inputs: a hash of each file that the run read, by its name.
        saved_step: the step of the last checkpoint that it wrote, or 0.
    """

    format_version: int = 2
    config: Config
    inputs: dict[str, str] = {}
    saved_step: int = 0

    def model_post_init(self, context: object) -> None:
        if self.format_version > 1 and not {"inputs", "saved_step"} <= self.model_fields_set:
            raise ValueError("it lacks 'inputs' or 'saved_step'")


_RUN_FORMAT = DocumentFormat("a run's settings", RunInfo, version=2)


def read_run_info(run: Path) -> RunInfo:
    """Read the run.json of a run's folder."""
    if not (run / RUN_JSON).exists():
        raise LowrollError(f"{run} is not a run: it has no {RUN_JSON}.")
    info = _RUN_FORMAT.read(run / RUN_JSON)
    if info.format_version == 1 and (run / PLOT).exists():
        info.saved_step = info.config.steps  # only a run that ended, and so saved, has a plot
    return info


def _parse_metrics(row: dict[str, float | None]) -> Metrics:
    """Restore the NaNs that a line stores as null, and refuse a line without its step."""
    metrics = {name: math.nan if value is None else value for name, value in row.items()}
    if not math.isfinite(metrics.get(STEP, math.nan)):
        raise ValueError(f"it lacks {STEP!r}")
    return metrics


_Number = StrictInt | StrictFloat  # a step stays an integer, and text is never converted
_MetricsLine: Any = Annotated[dict[str, _Number | None], AfterValidator(_parse_metrics)]


def read_metrics(run: Path) -> list[Metrics]:
    """Read each step's metrics, leaving out a last line that a kill cut short."""
    return list(read_journal(run / _METRICS, _MetricsLine)) if (run / _METRICS).is_file() else []


def is_unused(folder: Path) -> bool:
    """Say whether a folder holds nothing but what a run leaves there while it loads."""
    return folder.is_dir() and all(
        path.name == _LOCK or is_draft(path, RUN_JSON) for path in folder.iterdir()
    )


def input_digests(config: Config, prompt_digests: Mapping[str, str]) -> dict[str, str]:
    """Add hashes of the user's code, any plan file and the model to those of the prompts."""
    task = config.task
    code = *as_iterable(task.reward or ()), *task.tools, task.environment, task.environment_factory
    digests = dict(prompt_digests)
    for source in (name.rpartition(":")[0] for name in code if name):
        if source.endswith(".py"):
            digests[source] = _tail_digest([Path(source).expanduser()])
    if isinstance(format := resolve_format(config.rollout.precision.format), PrecisionMap):
        digests[config.rollout.format] = hashlib.sha256(format.fingerprint.encode()).hexdigest()
    digests[config.model] = _tail_digest(sorted(set(TensorFiles(config.model).paths.values())))
    return digests


def _tail_digest(files: list[Path]) -> str:
    """Hash each file's last MiB. A copy keeps that, and weights that were trained on do not."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            file.seek(-min(_TAIL_BYTES, path.stat().st_size), os.SEEK_END)
            digest.update(file.read())
    return digest.hexdigest()


class RunFolder:
    """The folder of a run in progress. Every rank reads it, and only rank 0 `writes`."""

    def __init__(self, config: Config, path: Path, writes: bool) -> None:
        self.path = path
        self._config = config
        self._writes = writes
        self._previous = read_run_info(path) if (path / RUN_JSON).exists() else None
        self._digests = dict[str, str]()
        self._tensorboard: Any = None

    def _changed_settings(self) -> list[tuple[str, object, object]]:
        """List the settings that bear on the results and differ from run.json: key, old and new."""
        old = (self._previous.config if self._previous else self._config).flatten()
        return [
            (key, old[key], new)
            for key, new in self._config.flatten().items()
            if old[key] != new and not key.startswith(BOOKKEEPING_KEYS)
        ]

    def changed_inputs(self, digests: Mapping[str, str]) -> list[str]:
        """Name the files that are not as they were when the run last read them."""
        old = self._previous.inputs if self._previous else {}
        return [name for name, digest in digests.items() if old.get(name, digest) != digest]

    def check_resume(self, step: int, prompt_digests: Mapping[str, str]) -> None:
        """Refuse or warn of what has changed since the latest checkpoint.

        `step` is that checkpoint's, or 0 if there is none. A run whose checkpoints were taken away
        is refused, rather than started afresh.
        """
        if not step:
            if self._previous and self._previous.saved_step:
                raise LowrollError(
                    f"{self.path} holds the records of a run whose checkpoint, of step "
                    f"{self._previous.saved_step}, is gone. Put it back to go on, or give another "
                    "--out."
                )
            return
        is_finished = step >= self._config.steps
        if is_finished:
            for name in self.changed_inputs(prompt_digests):
                warn(f"{name} has changed since this run was trained.")
        changes = self._changed_settings()
        for key, old, new in changes:
            if key.startswith(_FIXED_KEYS):
                raise LowrollError(
                    f"{self.path} holds a run with {key} = {old!r}, not {new!r}. Give another "
                    "--out to start a new one."
                )
        for key, old, new in changes:
            if is_finished:
                raise LowrollError(
                    f"{self.path} holds a finished run with {key} = {old!r}. Give another --out "
                    "to start a new one, or more steps to go on."
                )
            warn(f"From step {step + 1}, {key} is {new!r}, not {old!r}.")

    def start(self, step: int, digests: Mapping[str, str]) -> None:
        """Cut the records back to a checkpoint's step, since the later steps are run again."""
        if not self._writes:
            return
        self._digests = dict(digests)
        rows = read_metrics(self.path)
        kept = [row for row in rows if step and row[STEP] <= step]
        with translate_io_errors(self.path):
            if self._may_diverge_after(step) and any(row[STEP] > step for row in rows):
                self._archive()
            for path in self.path.glob(f"{_SAMPLES}/step-*.jsonl"):
                if path.name > _samples_name(step):
                    path.unlink()
            self.write_run_json(saved_step=step)
            write_text_atomically(self.path / _METRICS, "".join(map(_metrics_line, kept)))
            if self._config.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                purge_step = step + 1 if step else 0
                self._tensorboard = SummaryWriter(self.path / "tensorboard", purge_step=purge_step)

    def _may_diverge_after(self, step: int) -> bool:
        """Say whether the steps after this one may come out otherwise than they are recorded."""
        lost_checkpoint = self._previous and (step == 0 or self._previous.saved_step > step)
        has_changed = self._changed_settings() or self.changed_inputs(self._digests)
        return bool(lost_checkpoint or has_changed)

    def _archive(self) -> None:
        """Copy the records to `earlier/N`, with the first N that is free."""
        folders = (self.path / "earlier" / str(number) for number in count(1))
        archive = next(folder for folder in folders if not folder.exists())
        archive.mkdir(parents=True)
        for name in (RUN_JSON, _METRICS):
            shutil.copy2(self.path / name, archive)
        if (self.path / _SAMPLES).is_dir():
            shutil.copytree(self.path / _SAMPLES, archive / _SAMPLES)
        warn(
            "Some recorded steps have no checkpoint, and are made again. Their records are kept "
            f"in {archive}."
        )

    def write_run_json(self, saved_step: int) -> None:
        """Write the settings, the inputs' hashes and the step of the latest checkpoint."""
        if self._writes:
            info = RunInfo(config=self._config, inputs=self._digests, saved_step=saved_step)
            fields = info.model_dump()
            for section, key, default in _LATER_SETTINGS:
                if fields["config"][section][key] == default:
                    del fields["config"][section][key]
            text = json.dumps(fields, indent=2)
            with translate_io_errors(self.path):
                write_text_atomically(self.path / RUN_JSON, text)

    def add_samples(self, step: int, groups: list[RolloutGroup]) -> None:
        """Write as many of a step's samples as the setting `samples` asks for."""
        if self._writes and self._config.samples:
            text = format_samples(groups, self._config.samples)
            path = self.path / _SAMPLES / _samples_name(step)
            with translate_io_errors(self.path):
                path.parent.mkdir(exist_ok=True)
                path.write_text(text, encoding="utf-8", errors="backslashreplace")

    def add_metrics(self, metrics: Metrics) -> None:
        """Append a step's metrics to metrics.jsonl, and to TensorBoard if it is on."""
        if not self._writes:
            return
        with translate_io_errors(self.path):
            with (self.path / _METRICS).open("a", encoding="utf-8") as file:
                file.write(_metrics_line(metrics))
            fsync(self.path / _METRICS)
            if self._tensorboard:
                for name, value in metrics.items():
                    self._tensorboard.add_scalar(name, value, metrics[STEP])
                self._tensorboard.flush()

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()


@contextmanager
def open_run_folder(config: Config, writes: bool = True) -> Iterator[RunFolder]:
    """Open a run's folder. The rank that `writes` creates it, and locks other runs out."""
    if config.tensorboard and not find_spec("tensorboard"):
        raise LowrollError("tensorboard = true needs lowroll's `tensorboard` extra.")
    path = Path(config.out).expanduser()
    lock = _create_and_lock(path) if writes else nullcontext()
    with lock, closing(RunFolder(config, path, writes)) as folder:
        yield folder


def _create_and_lock(path: Path) -> AbstractContextManager[object]:
    """Create a run's folder unless it is one already, and take its lock."""
    with translate_io_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        if not (is_unused(path) or (path / RUN_JSON).exists()):
            raise LowrollError(f"{path} holds other files than a run's. Give another --out.")
        try:
            return FileLock(path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise LowrollError(f"Another run is writing {path}.") from None


def _samples_name(step: int) -> str:
    return f"step-{step:06d}.jsonl"


def _metrics_line(metrics: Metrics) -> str:
    return json.dumps(as_json(metrics)) + "\n"
