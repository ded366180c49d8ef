"""A streaming writer of sharded safetensors: headers come first, and values in any order."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import torch

from lowroll.checkpoint.files import DTYPES, INDEX_NAME, WEIGHTS_NAME, TensorHeader
from lowroll.checkpoint.writer.encoding import TensorChunk

SHARD_SIZE = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class ShardFiles:
    """The files in a folder for some tensors, each within `max_bytes` unless one tensor is larger.

    Attributes:
        sizes: the size of each file, by its name.
        weight_map: the name of the file that holds each tensor, as in the index.
        weight_bytes: the size of all the tensors.
    """

    def __init__(self, folder: Path, headers: Iterable[TensorHeader], max_bytes: int) -> None:
        groups: list[list[TensorHeader]] = []
        room = 0
        for header in headers:
            if header.nbytes > room or not groups:
                groups.append([])
                room = max_bytes
            groups[-1].append(header)
            room -= header.nbytes
        self.sizes: dict[str, int] = {}
        self.weight_map: dict[str, str] = {}
        self.weight_bytes = sum(header.nbytes for group in groups for header in group)
        self._folder = folder
        self._preambles: dict[str, bytes] = {}
        self._offsets: dict[str, tuple[TensorHeader, int]] = {}
        self._handles: dict[str, BinaryIO] = {}
        for number, group in enumerate(groups, start=1):
            numbered = f"model-{number:05}-of-{len(groups):05}.safetensors"
            self._add_file(numbered if len(groups) > 1 else WEIGHTS_NAME, group)

    def _add_file(self, filename: str, headers: list[TensorHeader]) -> None:
        """Place a file's tensors, and build its preamble: a length, and then the JSON header."""
        table: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offset = 0
        # The format allows no gaps, so only this order aligns every tensor to its own dtype.
        for header in sorted(headers, key=lambda header: -header.dtype.itemsize):
            assert header.name not in self.weight_map, header.name
            self.weight_map[header.name] = filename
            self._offsets[header.name] = header, offset
            dtype = _DTYPE_NAMES[header.dtype]
            span = [offset, offset + header.nbytes]
            table[header.name] = {"dtype": dtype, "shape": header.shape, "data_offsets": span}
            offset += header.nbytes
        text = json.dumps(table, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._preambles[filename] = len(text).to_bytes(8, "little") + text
        self.sizes[filename] = len(self._preambles[filename]) + offset

    def create(self) -> None:
        """Write the index, and each file at its full size with no values in it yet."""
        for filename, preamble in self._preambles.items():
            with (self._folder / filename).open("wb") as file:
                file.write(preamble)
                file.truncate(self.sizes[filename])
        if len(self.sizes) > 1:
            weight_map = dict(sorted(self.weight_map.items()))
            index = {"metadata": {"total_size": self.weight_bytes}, "weight_map": weight_map}
            (self._folder / INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")

    def exist(self) -> bool:
        """Say whether every file is there at its full size."""
        sizes = ((self._folder / filename, size) for filename, size in self.sizes.items())
        return all(path.is_file() and path.stat().st_size == size for path, size in sizes)

    def write(self, chunk: TensorChunk) -> int:
        """Store a chunk, and return its size in bytes. Its file stays open until `close`."""
        filename = self.weight_map[chunk.name]
        header, tensor_offset = self._offsets[chunk.name]
        raw = chunk.values.contiguous().flatten().view(torch.uint8).numpy()
        offset = chunk.start * header.nbytes // header.shape[0] if chunk.start else 0
        assert chunk.values.itemsize == header.dtype.itemsize, chunk.name
        assert offset + raw.nbytes <= header.nbytes, chunk.name
        if filename not in self._handles:
            self._handles[filename] = (self._folder / filename).open("r+b")
        self._handles[filename].seek(len(self._preambles[filename]) + tensor_offset + offset)
        self._handles[filename].write(raw.data)
        return raw.nbytes

    def write_all(self, chunks: Iterable[TensorChunk]) -> None:
        """Store some chunks, and force them onto the disk."""
        try:
            for chunk in chunks:
                self.write(chunk)
        finally:
            self.close(sync=True)

    def close(self, sync: bool) -> None:
        """Close the open files. With `sync`, first force what was written onto the disk."""
        while self._handles:
            with self._handles.popitem()[1] as file:
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
