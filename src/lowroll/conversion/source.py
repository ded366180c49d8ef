"""What a conversion starts from: a folder, a Hub model or a transformers model."""

import copy
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lowroll.checkpoint import Checkpoint, load_tokenizer
from lowroll.checkpoint.dialects import CONFIG_KEYS, modelopt
from lowroll.checkpoint.documents import Section
from lowroll.checkpoint.files import Header, TensorFiles
from lowroll.errors import LowrollError, gist
from lowroll.planning import Model, Plan, fetch

_COMPANIONS = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.py", "*.md"),
    *("LICEN[CS]E*", "NOTICE*"),
)
_TEMPLATES = "additional_chat_templates"
# These describe the source's weights. vLLM would take the last two for a declaration.
_STALE = (
    ".*",
    "config.json",
    "*.index.json",
    modelopt.FILE,
    "quantize_config.json",
    "quant_config.json",
)


@dataclass(frozen=True)
class Source:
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


def open_source(model: Model, stock: PreTrainedModel, plan: Plan) -> Source:
    """`stock` is the same model on the meta device."""
    if isinstance(model, PreTrainedModel):
        return _in_memory(model, stock, plan)
    assert isinstance(model, str | os.PathLike)
    checkpoint, config = Checkpoint(model), fetch(model, "config.json")
    assert config
    assert isinstance(checkpoint.tensors, TensorFiles)
    folder, companions = config.parent, _companions(model, config.parent)

    def copy_companions(out: Path) -> None:
        for path in companions:
            (out / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, out / path.relative_to(folder))

    declared = [checkpoint.declaration.path] if checkpoint.declaration else []
    files = sorted({config, *declared, *companions, *checkpoint.tensors.paths.values()})
    return Source(checkpoint, _undeclared(Section.read(config).values), files, copy_companions)


def _companions(model: str | os.PathLike[str], folder: Path) -> list[Path]:
    if folder != Path(model).expanduser():
        try:
            wanted = [*_COMPANIONS, f"{_TEMPLATES}/*"]
            snapshot_download(os.fspath(model), revision=folder.name, allow_patterns=wanted)
        except (hub.HTTPError, OSError) as error:  # type: ignore[attr-defined]
            raise LowrollError(f"Cannot download the files of {model}: {gist(error)}") from error

    def matches(path: Path, patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(path.name, pattern) for pattern in patterns)

    paths = (*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*"))
    return [p for p in paths if p.is_file() and matches(p, _COMPANIONS) and not matches(p, _STALE)]


def _undeclared(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _undeclared(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in CONFIG_KEYS
    }


class _StateDict:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self.headers = {name: Header(name, t.dtype, tuple(t.shape)) for name, t in tensors.items()}

    def read(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if tensor.is_meta or hasattr(tensor, "full_tensor"):
            raise LowrollError(
                f"This process does not hold all of {name}: it is offloaded or sharded. Save the "
                "model, and convert its folder."
            )
        return tensor.cpu()


def _in_memory(model: PreTrainedModel, stock: PreTrainedModel, plan: Plan) -> Source:
    tensors = dict(model.state_dict())
    odd = (e.name for e in plan.entries if any(piece.rearranged for piece in e.pieces))
    if rearranged := {name: tensors.pop(name) for name in odd if name in tensors}:
        tensors |= revert_weight_conversion(stock, rearranged)
    config = copy.deepcopy(stock.config)
    config.architectures = [type(stock).__name__]

    def copy_companions(out: Path) -> None:
        for companion in (load_tokenizer(model), getattr(model, "generation_config", None)):
            if companion is not None:
                companion.save_pretrained(out)

    values = _undeclared(json.loads(config.to_json_string()))
    return Source(Checkpoint.of(_StateDict(tensors)), values, [], copy_companions)
