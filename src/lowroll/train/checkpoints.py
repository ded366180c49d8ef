"""Saving, verifying and restoring a run's checkpoints.

A checkpoint is a model that transformers loads, or unmerged adapters alone in `adapter/`, with what
resuming needs in `trainer/`. It is written as `checkpoints/partial`, and renamed to
`checkpoints/step-N` once it is whole.
"""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import split_torch_state_dict_into_shards
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lowroll.checkpoint import adapters
from lowroll.checkpoint.files import TensorFiles
from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError, short_list, short_message
from lowroll.policy.lora import LoraPolicy, load_adapters
from lowroll.train.saving import SHARD_BYTES, has_adapters, save_policy
from lowroll.train.trainer import PolicyTrainer
from lowroll.utils.documents import DocumentFormat, LaterVersion
from lowroll.utils.files import fsync, publish, translate_io_errors
from lowroll.utils.runs import published
from lowroll.weights.merging import local_tensor


class FileChecksum(BaseModel):
    """A file's size in bytes and its hash, as `trainer/state.json` stores them."""

    size: int
    xxh3_128: str


class TrainerState(BaseModel):
    """The content of `trainer/state.json`. The field names are its keys.

    Attributes:
        format_version: 1 or 2.
        step: how many steps were finished.
        drawn: how many prompts they took.
        updates: how many optimizer steps they made.
        files: each tensor file's checksum, by its path in the checkpoint. Version 1 has none.
    """

    format_version: int = 2
    step: int
    drawn: int
    updates: int
    files: dict[str, FileChecksum] = {}

    def model_post_init(self, context: object) -> None:
        if self.format_version > 1 and "files" not in self.model_fields_set:
            raise ValueError("it lacks 'files'")


_STATE_FORMAT = DocumentFormat("a trainer's state", TrainerState, version=2)
_STATE_JSON = "trainer/state.json"


def save(
    run: Path, trainer: PolicyTrainer, tokenizer: PreTrainedTokenizerBase, step: int, drawn: int
) -> None:
    """Write a checkpoint, and delete those past `checkpoint.keep`. Every rank writes a part."""
    ranks = trainer.ranks
    draft = run / "checkpoints/partial"
    with translate_io_errors(draft.parent):
        try:
            if ranks.is_rank_zero:
                shutil.rmtree(draft, ignore_errors=True)
                (draft / "trainer").mkdir(parents=True)
            ranks.barrier()
            if not isinstance(trainer.policy, LoraPolicy):
                save_policy(trainer.policy, draft, ranks)
                _save_trainer_tensors(trainer, draft / "trainer")
                if ranks.is_rank_zero:
                    tokenizer.save_pretrained(draft)
            elif ranks.is_rank_zero:  # the others hold the same
                trainer.policy.save_pretrained(draft / adapters.FOLDER)
                _save_trainer_tensors(trainer, draft / "trainer")
            ranks.barrier()
            names = _tensor_files(draft)[ranks.rank :: ranks.world_size]
            checksums = [(name, _checksum(draft / name)) for name in names]
            files = dict(sorted(ranks.all_gather(checksums)))
            if ranks.is_rank_zero:
                updates = trainer.optimizer.steps
                state = TrainerState(step=step, drawn=drawn, updates=updates, files=files)
                (draft / _STATE_JSON).write_text(state.model_dump_json(), encoding="utf-8")
                publish(draft, draft.with_name(f"step-{step:06d}"))
                for old in published(run)[: -trainer.config.checkpoint.keep]:
                    shutil.rmtree(old.rename(draft))  # so that half of one is never taken for whole
        finally:
            if ranks.is_rank_zero:
                shutil.rmtree(draft, ignore_errors=True)
    ranks.barrier()


def _trainer_tensors(trainer: PolicyTrainer) -> dict[str, tuple[Tensor, int]]:
    """Map each optimizer state and merged adapter to this rank's rows, and the first's index."""
    parameters = trainer.optimizer.parameters
    tensors = dict(trainer.optimizer.state)
    if trainer.config.lora.merge and has_adapters(trainer.policy):
        tensors |= {f"value.{name}": local_tensor(value) for name, value in parameters.items()}
    with_first_row = {}
    for key, rows in tensors.items():
        _, _, name = key.partition(".")  # The key is such as `mean.NAME`.
        with_first_row[key] = rows, trainer.shards.first_row(parameters[name])
    return with_first_row


def _save_trainer_tensors(trainer: PolicyTrainer, folder: Path) -> None:
    """Write this rank's rows of the optimizer's state and of any adapters.

    A shard that begins at row 128 is stored as `name@128`, so that any world size can read it.
    """
    tensors = {
        f"{name}@{first_row}" if first_row else name: rows
        for name, (rows, first_row) in _trainer_tensors(trainer).items()
        if len(rows)
    }
    pattern = f"rank-{trainer.ranks.rank}{{suffix}}.safetensors"
    split = split_torch_state_dict_into_shards(
        tensors, filename_pattern=pattern, max_shard_size=SHARD_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, folder / file)
        fsync(folder / file)


def _tensor_files(checkpoint: Path) -> list[str]:
    """List a checkpoint's safetensors files, by their paths within it."""
    paths = sorted(checkpoint.rglob("*.safetensors"))
    return [path.relative_to(checkpoint).as_posix() for path in paths]


def _checksum(path: Path) -> FileChecksum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
    return FileChecksum(size=path.stat().st_size, xxh3_128=digest.hexdigest())


def _damaged(checkpoint: Path, cause: str) -> LowrollError:
    remedy = "Move it away to go on from an earlier one."
    return LowrollError(f"The checkpoint {checkpoint} is damaged: {cause}. {remedy}")


def _unreadable(checkpoint: Path, name: str, error: BaseException) -> LowrollError:
    return _damaged(checkpoint, f"{name} cannot be read ({short_message(error)})")


def read_state(checkpoint: Path) -> TrainerState:
    """Read a checkpoint's state and verify its files.

    Version 1 has no checksums, so there only the files' headers can show damage.
    """
    try:
        state = _STATE_FORMAT.read(checkpoint / _STATE_JSON)
    except LaterVersion:
        raise
    except LowrollError as error:
        raise _unreadable(checkpoint, _STATE_JSON, error.__cause__ or error) from error
    names = _tensor_files(checkpoint)
    for name, expected in state.files.items():
        if name not in names:
            raise _damaged(checkpoint, f"{name} is missing")
        try:
            actual = _checksum(checkpoint / name)
        except OSError as error:
            raise _unreadable(checkpoint, name, error) from error
        if actual.size != expected.size:
            raise _damaged(checkpoint, f"{name} has {actual.size:,} bytes, not {expected.size:,}")
        if actual != expected:
            raise _damaged(checkpoint, f"{name} fails its checksum")
    for name in names:
        try:
            safe_open(checkpoint / name, "pt")
        except (OSError, SafetensorError) as error:
            raise _unreadable(checkpoint, Path(name).name, error) from error
    try:
        if state.files and all("/" in name for name in state.files):  # it holds no model
            adapters.adapter_files(checkpoint)
        else:
            JsonSection.read(checkpoint / "config.json")
            TensorFiles(checkpoint)
    except LowrollError as error:
        raise _damaged(checkpoint, str(error).removesuffix(".")) from error
    return state


@torch.no_grad()
def restore(trainer: PolicyTrainer, checkpoint: Path, state: TrainerState) -> None:
    """Restore the optimizer and any adapters. Full parameters were loaded with the model."""
    trainer.optimizer.steps = state.updates
    if isinstance(trainer.policy, LoraPolicy):
        load_adapters(trainer.policy, checkpoint / adapters.FOLDER)
    tensors = _trainer_tensors(trainer)
    rows_left = {name: len(rows) for name, (rows, _) in tensors.items()}
    for path in sorted(checkpoint.glob("trainer/*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    name, _, first_row = key.partition("@")
                    if name in tensors:
                        stored = file.get_slice(key)
                        rows_left[name] -= _copy_rows(stored, int(first_row or 0), *tensors[name])
        except (OSError, SafetensorError, ValueError) as error:
            raise _unreadable(checkpoint, path.name, error) from error
    if missing := [name for name, count in rows_left.items() if count]:
        raise _damaged(checkpoint, f"it lacks {short_list(missing)}")


def _copy_rows(stored: Any, stored_start: int, out: Tensor, out_start: int) -> int:
    """Copy the rows that a safetensors slice and `out` have in common, and count them."""
    start = max(stored_start, out_start)
    end = min(stored_start + stored.get_shape()[0], out_start + len(out))
    if end <= start:
        return 0
    rows = stored[start - stored_start : end - stored_start]
    if rows.shape[1:] != out.shape[1:] or rows.dtype != out.dtype:
        raise ValueError("a tensor has another shape or type")
    out[start - out_start : end - out_start].copy_(rows)
    return len(rows)
