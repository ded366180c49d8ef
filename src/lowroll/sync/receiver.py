"""The engine's side of an update: staged apart, checked, and then swapped in whole."""

import json
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor, nn

from lowroll.errors import LowrollError, check_choice
from lowroll.formats import QuantizedTensor
from lowroll.planning import Entry, Plan
from lowroll.planning.plan_document import to_document
from lowroll.rollout import RUNNING_MODES
from lowroll.sync import frames, slots
from lowroll.sync.adapter_frames import OutgoingAdapters, read_adapters
from lowroll.utils import memory
from lowroll.utils.documents import validate
from lowroll.weights import Policy, ShardSplitter, WeightShard, named_tensors
from lowroll.weights.lora import Lora, lora_of
from lowroll.weights.merge_error import ENGINE_REMEDY, RoundingLoss

BUSY = "Another update is in progress. Send this one again when that has ended."

Swap = Callable[[], None]
"""A function that puts staged weights in the place of those in use."""
Commit = Callable[[Swap, str], None]
"""A function that runs a swap between two steps, treating running requests as it is told."""


class Conflict(LowrollError):
    """An update that is sound, but does not fit the receiver's present state."""


@contextmanager
def one_update_at_a_time(lock: threading.Lock) -> Iterator[None]:
    """Hold the lock for an update. A second update is refused rather than made to wait."""
    if not lock.acquire(blocking=False):
        raise Conflict(BUSY)
    try:
        yield
    finally:
        lock.release()


class WeightStore(Protocol):
    """The place where an update lands: an engine's `ModelWeights`, or a `DiskWeightStore`."""

    plan: Plan

    @property
    def is_readable(self) -> bool:
        """Whether `read` works, which deltas need."""

    def stage(self, shards: Iterable[WeightShard], /) -> Swap:
        """Quantize a whole model beside the one in use. Return the function that swaps it in."""

    def stage_adapters(self, lora: Lora, /) -> Swap:
        """Check and copy adapters beside those in use. Return the function that swaps them in."""

    def read(self, entry: Entry, part: int, expert: int, /) -> Tensor | QuantizedTensor:
        """Return one matrix [1, N, K], or a small tensor, as it was staged."""

    def trim(self) -> None:
        """Free what is kept for the next update."""


@runtime_checkable
class _SharingForward(Protocol):
    """The `forward` of a policy that may read an engine's weights, as an exact one does."""

    def syncing(self, weights: WeightStore, /) -> AbstractContextManager[None]:
        """Surround a sync of the policy into these weights."""


def _syncing(policy: Policy, weights: WeightStore) -> AbstractContextManager[None]:
    """Let a policy take part in its own sync, if it would."""
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    for forward in filter(None, (vars(module).get("forward") for module in modules)):
        if isinstance(forward, _SharingForward):
            return forward.syncing(weights)
    return nullcontext()


@dataclass(frozen=True)
class ReceiverState:
    """What a receiver tells a sender. The fields' names are the keys on the wire.

    Attributes:
        version: the version of its weights.
        plan: the checksum of its plan.
        digest: the digest of its weights, if it can take a delta on them.
        busy: whether it is in an update.
        adapters: the digest of the adapters that have been synced since those weights, if any have.
    """

    version: int
    plan: str
    digest: str | None
    busy: bool
    adapters: str | None = None

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        try:
            return validate(cls, document)
        except ValueError as error:
            raise LowrollError(f"The receiver's state is not valid: {error}.") from None

    def document(self) -> dict[str, Any]:
        return asdict(self)

    def holds(self, update: frames.OutgoingUpdate) -> bool:
        """Say whether the receiver holds what an update carried, once all of that was sent."""
        if isinstance(update, OutgoingAdapters):
            return self.adapters == update.digest
        return (self.digest, self.adapters) == (update.digest, None)


class Receiver:
    """The engine's end of a sync. It takes one update at a time, while the old weights serve.

    Args:
        weights: where updates are staged.
        commit: runs a swap when the engine is ready for it. By default that is at once.

    Attributes:
        weights_lock: is held throughout an update. Whoever else moves or frees the weights holds it
            too, and an update waits for them.
    """

    def __init__(self, weights: WeightStore, commit: Commit = lambda swap, _: swap()) -> None:
        self._weights = weights
        self._commit = commit
        self._splitter = ShardSplitter(weights.plan)
        self._lock = threading.Lock()
        self.weights_lock = threading.Lock()
        # The version and the digests of the weights and of the adapters are one value, so that no
        # thread sees only one of them change.
        self._current: tuple[int, str | None, str | None] = (0, None, None)
        self.rounding_loss = RoundingLoss()

    @cached_property
    def plan_document(self) -> bytes:
        """The plan as JSON, by which a sender quantizes."""
        return json.dumps(to_document(self._weights.plan)).encode()

    @cached_property
    def _plan_checksum(self) -> str:
        return slots.checksum(self.plan_document)

    @cached_property
    def _entries(self) -> dict[slots.Slot, Entry]:
        return slots.slots_of(self._weights.plan)

    @property
    def version(self) -> int:
        """The number of updates that have landed. Nothing else in an engine counts them."""
        return self._current[0]

    @property
    def state(self) -> ReceiverState:
        busy = self._lock.locked()  # read first, so that an idle state is never out of date
        version, digest, adapters = self._current
        digest = digest if self._weights.is_readable else None
        return ReceiverState(version, self._plan_checksum, digest, busy, adapters)

    def sync(self, policy: Policy, running: str) -> int:
        """Take a policy from this process. Nothing travels, so nothing is checksummed."""
        check_choice("running", running, RUNNING_MODES)
        with one_update_at_a_time(self._lock), self.weights_lock:
            if lora := lora_of(policy):
                return self._take_adapters(lora, running, secrets.token_hex(16))
            shards = self._splitter.split(named_tensors(policy, self.rounding_loss))
            with _syncing(policy, self._weights):
                swap = self._stage(shards)
                self.rounding_loss.warn(self._weights.plan, ENGINE_REMEDY)
                return self._swap_in(swap, running, None)

    def receive(self, read: frames.Read) -> int:
        """Take an update from the stream that a `Sender` made."""
        with one_update_at_a_time(self._lock), self.weights_lock:
            stream = frames.StreamReader(read)
            manifest = stream.manifest
            if manifest["format_version"] == frames.ADAPTERS_VERSION:
                if manifest.get("base") not in (None, self._current[1]):
                    raise Conflict(
                        "The engine no longer holds the weights that this connection sent before "
                        "these adapters. Sync the whole model again, or connect anew."
                    )
                lora, digest = read_adapters(stream, self._weights.plan)
                return self._take_adapters(lora, manifest["running"], digest)
            if manifest.get("plan") != self._plan_checksum:
                raise Conflict("The update was quantized by another plan than this engine's.")
            if manifest.get("base") not in (None, self.state.digest):
                raise Conflict("The update is a delta on other weights than this engine holds.")
            update = frames.IncomingWeights(stream, self._entries, self._read_slot)
            swap = self._stage(update.shards())
            return self._swap_in(swap, manifest["running"], update.digest)

    def trim(self) -> None:
        """Free what is kept for the next update, once any update in progress has ended."""
        with self.weights_lock:
            self._weights.trim()

    def _stage(self, shards: Iterable[WeightShard]) -> Swap:
        """Stage the new weights beside the old."""
        remedy = "The old ones are kept. Lower kv_cache_tokens, or sync while the engine sleeps."
        with memory.translate_out_of_memory("staging the new weights", remedy):
            return self._weights.stage(shards)

    def _take_adapters(self, lora: Lora, running: str, digest: str) -> int:
        """Stage adapters and swap them in. The packed weights stay, and so does their digest."""
        remedy = "The old ones are kept. Lower their rank, or kv_cache_tokens."
        with memory.translate_out_of_memory("staging the new adapters", remedy):
            swap = self._weights.stage_adapters(lora)
        return self._swap_in(swap, running, self._current[1], digest)

    def _read_slot(self, slot: slots.Slot) -> slots.ByteArray:
        entry = self._entries[slot]
        return slots.to_bytes(entry, self._weights.read(entry, slot.part, slot.expert))

    def _swap_in(
        self, swap: Swap, running: str, digest: str | None, adapters: str | None = None
    ) -> int:
        """Commit staged weights, so that the version rises between the same two steps."""

        def swap_and_count() -> None:
            swap()
            self._current = (self.version + 1, digest, adapters)

        self._commit(swap_and_count, running)
        return self.version
