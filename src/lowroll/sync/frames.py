"""An update as a stream of bytes: a manifest, a header and a payload for each slot, and a digest.

The stream is the same in a request and in a file, and nothing in it is code. docs/sync.md gives the
format. The headers' keys are stored in files, so they never change: `half` is a slot's `part`.
"""

import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
import zstandard

from lowroll.errors import LowrollError, check_choice, short_list, short_message
from lowroll.planning import Entry, Plan
from lowroll.rollout import RUNNING_MODES
from lowroll.sync import slots
from lowroll.sync.slots import ByteArray, Slot
from lowroll.utils.batching import token_batches
from lowroll.utils.documents import check_version
from lowroll.weights import WeightShard, shards_of
from lowroll.weights.policy import NamedTensors

WEIGHTS_VERSION = 1
ADAPTERS_VERSION = 2  # which a receiver that knows only whole weights refuses by its number
MAGIC = b"lowroll\0"
MEDIA_TYPE = "application/vnd.lowroll.update"
BUCKET_BYTES = 2**24
_PREFIX = struct.Struct("<IQ")  # a header's length, and its checksum
_MAX_HEADER_BYTES = 2**14
_SLOT_HEADER_TYPES = {"name": str, "half": int, "expert": int, "size": int}

Read = Callable[[int], bytes | bytearray]
"""A function that returns the given number of bytes, or fewer if the stream has ended."""


def encode_header(**fields: object) -> bytes:
    """Encode the fields as JSON, behind its length and its checksum."""
    text = json.dumps(fields, separators=(",", ":")).encode()
    return _PREFIX.pack(len(text), xxhash.xxh3_64_intdigest(text)) + text


def encode_delta(new: ByteArray, old: ByteArray) -> bytes:
    """Compress the XOR of two arrays, which is nearly all zeros when few codes have changed."""
    changes = new ^ old
    return zstandard.compress(changes.data, level=1) if changes.any() else b""


def apply_delta(old: ByteArray, delta: bytes | bytearray) -> ByteArray | None:
    """Invert `encode_delta`. Return None if the delta is malformed."""
    if not delta:
        return old
    try:
        if zstandard.frame_content_size(delta) != len(old):  # before any memory is taken
            return None
        return old ^ np.frombuffer(zstandard.decompress(delta), np.uint8)
    except zstandard.ZstdError:
        return None


def read_from(buckets: Iterable[bytes]) -> Read:
    """Make a `Read` that fetches each bucket only when its bytes are needed."""
    remaining = iter(buckets)
    unread = memoryview(b"")

    def read(size: int) -> bytearray:
        nonlocal unread
        pieces = []
        while size > len(unread) and (bucket := next(remaining, None)) is not None:
            pieces.append(unread)
            size -= len(unread)
            unread = memoryview(bucket)
        pieces.append(unread[:size])
        unread = unread[size:]
        return bytearray().join(pieces)

    return read


@dataclass
class OutgoingUpdate(ABC):
    """An update that is encoded while a transport consumes its buckets.

    Attributes:
        manifest: the first header's `base` and `running`, and for weights their `plan`.
        nbytes: the size of the buckets so far.
        digest: the digest of what it holds, or None until all of that has been encoded.
    """

    manifest: dict[str, Any]
    nbytes: int = field(default=0, init=False)
    digest: str | None = field(default=None, init=False)

    def buckets(self, max_bytes: int = BUCKET_BYTES) -> Iterator[bytes]:
        """Yield the stream, once, in pieces of at most `max_bytes` or of one larger slot."""
        for batch in token_batches(self._frames(), len, max_bytes, padded=False):
            self.nbytes += sum(map(len, batch))
            yield b"".join(batch)

    @abstractmethod
    def _frames(self) -> Iterator[bytes | memoryview]:
        """Yield the headers and the payloads."""


@dataclass
class OutgoingWeights(OutgoingUpdate):
    """An update of all the weights, which are quantized on the way. A delta has a `base`.

    Attributes:
        plan: the receiver's plan.
        tensors: the policy's tensors.
        snapshot: the sender's copy of the slots, if it keeps one. Each slot's delta is taken from
            it, and then the slot is overwritten.
    """

    plan: Plan
    tensors: NamedTensors
    snapshot: dict[Slot, ByteArray] | None

    def _frames(self) -> Iterator[bytes | memoryview]:
        """Yield the headers and the payloads. A delta is sent only where it is the smaller."""
        yield MAGIC
        yield encode_header(format_version=WEIGHTS_VERSION, **self.manifest)
        checksums = {}
        for slot, data in slots.quantize_to_slots(self.plan, shards_of(self.plan, self.tensors)):
            checksums[slot] = slots.checksum(data)
            header = {"name": slot.name, "half": slot.part, "expert": slot.expert}
            header["checksum"] = checksums[slot]
            old = self.snapshot[slot] if self.snapshot and self.manifest["base"] else None
            if old is not None and len(delta := encode_delta(data, old)) < len(data):
                yield encode_header(**header, size=len(delta), delta=slots.checksum(delta))
                yield delta
            else:
                yield encode_header(**header, size=len(data), delta=None)
                yield data.data
            if self.snapshot is not None:
                self.snapshot[slot] = data
        self.digest = slots.digest(checksums)
        yield encode_header(digest=self.digest)


class StreamReader:
    """The bytes of an update as they arrive. Its sender is not trusted.

    Attributes:
        manifest: the first header, which is read at once.
        position: how far the stream has come, for errors.
    """

    def __init__(self, read: Read) -> None:
        self._read = read
        self.position = "at its start"
        if self.read_exactly(len(MAGIC)) != MAGIC:
            raise self.corrupt("it does not begin as lowroll's updates do")
        self.manifest = self.read_header()
        check_version("The update", self.manifest.get("format_version"), ADAPTERS_VERSION)
        check_choice("running", self.manifest.get("running"), RUNNING_MODES)

    def read_header(self) -> dict[str, Any]:
        size, checksum = _PREFIX.unpack(self.read_exactly(_PREFIX.size))
        text = self.read_exactly(size) if size <= _MAX_HEADER_BYTES else None
        if text is None or xxhash.xxh3_64_intdigest(text) != checksum:
            raise self.corrupt("a header fails its checksum")
        try:
            header = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.corrupt(f"a header is not JSON ({short_message(error)})") from error
        if not isinstance(header, dict):
            raise self.corrupt("a header is not an object")
        return header

    def read_exactly(self, size: int) -> bytes | bytearray:
        if len(data := self._read(size)) < size:
            raise LowrollError(f"The update was cut off {self.position}.")
        return data

    def corrupt(self, detail: str) -> LowrollError:
        return LowrollError(f"The update is corrupt {self.position}: {detail}.")


@dataclass
class IncomingWeights:
    """An update of all the weights, which is decoded and checked as its bytes arrive.

    Attributes:
        stream: the update, after its manifest.
        entries: the slots that a whole update has.
        read_base: returns the bytes that a slot holds now, to which a delta is applied.
        digest: the digest of the new weights, or None until `shards` has ended.
    """

    stream: StreamReader
    entries: dict[Slot, Entry]
    read_base: Callable[[Slot], ByteArray]
    digest: str | None = None

    def shards(self) -> Iterator[WeightShard]:
        """Yield a shard for each slot, and at the end check that the update is whole."""
        checksums: dict[Slot, str] = {}
        while "digest" not in (header := self.stream.read_header()):
            for key, kind in _SLOT_HEADER_TYPES.items():
                if type(header.get(key)) is not kind:
                    raise self.stream.corrupt(f"a header has no valid {key}")
            slot = Slot(header["name"], header["half"], header["expert"])
            if (entry := self.entries.get(slot)) is None:
                raise LowrollError(f"Unknown tensor {slot.name!r:.200} (expert {slot.expert}).")
            name = slots.describe(slot, entry)
            if slot in checksums:
                raise LowrollError(f"The tensor {name} was given twice.")
            self.stream.position = f"in {name}"
            data = self._read_payload(header, slot, slots.size_of(entry))
            if data is None or slots.checksum(data) != header.get("checksum"):
                raise self.stream.corrupt("its bytes fail their checksum")
            checksums[slot] = header["checksum"]
            self.stream.position = f"after {name}"
            yield slots.to_shard(slot, entry, data)
        if missing := [slot for slot in self.entries if slot not in checksums]:
            names = [slots.describe(slot, self.entries[slot]) for slot in missing]
            raise LowrollError(f"The weights are incomplete; missing: {short_list(names)}.")
        self.digest = slots.digest(checksums)
        if header["digest"] != self.digest:
            raise self.stream.corrupt("the tensors are not those that the sender sealed")

    def _read_payload(self, header: dict[str, Any], slot: Slot, expected: int) -> ByteArray | None:
        """Return a slot's new bytes, of the `expected` size, or None if its delta is damaged."""
        size = header["size"]
        is_delta = header.get("delta") is not None
        is_valid_delta = self.stream.manifest.get("base") is not None and 0 <= size < expected
        if not (is_valid_delta if is_delta else size == expected):
            raise self.stream.corrupt(
                f"it has {size:,} bytes, where the plan calls for {expected:,}"
            )
        payload = self.stream.read_exactly(size)
        if not is_delta:
            return np.require(np.frombuffer(payload, np.uint8), requirements="W")
        if slots.checksum(payload) != header["delta"]:
            return None
        return apply_delta(self.read_base(slot), payload)
