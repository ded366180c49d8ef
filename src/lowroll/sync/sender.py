"""The trainer's side of an update that travels."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self

from lowroll.errors import LowrollError, NotCopyable, check_choice
from lowroll.kernels import select_backend
from lowroll.planning import Plan
from lowroll.planning.plan_document import from_document
from lowroll.rollout import RUNNING
from lowroll.sync import frames, slots
from lowroll.sync.frames import Array
from lowroll.sync.slots import Slot
from lowroll.utils import memory
from lowroll.utils.isolation import isolated
from lowroll.weights import quantize_weights, shards_of
from lowroll.weights.merge_error import IN_AN_ENGINE, RoundingLoss
from lowroll.weights.policy import Named, Policy, send_once

BUCKET = 2**24
"""Bytes that are gathered before they are sent."""
_GRACE_SECONDS = 10
BUSY = "Another update is in progress. Send this one again when that has ended."


@dataclass(frozen=True)
class State:
    """What a receiver says of itself.

    Attributes:
        version: of its weights.
        plan: the checksum of its plan.
        digest: that of its weights, if it can take a delta on them.
        busy: whether it is in an update.
    """

    version: int
    plan: str
    digest: str | None
    busy: bool

    def document(self) -> dict[str, Any]:
        return {
            "version": self.version,
            "plan": self.plan,
            "digest": self.digest,
            "busy": self.busy,
        }


def state_in(document: dict[str, Any]) -> State:
    try:
        return State(document["version"], document["plan"], document["digest"], document["busy"])
    except KeyError as error:
        raise LowrollError(f"The receiver's state lacks {error}.") from None


@dataclass(frozen=True)
class Sent:
    """An update that landed: its version, whether it was a delta, and its size in bytes."""

    version: int
    delta: bool
    nbytes: int


class Sender(ABC):
    """Quantizes by the receiver's plan, and sends through whatever a subclass provides.

    Attributes:
        last_update: the `version`, `delta` and `nbytes` of the latest that landed.
    """

    _lag_seconds = 0.0
    """How long the receiver's state may go on saying that it is busy when it no longer is."""

    def __init__(self) -> None:
        self.last_update: Sent | None = None
        self._plans: dict[str, Plan] = {}
        self._base: dict[Slot, Array] = {}
        self._digest: str | None = None
        self._sending, self._broke_off = threading.Lock(), False
        self._rounding_loss = RoundingLoss()

    def __getstate__(self) -> NoReturn:
        raise NotCopyable(
            "A connection cannot be pickled or copied. Call lowroll.connect again where it is "
            "needed."
        )

    def __copy__(self) -> Self:
        """Give another handle on the same connection."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    @abstractmethod
    def _state(self) -> State: ...

    @abstractmethod
    def _plan_document(self) -> dict[str, Any]: ...

    @abstractmethod
    def _send(self, buckets: Iterator[bytes]) -> int:
        """Deliver an update, and return the version that it became."""

    @isolated()
    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """As `Engine.sync`. With a sharded policy, every rank calls it and the first one sends.

        With `delta`, this side keeps a quantized copy, and sends only what differs from it while
        the receiver still holds the same.
        """
        check_choice("running", running, RUNNING)
        if not self._sending.acquire(blocking=False):
            raise LowrollError(BUSY)
        try:
            return send_once(policy, partial(self._update, running, delta), self._rounding_loss)
        finally:
            self._sending.release()

    def _state_when_idle(self, seconds: float) -> State:
        deadline = time.monotonic() + seconds
        while (state := self._state()).busy and time.monotonic() < deadline:
            time.sleep(0.05)
        return state

    def _update(self, running: str, keep: bool, tensors: Named) -> int:
        # A receiver takes a moment to notice that this sender's last update broke off.
        patience = _GRACE_SECONDS if self._broke_off else self._lag_seconds
        if (state := self._state_when_idle(patience)).busy:
            raise LowrollError(BUSY)
        if state.plan not in self._plans:
            self._plans, self._digest = {state.plan: from_document(self._plan_document())}, None
        plan, sizes = self._plans[state.plan], []
        base = self._digest if keep and self._base and self._digest == state.digest else None
        self._digest = None  # the copy is overwritten as the update goes
        if base is None:
            self._base = {}
        if keep and base is None:
            memory.require(
                plan.bytes_after, "the copy that deltas are taken from", "Pass delta=False."
            )
        manifest = {"plan": state.plan, "base": base, "running": running}

        def counted(buckets: Iterable[bytes]) -> Iterator[bytes]:
            for bucket in buckets:
                sizes.append(len(bucket))
                yield bucket

        self._broke_off = True
        version = self._send(counted(_in_buckets(self._frames(plan, manifest, tensors, keep))))
        self._broke_off = False
        self.last_update = Sent(version, base is not None, sum(sizes))
        self._rounding_loss.warn(plan, IN_AN_ENGINE)
        return version

    def _frames(
        self, plan: Plan, manifest: dict[str, Any], tensors: Named, keep: bool
    ) -> Iterator[bytes | Array]:
        yield frames.MAGIC + frames.header(format_version=frames.FORMAT_VERSION, **manifest)
        parts, checksums = (
            quantize_weights(plan, shards_of(plan, tensors), select_backend("cpu")),
            {},
        )
        for slot, data in slots.slots_in(parts):
            checksums[slot] = slots.checksum(data)
            changes = frames.difference(data, self._base[slot]) if manifest["base"] else None
            payload = data if changes is None or len(changes) >= len(data) else changes
            about = {"checksum": checksums[slot], "size": len(payload)}
            delta = slots.checksum(payload) if payload is changes else None
            place = {"name": slot.name, "half": slot.half, "expert": slot.expert}
            yield frames.header(**place, **about, delta=delta)
            yield payload
            if keep:
                self._base[slot] = data
        self._digest = slots.digest(checksums)
        yield frames.header(digest=self._digest)


def _in_buckets(pieces: Iterable[bytes | Array]) -> Iterator[bytes]:
    bucket, size = [], 0
    for piece in pieces:
        bucket.append(piece if isinstance(piece, bytes) else piece.data)
        if (size := size + len(piece)) >= BUCKET:
            yield b"".join(bucket)
            bucket, size = [], 0
    yield b"".join(bucket)
