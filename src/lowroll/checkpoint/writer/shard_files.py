"""Writing safetensors without holding them: the layout is fixed first, then filled in any order."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from lowroll.checkpoint.files import DTYPES, INDEX, SINGLE, TensorHeader

SHARD_SIZE = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class ShardFiles:
    """The files for these tensors, each of at most `limit` bytes unless one tensor is larger.

    Attributes:
        sizes: of each file, by name.
        weight_bytes: of all the tensors.
    """

    def __init__(self, headers: Iterable[TensorHeader], limit: int) -> None:
        groups: list[list[TensorHeader]] = []
        room = 0
        for header in headers:
            if header.nbytes > room or not groups:
                groups.append([])
                room = limit
            groups[-1].append(header)
            room -= header.nbytes
        self.limit = limit
        self.sizes: dict[str, int] = {}
        self.weight_bytes = sum(header.nbytes for group in groups for header in group)
        self._preambles: dict[str, bytes] = {}
        self._spots: dict[str, tuple[TensorHeader, str, int]] = {}
        self._open: dict[str, BinaryIO] = {}
        for number, group in enumerate(groups, start=1):
            numbered = f"model-{number:05}-of-{len(groups):05}.safetensors"
            self._lay_out(numbered if len(groups) > 1 else SINGLE, group)

    def _lay_out(self, file: str, headers: list[TensorHeader]) -> None:
        # The format allows no gaps, so only this order aligns every tensor to its own type.
        headers = sorted(headers, key=lambda header: -header.dtype.itemsize)
        table: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, end = [], 0
        for header in headers:
            starts.append(end)
            end += header.nbytes
            dtype, span = _DTYPE_NAMES[header.dtype], [starts[-1], end]
            table[header.name] = {"dtype": dtype, "shape": header.shape, "data_offsets": span}
        text = json.dumps(table, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        preamble = self._preambles[file] = len(text).to_bytes(8, "little") + text
        self.sizes[file] = len(preamble) + end
        for header, start in zip(headers, starts, strict=True):
            assert header.name not in self._spots, header.name
            self._spots[header.name] = header, file, len(preamble) + start

    def create(self, folder: Path) -> None:
        """The index, and each file at its full size with no tensor in it yet."""
        for name, preamble in self._preambles.items():
            with (folder / name).open("wb") as file:
                file.write(preamble)
                file.truncate(self.sizes[name])
        if len(self.sizes) > 1:
            files = {name: file for name, (_, file, _) in sorted(self._spots.items())}
            index = {"metadata": {"total_size": self.weight_bytes}, "weight_map": files}
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def file_of(self, tensor: str) -> str:
        return self._spots[tensor][1]

    def exist_in(self, folder: Path) -> bool:
        paths = ((folder / name, size) for name, size in self.sizes.items())
        return all(path.is_file() and path.stat().st_size == size for path, size in paths)

    def write(self, folder: Path, name: str, values: Tensor, first: int) -> int:
        """Store a tensor, or its slices from `first` on. Returns the number of bytes."""
        header, file, start = self._spots[name]
        raw = values.contiguous().flatten().view(torch.uint8).numpy()
        offset = first and first * header.nbytes // header.shape[0]
        assert values.itemsize == header.dtype.itemsize, name
        assert offset + raw.nbytes <= header.nbytes, name
        if file not in self._open:
            self._open[file] = (folder / file).open("r+b")
        self._open[file].seek(start + offset)
        self._open[file].write(raw.data)
        return raw.nbytes

    def close(self, sync: bool) -> None:
        """With `sync`, all that was written is on the disk afterwards."""
        while self._open:
            with self._open.popitem()[1] as file:
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
