"""Where a training run keeps its checkpoints. One has its name only once it is complete."""

import os
import re
from pathlib import Path

from lowroll.errors import LowrollError

RUN_JSON = "run.json"


def step_of(checkpoint: Path) -> int:
    """Read a checkpoint's step from its name, without opening or verifying it."""
    return int(checkpoint.name.removeprefix("step-"))


def published(run: Path) -> list[Path]:
    """List a run's checkpoints, oldest first."""
    paths = run.glob("checkpoints/*")
    return sorted((path for path in paths if re.fullmatch("step-[0-9]+", path.name)), key=step_of)


def latest(run: Path) -> Path | None:
    """Find the newest checkpoint in a run's folder, if it has one."""
    return max(published(run), key=step_of, default=None)


def latest_if_run(path: str | os.PathLike[str]) -> Path | None:
    """Return the newest checkpoint if a path is a run's folder, and refuse a run that has none."""
    # Unlike Path, os.path never raises on a long name or an unknown user.
    run = Path(os.path.expanduser(path))  # noqa: PTH111
    is_run, is_model = (os.path.isfile(run / name) for name in (RUN_JSON, "config.json"))  # noqa: PTH113
    if is_model or not (is_run and os.fspath(path)):
        return None
    if checkpoint := latest(run):
        return checkpoint
    raise LowrollError(f"The run {os.fspath(path)} has saved no checkpoint yet.")
