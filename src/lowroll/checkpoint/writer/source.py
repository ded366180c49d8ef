"""What a conversion starts from: a folder, a Hub model or a transformers model."""

import copy
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from lowroll.checkpoint import Checkpoint, load_tokenizer
from lowroll.checkpoint.dialects import CONFIG_KEYS, modelopt
from lowroll.checkpoint.files import TensorFiles
from lowroll.checkpoint.json_section import JsonSection
from lowroll.checkpoint.writer.companions import companions_in, copy_companions, download_companions
from lowroll.checkpoint.writer.in_memory import HeldTensors
from lowroll.planning import Model, Plan, unwrap_model
from lowroll.planning.source import at_hand
from lowroll.planning.ties import is_tied


@dataclass(frozen=True)
class ConversionSource:
    """Made by `open_source`.

    Attributes:
        checkpoint: the weights.
        config: the contents of config.json, without any declaration of quantization.
        files: all that is read, and so must never be written to; none for a model in memory.
        copy_companions: puts the tokenizer and the like into a folder.
    """

    checkpoint: Checkpoint
    config: dict[str, Any]
    files: list[Path]
    copy_companions: Callable[[Path], None]

    def write_beside_weights(self, folder: Path, declared: dict[str, Any]) -> None:
        """Write all but the weights. `declared` is the `quantization_config`, if there is one."""
        self.copy_companions(folder)
        quantization = {"quantization_config": declared} if declared else {}
        files = {"config.json": self.config | quantization}
        if declared.get("quant_method") == modelopt.NAME:
            files[modelopt.FILE] = modelopt.nested(declared)
        for name, document in files.items():
            (folder / name).write_text(json.dumps(document, indent=2) + "\n")

    def warn_of_rounding(self, plan: Plan, remedy: str) -> None:
        """Once the weights are written, say how much of an adapter's update BF16 has lost."""
        if isinstance(held := self.checkpoint.tensors, HeldTensors):
            narrow = {name for name, h in held.headers.items() if h.dtype is torch.bfloat16}
            held.loss.warn(plan, remedy, narrow.__contains__)


def open_source(
    model: Model, hf_model: PreTrainedModel, plan: Plan, gathers: bool = False
) -> ConversionSource:
    """`hf_model` is the same model on the meta device. `HeldTensors` describes `gathers`."""
    if isinstance(model, nn.Module):
        return _in_memory(model, hf_model, plan, gathers)
    checkpoint, folder = Checkpoint(model), download_companions(model)
    config = _undeclared(JsonSection.read(folder / "config.json").values)
    if not is_tied(hf_model.config) and is_tied(type(hf_model.config).from_pretrained(folder)):
        for holder in (config, config.get("text_config") or {}):
            holder["tie_word_embeddings"] = False
    return ConversionSource(
        checkpoint, config, files_of(model, checkpoint), partial(copy_companions, folder)
    )


def files_of(model: str | os.PathLike[str], checkpoint: Checkpoint) -> list[Path]:
    assert isinstance(checkpoint.tensors, TensorFiles)
    config = at_hand(model, "config.json")
    assert config
    declared = [checkpoint.declaration.path] if checkpoint.declaration else []
    weights = checkpoint.tensors.paths.values()
    return sorted({config, *declared, *companions_in(config.parent), *weights})


def _undeclared(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _undeclared(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in CONFIG_KEYS
    }


def _in_memory(
    model: nn.Module, hf_model: PreTrainedModel, plan: Plan, gathers: bool
) -> ConversionSource:
    inner = unwrap_model(model)
    loaded_from = at_hand(inner.name_or_path, "config.json") if inner.name_or_path else None
    origin = loaded_from.parent if loaded_from else None
    config = copy.deepcopy(hf_model.config)
    config.architectures = [type(hf_model).__name__]

    def write_companions(out: Path) -> None:
        if origin:
            copy_companions(origin, out)
        tokenizer = None if (out / "tokenizer_config.json").exists() else load_tokenizer(inner)
        for companion in (tokenizer, getattr(inner, "generation_config", None)):
            if companion is not None:
                companion.save_pretrained(out)

    values = _undeclared(json.loads(config.to_json_string()))
    tensors = HeldTensors(model, hf_model, plan, origin, gathers)
    return ConversionSource(Checkpoint.of(tensors), values, [], write_companions)
