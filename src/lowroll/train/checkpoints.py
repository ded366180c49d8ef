"""A checkpoint: a model that transformers loads, and in `trainer/` what resuming needs."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lowroll.errors import LowrollError, short_list, short_message
from lowroll.train import checksums
from lowroll.train.learner import Learner
from lowroll.train.ranks import local
from lowroll.train.saving import SHARD_BYTES, has_adapters, save_policy
from lowroll.utils.files import fsync, translate_io_errors

FORMAT_VERSION = 2
"""Version 1 has no checksums."""
_NAME = re.compile(r"step-([0-9]+)")


def step_of(checkpoint: Path) -> int:
    """Give a checkpoint's step from its name, without reading or verifying it."""
    return int(checkpoint.name.removeprefix("step-"))


class Checkpoints:
    """Each is written under another name, and renamed once it is whole."""

    def __init__(self, run: Path, keep: int) -> None:
        self._folder, self._keep = run / "checkpoints", keep

    def _whole(self) -> list[Path]:
        named = (path for path in self._folder.glob("*") if _NAME.fullmatch(path.name))
        return sorted(named, key=step_of)

    @property
    def latest(self) -> Path | None:
        return next(reversed(self._whole()), None)

    def save(self, learner: Learner, tokenizer: Any, step: int, drawn: int) -> None:
        """Every rank calls this, and writes its share."""
        partial, ranks = self._folder / "partial", learner.ranks
        state: dict[str, Any] = {"step": step, "drawn": drawn, "updates": learner.optimizer.steps}
        with translate_io_errors(self._folder):
            try:
                if ranks.is_first:
                    shutil.rmtree(partial, ignore_errors=True)
                    (partial / "trainer").mkdir(parents=True)
                ranks.wait()
                save_policy(learner.policy, partial, ranks)
                _save_tensors(learner, partial / "trainer")
                ranks.wait()
                files = checksums.record(partial, ranks)
                if ranks.is_first:
                    tokenizer.save_pretrained(partial)
                    self._publish(partial, state | {"files": files})
            finally:
                if ranks.is_first:
                    shutil.rmtree(partial, ignore_errors=True)
        ranks.wait()

    def _publish(self, partial: Path, state: dict[str, Any]) -> None:
        document = json.dumps({"format_version": FORMAT_VERSION, **state})
        (partial / "trainer/state.json").write_text(document)
        fsync(partial)
        partial.rename(self._folder / f"step-{state['step']:06d}")
        for old in self._whole()[: -self._keep]:
            shutil.rmtree(old.rename(partial))  # so that half of one is never taken for whole


def _trainer_tensors(learner: Learner) -> dict[str, tuple[Tensor, int]]:
    """This rank's rows of each, and the number of the first."""
    optimizer, first_row = learner.optimizer, learner.ranks.first_row
    adapters = optimizer.parameters if has_adapters(learner.policy) else {}
    tensors = optimizer.state | {f"value.{name}": local(each) for name, each in adapters.items()}
    return {
        name: (rows, first_row(optimizer.parameters[name.partition(".")[2]]))
        for name, rows in tensors.items()
    }


def _save_tensors(learner: Learner, folder: Path) -> None:
    """Rows that begin at 128 are stored as `name@128`, so any number of ranks can read them."""
    tensors = {
        f"{name}@{first}" if first else name: rows
        for name, (rows, first) in _trainer_tensors(learner).items()
        if len(rows)
    }
    pattern = f"rank-{learner.ranks.index}{{suffix}}.safetensors"
    split = split_torch_state_dict_into_shards(
        tensors, filename_pattern=pattern, max_shard_size=SHARD_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, folder / file)
        fsync(folder / file)


def _damaged(folder: Path, cause: str) -> LowrollError:
    return LowrollError(
        f"The checkpoint {folder} is damaged: {cause}. Move it away to go on from an earlier one."
    )


def read_state(folder: Path) -> Mapping[str, int]:
    """Verify the files, and give the `step`, the prompts `drawn` and the optimizer's `updates`."""
    try:
        state = json.loads((folder / "trainer/state.json").read_bytes())
        if state["format_version"] not in (1, FORMAT_VERSION):
            raise LowrollError(f"{folder} is from a later release of lowroll. Upgrade it.")
        if fault := checksums.fault(folder, state["files"] if state["format_version"] > 1 else {}):
            raise _damaged(folder, fault)
        return {key: int(state[key]) for key in ("step", "drawn", "updates")}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(
            folder, f"trainer/state.json cannot be read ({short_message(error)})"
        ) from error


@torch.no_grad()
def restore(learner: Learner, folder: Path) -> None:
    """The optimizer and any adapters. Full parameters are loaded with the model."""
    wanted, learner.optimizer.steps = _trainer_tensors(learner), read_state(folder)["updates"]
    lacking = {name: len(rows) for name, (rows, _) in wanted.items()}
    for path in sorted(folder.glob("trainer/*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    name, _, first = key.partition("@")
                    if name in wanted:
                        lacking[name] -= _copy(file.get_slice(key), int(first or 0), *wanted[name])
        except (OSError, SafetensorError, ValueError) as error:
            raise _damaged(
                folder, f"{path.name} cannot be read ({short_message(error)})"
            ) from error
    if missing := [name for name, count in lacking.items() if count]:
        raise _damaged(folder, f"it lacks {short_list(missing)}")


def _copy(stored: Any, stored_from: int, held: Tensor, held_from: int) -> int:
    """The rows that both have. Returns how many."""
    start = max(stored_from, held_from)
    if (end := min(stored_from + stored.get_shape()[0], held_from + len(held))) <= start:
        return 0
    rows, room = stored[start - stored_from : end - stored_from], held[start - held_from :]
    if (rows.shape[1:], rows.dtype) != (held.shape[1:], held.dtype):
        raise ValueError("a tensor has another shape or type")
    room[: len(rows)].copy_(rows)
    return len(rows)
