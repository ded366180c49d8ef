"""The trainer's side of an update that travels, and the interface of what carries it."""

import threading
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

from lowroll.errors import check_choice
from lowroll.planning import Plan
from lowroll.planning.plan_document import from_document
from lowroll.rollout import RUNNING_MODES
from lowroll.sync import slots
from lowroll.sync.adapter_frames import OutgoingAdapters
from lowroll.sync.frames import OutgoingUpdate, OutgoingWeights
from lowroll.sync.receiver import BUSY, Conflict, ReceiverState, one_update_at_a_time
from lowroll.utils import memory
from lowroll.utils.handles import Handle
from lowroll.utils.isolation import isolated
from lowroll.weights.lora import lora_of
from lowroll.weights.merge_error import ENGINE_REMEDY, RoundingLoss
from lowroll.weights.policy import NamedTensors, Policy, send_once

_GRACE_SECONDS = 10  # for a receiver to notice that an update broke off


class Transport(Protocol):
    """A carrier of updates from a `Sender` to a `Receiver`.

    A transport only moves bytes; quantizing, deltas and checksums are done for it. To add one,
    subclass this with `state`, `plan_document` and `send`.
    """

    lag_seconds: ClassVar[float] = 0.0
    """The time for which `state` may still say that the receiver is busy when it no longer is."""

    def state(self) -> ReceiverState:
        """Fetch the receiver's `state`."""

    def plan_document(self) -> dict[str, Any]:
        """Fetch the receiver's `plan_document`, parsed."""

    def send(self, update: OutgoingUpdate) -> int:
        """Hand `update.buckets()` to the receiver's `receive`, and return the new version."""

    def wait_until_idle(self, seconds: float) -> ReceiverState:
        """Poll the receiver's state until it is not busy, or until the time is up."""
        deadline = time.monotonic() + seconds
        while (state := self.state()).busy and time.monotonic() < deadline:
            time.sleep(0.05)
        return state


@dataclass(frozen=True)
class UpdateInfo:
    """An update that landed: its version, whether it was a delta, and its size in bytes."""

    version: int
    delta: bool
    nbytes: int


class Sender(Handle):
    """The trainer's end of a sync. It quantizes by the receiver's plan, and uses a transport.

    Attributes:
        last_update: the latest update that landed, if one has.
        plan: the receiver's plan, which is there from the first update of the weights on.
    """

    _not_copyable = (
        "A connection cannot be pickled or copied. Call lowroll.connect again where it is needed."
    )
    plan: Plan

    def __init__(self, transport: Transport) -> None:
        self.last_update: UpdateInfo | None = None
        self._transport = transport
        self._plan_checksum: str | None = None
        self._snapshot: dict[slots.Slot, slots.ByteArray] = {}  # what deltas are taken from
        self._snapshot_digest: str | None = None
        self._base_digest: str | None = None  # of the last weights that landed
        self._broke_off = False  # whether the last update failed on its way
        self._lock = threading.Lock()
        self._rounding_loss = RoundingLoss()

    @isolated()
    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """Replace the engine's weights, as `Engine.sync` does, and return their version.

        With a sharded policy, every rank calls this and the first one sends. With `delta`, this
        side keeps a quantized copy, and sends only what differs from it while the receiver still
        holds the same. Of a LoRA policy only the adapters are sent, and always whole.
        """
        check_choice("running", running, RUNNING_MODES)
        with one_update_at_a_time(self._lock):
            if lora := lora_of(policy):
                update = OutgoingAdapters({"base": self._base_digest, "running": running}, lora)
                self._idle_state()
                return self._deliver(update, is_delta=False)
            send = partial(self.send, running=running, delta=delta)
            return send_once(policy, send, self._rounding_loss)

    def send(self, tensors: NamedTensors, running: str, delta: bool) -> int:
        """Send whole tensors from this rank alone. The caller keeps other updates out."""
        state = self._idle_state()
        if state.plan != self._plan_checksum:
            self.plan = from_document(self._transport.plan_document())
            self._plan_checksum = state.plan
            self._snapshot_digest = None
        is_delta = delta and state.digest is not None and state.digest == self._snapshot_digest
        if not is_delta:
            self._snapshot = {}
            self._snapshot_digest = None
        if delta and not is_delta:
            purpose = "the copy that deltas are taken from"
            memory.require(self.plan.bytes_after, purpose, "Pass delta=False.")

        manifest = {"plan": state.plan, "base": self._snapshot_digest, "running": running}
        update = OutgoingWeights(manifest, self.plan, tensors, self._snapshot if delta else None)
        try:
            version = self._deliver(update, is_delta)
        finally:  # an update that broke off midway has no digest, and left the snapshot mixed
            self._snapshot_digest = update.digest if delta else None
        self._base_digest = update.digest
        self._rounding_loss.warn(self.plan, ENGINE_REMEDY)
        return version

    def _idle_state(self) -> ReceiverState:
        """Fetch the receiver's state, and refuse if it is in another update."""
        wait_seconds = _GRACE_SECONDS if self._broke_off else self._transport.lag_seconds
        if (state := self._transport.wait_until_idle(wait_seconds)).busy:
            raise Conflict(BUSY)
        return state

    def _deliver(self, update: OutgoingUpdate, is_delta: bool) -> int:
        self._broke_off = True
        version = self._transport.send(update)
        self._broke_off = False
        self.last_update = UpdateInfo(version, is_delta, update.nbytes)
        return version
