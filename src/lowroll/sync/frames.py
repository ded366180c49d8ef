"""An update as a stream of bytes, the same in a request and in a file. Nothing in it is code."""

import json
import struct
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import xxhash
import zstandard

from lowroll.errors import LowrollError, short_message

FORMAT_VERSION = 1
MAGIC = b"lowroll\0"
MEDIA_TYPE = "application/vnd.lowroll.update"
_PREFIX = struct.Struct("<IQ")  # a header's length, and its checksum
_LONGEST_HEADER = 2**14

Array = npt.NDArray[np.uint8]
Read = Callable[[int], bytes]
"""Gives that many bytes, or fewer if the stream has ended."""
Value = TypeVar("Value")


def header(**fields: object) -> bytes:
    text = json.dumps(fields, separators=(",", ":")).encode()
    return _PREFIX.pack(len(text), xxhash.xxh3_64_intdigest(text)) + text


def difference(new: Array, old: Array) -> bytes:
    """Where few codes change, their XOR is nearly all zeros."""
    changes = new ^ old
    return zstandard.compress(changes.data, level=1) if changes.any() else b""


def patched(old: Array, changes: bytes) -> Array | None:
    """The inverse of `difference`; None if the changes are no such thing."""
    if not changes:
        return old
    try:
        if zstandard.frame_content_size(changes) != len(old):  # before any memory is taken
            return None
        return old ^ np.frombuffer(zstandard.decompress(changes), np.uint8)
    except zstandard.ZstdError:
        return None


def reading(buckets: Iterable[bytes]) -> Read:
    rest, held = iter(buckets), bytearray()

    def read(size: int) -> bytes:
        while len(held) < size and (bucket := next(rest, None)) is not None:
            held.extend(bucket)
        data = bytes(held[:size])
        del held[:size]
        return data

    return read


class Reader:
    """`place` says how far the stream has come, for errors."""

    def __init__(self, read: Read) -> None:
        self._read, self.place = read, "at its start"

    def corrupt(self, detail: str) -> LowrollError:
        return LowrollError(f"The update is corrupt {self.place}: {detail}.")

    def exactly(self, size: int) -> bytes:
        if len(data := self._read(size)) < size:
            raise LowrollError(f"The update was cut off {self.place}.")
        return data

    def header(self) -> dict[str, Any]:
        size, expected = _PREFIX.unpack(self.exactly(_PREFIX.size))
        if (
            size > _LONGEST_HEADER
            or xxhash.xxh3_64_intdigest(text := self.exactly(size)) != expected
        ):
            raise self.corrupt("a header fails its checksum")
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.corrupt(f"a header is not JSON ({short_message(error)})") from error
        if not isinstance(fields, dict):
            raise self.corrupt("a header is not an object")
        return fields

    def field(self, fields: dict[str, Any], key: str, kind: type[Value]) -> Value:
        if type(value := fields.get(key)) is not kind:
            raise self.corrupt(f"a header has no valid {key}")
        return value
