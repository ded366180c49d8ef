"""Hashes of the files that a run reads, by which a resumed run notices that one has changed."""

import hashlib
import os
from pathlib import Path

from lowroll.checkpoint.files import TensorFiles
from lowroll.planning import PrecisionMap, resolve_format
from lowroll.train.config import Config, listed
from lowroll.train.task import Task

_TAIL_BYTES = 2**20


def digests(config: Config, task: Task) -> dict[str, str]:
    """Give a hash for the prompts, the rewards' files, any plan file and the model, by name."""
    found = dict(task.digests)
    for source in (name.rpartition(":")[0] for name in listed(config.task.reward)):
        if source.endswith(".py"):
            found[source] = _of_ends([Path(source).expanduser()])
    if isinstance(choices := resolve_format(config.rollout.format), PrecisionMap):
        found[config.rollout.format] = hashlib.sha256(choices.fingerprint.encode()).hexdigest()
    found[config.model] = _of_ends(sorted(set(TensorFiles(config.model).paths.values())))
    return found


def _of_ends(files: list[Path]) -> str:
    """Hash each file's last MiB. A copy keeps that, and weights that were trained on do not."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            file.seek(-min(_TAIL_BYTES, path.stat().st_size), os.SEEK_END)
            digest.update(file.read())
    return digest.hexdigest()
