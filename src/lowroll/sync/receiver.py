"""The engine's side of an update: staged apart, checked, and then swapped in whole."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError, check_choice, short_list
from lowroll.formats import QuantizedTensor
from lowroll.planning import Entry, Plan
from lowroll.planning.plan_document import to_document
from lowroll.rollout import RUNNING
from lowroll.sync import frames, slots
from lowroll.sync.frames import Array
from lowroll.sync.sender import BUSY, State
from lowroll.sync.slots import Slot
from lowroll.utils import memory
from lowroll.weights import ShardSplitter, WeightShard
from lowroll.weights.merge_error import IN_AN_ENGINE, RoundingLoss
from lowroll.weights.policy import Policy, named_tensors

Swap = Callable[[], None]
Commit = Callable[[Swap, str], None]
"""Runs a swap between two steps, and treats running requests as told."""


class WeightStore(Protocol):
    """Where an update lands: an engine's `ModelWeights`, or a `Spool` on its way to a server."""

    plan: Plan
    device: torch.device

    @property
    def staging_bytes(self) -> int:
        """The further memory that `stage` will take."""

    @property
    def is_readable(self) -> bool:
        """Whether `read` works, which deltas need."""

    def stage(self, shards: Iterable[WeightShard], /) -> Swap:
        """Quantize a whole model beside the one in use. Return the function that swaps it in."""

    def read(self, entry: Entry, part: int, expert: int, /) -> Tensor | QuantizedTensor:
        """Return one matrix [1, N, K], or a small tensor, as it was staged."""

    def trim(self) -> None:
        """Free what is kept for the next update."""


class Conflict(LowrollError):
    """An update that is sound, but does not fit the receiver's present state."""


class Receiver:
    """Takes one update at a time. The old weights serve until it is complete."""

    def __init__(self, weights: WeightStore, commit: Commit = lambda swap, _: swap()) -> None:
        self._weights, self._commit = weights, commit
        self._assembler, self._busy = ShardSplitter(weights.plan), threading.Lock()
        self._held: tuple[int, str | None] = (0, None)
        self.rounding_loss = RoundingLoss()

    @cached_property
    def plan_document(self) -> bytes:
        return json.dumps(to_document(self._weights.plan)).encode()

    @cached_property
    def _plan_checksum(self) -> str:
        return slots.checksum(self.plan_document)

    @cached_property
    def _slots(self) -> dict[Slot, Entry]:
        return slots.slots_of(self._weights.plan)

    @property
    def version(self) -> int:
        """How many updates have landed. This is the only count of them."""
        return self._held[0]

    @property
    def state(self) -> State:
        busy, (version, digest) = self._busy.locked(), self._held
        return State(
            version, self._plan_checksum, digest if self._weights.is_readable else None, busy
        )

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise Conflict(BUSY)
        try:
            needed = self._weights.staging_bytes
            remedy = "Free some, or use a smaller format."
            memory.require(needed, "staging the new weights", remedy, self._weights.device)
            yield
        finally:
            self._busy.release()

    def _land(self, swap: Callable[[], None], running: str, digest: str | None) -> int:
        def swap_and_note() -> None:
            swap()
            self._held = self._held[0] + 1, digest

        self._commit(swap_and_note, running)
        return self.version

    def sync(self, policy: Policy, running: str) -> int:
        """From this process. Nothing travels, so there is nothing to checksum."""
        check_choice("running", running, RUNNING)
        with self._transaction():
            parts = self._assembler.parts(named_tensors(policy, self.rounding_loss))
            swap = self._weights.stage(parts)
            self.rounding_loss.warn(self._weights.plan, IN_AN_ENGINE)
            return self._land(swap, running, None)

    def trim(self) -> None:
        with self._busy:
            self._weights.trim()

    def receive(self, read: frames.Read) -> int:
        """From a stream that a `Sender` made."""
        with self._transaction():
            reader, checksums = frames.Reader(read), dict[Slot, str]()
            manifest = self._manifest(reader)
            swap = self._weights.stage(self._parts(reader, manifest, checksums))
            return self._land(swap, manifest["running"], slots.digest(checksums))

    def _manifest(self, reader: frames.Reader) -> dict[str, Any]:
        if reader.exactly(len(frames.MAGIC)) != frames.MAGIC:
            raise reader.corrupt("it does not begin as lowroll's updates do")
        manifest, state = reader.header(), self.state
        if (version := manifest.get("format_version")) != frames.FORMAT_VERSION:
            raise LowrollError(
                f"The update has the format version {version!r:.20}, and this release of lowroll "
                f"reads {frames.FORMAT_VERSION}. Upgrade the receiver."
            )
        check_choice("running", manifest.get("running"), RUNNING)
        if manifest.get("plan") != state.plan:
            raise Conflict("The update was quantized by another plan than this engine's.")
        if manifest.get("base") not in (None, state.digest):
            raise Conflict("The update is a delta on other weights than this engine holds.")
        return manifest

    def _parts(
        self, reader: frames.Reader, manifest: dict[str, Any], checksums: dict[Slot, str]
    ) -> Iterator[WeightShard]:
        while "digest" not in (header := reader.header()):
            numbers = (reader.field(header, key, int) for key in ("half", "expert"))
            slot = Slot(reader.field(header, "name", str), *numbers)
            if (entry := self._slots.get(slot)) is None:
                raise LowrollError(f"Unknown tensor {slot.name!r:.200} (expert {slot.expert}).")
            name = slots.describe(slot, entry)
            if slot in checksums:
                raise LowrollError(f"The tensor {name} was given twice.")
            reader.place = f"in {name}"
            data = self._payload(reader, header, slot, entry, manifest.get("base") is not None)
            if data is None or slots.checksum(data) != header.get("checksum"):
                raise reader.corrupt("its bytes fail their checksum")
            checksums[slot], reader.place = header["checksum"], f"after {name}"
            yield slots.to_part(slot, entry, data)
        if missing := [
            slots.describe(*pair) for pair in self._slots.items() if pair[0] not in checksums
        ]:
            raise LowrollError(f"The weights are incomplete; missing: {short_list(missing)}.")
        if header["digest"] != slots.digest(checksums):
            raise reader.corrupt("the tensors are not those that the sender sealed")

    def _payload(
        self,
        reader: frames.Reader,
        header: dict[str, Any],
        slot: Slot,
        entry: Entry,
        has_base: bool,
    ) -> Array | None:
        size, whole = reader.field(header, "size", int), slots.size_of(entry)
        is_delta = header.get("delta") is not None
        if not (has_base and 0 <= size < whole if is_delta else size == whole):
            raise reader.corrupt(f"it has {size:,} bytes, where the plan calls for {whole:,}")
        payload = reader.exactly(size)
        if not is_delta:
            return np.frombuffer(payload, np.uint8).copy()
        if slots.checksum(payload) != header["delta"]:
            return None
        held = slots.to_bytes(entry, self._weights.read(entry, slot.half, slot.expert))
        return frames.patched(held, payload)
