"""A reader of safetensors files, which loads every header at once and the tensors on demand."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError, short_list, short_message
from lowroll.planning import fetch

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
# What has been read of a mapped file stays resident until it is closed, so files are opened
# afresh after this much.
_MAX_MAPPED_BYTES = 2**26


@dataclass(frozen=True)
class TensorHeader:
    """A tensor's entry in the header of a safetensors file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


class TensorStore(Protocol):
    """Named tensors that can be read in any order."""

    @property
    def headers(self) -> Mapping[str, TensorHeader]: ...

    def read(self, name: str) -> Tensor: ...


class TensorFiles:
    """The `TensorStore` of a folder or a Hub model.

    Attributes:
        headers: the header of each tensor, by its name.
        paths: the file that holds each tensor.
    """

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.headers: dict[str, TensorHeader] = {}
        self.paths: dict[str, Path] = {}
        self._handles: dict[Path, Any] = {}
        self._mapped_bytes = 0
        for path, listed in _weight_files(model).items():
            with open_safetensors(path) as file:
                for name in file.offset_keys():
                    self._add(name, file.get_slice(name), path)
            if missing := [name for name in listed if self.paths.get(name) != path]:
                raise LowrollError(
                    f"{INDEX_NAME} says that {path} holds {short_list(missing)}, but it does not."
                )

    def _add(self, name: str, view: Any, path: Path) -> None:
        if name in self.paths:
            raise LowrollError(f"The tensor {name} is in both {self.paths[name]} and {path}.")
        if (dtype := view.get_dtype()) not in DTYPES:
            raise LowrollError(f"The tensor {name} in {path} has the unsupported type {dtype}.")
        self.headers[name] = TensorHeader(name, DTYPES[dtype], tuple(view.get_shape()))
        self.paths[name] = path

    def read(self, name: str) -> Tensor:
        """Return a view of the mapped file. Only the pages that are used take memory."""
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._handles.clear()
            self._mapped_bytes = 0
        if (path := self.paths[name]) not in self._handles:
            self._handles[path] = open_safetensors(path)
        self._mapped_bytes += self.headers[name].nbytes
        return self._handles[path].get_tensor(name)


def config_path(model: str | os.PathLike[str]) -> Path:
    """Return the config.json of a model whose config has been read."""
    path = fetch(model, "config.json")
    assert path
    return path


def is_folder(model: str | os.PathLike[str]) -> bool:
    """Say whether a model whose config has been read is a folder, and not a Hub name."""
    return config_path(model).parent == Path(model).expanduser()


def indexed_names(model: str | os.PathLike[str]) -> list[str]:
    """List the tensors in a model's index, if it has one. No weights are downloaded."""
    index = fetch(model, INDEX_NAME)
    return list(JsonSection.read(index).require("weight_map", dict)) if index else []


def file_signatures(files: Iterable[Path]) -> list[object]:
    """List each file's real path, size and age, for a digest that changes when the files do."""
    stats = ((os.fspath(path.resolve()), path.stat()) for path in files)
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]


def open_safetensors(path: Path, what: str = "weight file") -> Any:
    """Map a safetensors file. An error calls it `what`."""
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise LowrollError(
            f"The {what} {path} is truncated or damaged ({short_message(error)}). "
            "Download or copy it again."
        ) from error


def _weight_files(model: str | os.PathLike[str]) -> dict[Path, list[str]]:
    """Find each weight file, with the tensors that the index lists for it."""
    if single := fetch(model, WEIGHTS_NAME):
        return {single: []}
    index = fetch(model, INDEX_NAME)
    if index is None:
        raise LowrollError(
            f"Found neither {WEIGHTS_NAME} nor {INDEX_NAME} for the model {os.fspath(model)!r}. "
            "Weights must be safetensors: lowroll never unpickles a .bin or .pt file."
        )
    shards: dict[str, list[str]] = {}
    for tensor, name in JsonSection.read(index).require("weight_map", dict).items():
        if not isinstance(name, str) or not name or Path(name).name != name:
            raise LowrollError(f"{index} names {name!r}, which is not a file beside it.")
        shards.setdefault(name, []).append(tensor)
    files = {}
    for name, listed in sorted(shards.items()):
        if (path := fetch(model, name)) is None:
            raise LowrollError(f"The weight file {name}, listed in {index}, is missing.")
        files[path] = listed
    return files
