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

from lowroll.errors import LowrollError, gist, listing
from lowroll.files import flush, writing
from lowroll.policy.stock import unwrapped
from lowroll.sync.policy import effective_tensors
from lowroll.train.learner import Learner

FORMAT_VERSION = 1
_SHARD_BYTES = 2**30
_NAME = re.compile(r"step-([0-9]+)")


class Checkpoints:
    """Each is written under another name, and renamed once it is whole."""

    def __init__(self, run: Path, keep: int) -> None:
        self._folder, self._keep = run / "checkpoints", keep

    def _whole(self) -> list[Path]:
        named = (path for path in self._folder.glob("*") if _NAME.fullmatch(path.name))
        return sorted(named, key=lambda path: int(path.name.removeprefix("step-")))

    @property
    def latest(self) -> Path | None:
        return next(reversed(self._whole()), None)

    def save(self, learner: Learner, tokenizer: Any, step: int, drawn: int) -> None:
        partial, optimizer = self._folder / "partial", learner.optimizer
        state = {"step": step, "drawn": drawn, "updates": optimizer.steps}
        with writing(self._folder):
            shutil.rmtree(partial, ignore_errors=True)
            try:
                (partial / "trainer").mkdir(parents=True)
                _save_model(learner.policy, partial)
                tokenizer.save_pretrained(partial)
                _save_tensors(_trainer_tensors(learner), partial / "trainer")
                document = json.dumps({"format_version": FORMAT_VERSION, **state})
                (partial / "trainer/state.json").write_text(document)
                flush(partial)
                partial.rename(self._folder / f"step-{step:06d}")
                for old in self._whole()[: -self._keep]:
                    shutil.rmtree(
                        old.rename(partial)
                    )  # so that half of one is never taken for whole
            finally:
                shutil.rmtree(partial, ignore_errors=True)


def _has_adapters(policy: Any) -> bool:
    return hasattr(policy, "disable_adapter")


@torch.no_grad()
def _save_model(policy: Any, folder: Path) -> None:
    """With any adapters merged, and beside that on their own."""
    model, merged = unwrapped(policy), None
    if _has_adapters(policy):
        sources = effective_tensors(policy, keep_vars=False).items()
        merged = {name: source().to(source.base.dtype) for name, source in sources}
        policy.save_pretrained(folder / "adapter", save_embedding_layers=False)
    model.save_pretrained(folder, state_dict=merged, max_shard_size=_SHARD_BYTES)


def _trainer_tensors(learner: Learner) -> dict[str, Tensor]:
    optimizer = learner.optimizer
    adapters = optimizer.parameters if _has_adapters(learner.policy) else {}
    return optimizer.state | {f"value.{name}": each.detach() for name, each in adapters.items()}


def _save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    split = split_torch_state_dict_into_shards(
        tensors, filename_pattern="state{suffix}.safetensors", max_shard_size=_SHARD_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, folder / file)


def _damaged(folder: Path, cause: str) -> LowrollError:
    return LowrollError(
        f"The checkpoint {folder} is damaged: {cause}. Move it away to go on from an earlier one."
    )


def read_state(folder: Path) -> Mapping[str, int]:
    """The `step`, the prompts `drawn` and the optimizer's `updates`."""
    try:
        state = json.loads((folder / "trainer/state.json").read_bytes())
        if state["format_version"] != FORMAT_VERSION:
            raise LowrollError(f"{folder} is from a later release of lowroll. Upgrade it.")
        return {key: int(state[key]) for key in ("step", "drawn", "updates")}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise _damaged(folder, f"trainer/state.json cannot be read ({gist(error)})") from error


@torch.no_grad()
def restore(learner: Learner, folder: Path) -> None:
    """The optimizer and any adapters. Full parameters are loaded with the model."""
    missing, learner.optimizer.steps = _trainer_tensors(learner), read_state(folder)["updates"]
    for path in sorted(folder.glob("trainer/*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for name in missing.keys() & file.keys():
                    stored, held = file.get_tensor(name), missing.pop(name)
                    if (stored.shape, stored.dtype) != (held.shape, held.dtype):
                        raise _damaged(folder, f"{name} has another shape or type")
                    held.copy_(stored)
        except (OSError, SafetensorError) as error:
            raise _damaged(folder, f"{path.name} cannot be read ({gist(error)})") from error
    if missing:
        raise _damaged(folder, f"it lacks {listing(list(missing))}")
