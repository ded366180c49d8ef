"""Where an exact policy's packed weights are: in its engine if that has them, or else its own."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.engine.core import EngineCore
from lowroll.errors import LowrollError
from lowroll.kernels import Weight
from lowroll.model import ModelWeights
from lowroll.planning.multimodal import name_translator
from lowroll.policy.exact.snapshot import Snapshot
from lowroll.sync.slots import byte_fields
from lowroll.utils.isolation import isolated
from lowroll.utils.memory import HOST
from lowroll.weights import ShardSplitter, WeightShard
from lowroll.weights.quantizing import quantize_weights

_REMEMBERED = 8  # how many snapshots' comparisons with the engine are kept


class PackedWeights:
    """The packed weights of a policy's snapshots, of which one is selected at a time.

    The engine is known to hold a snapshot if it was synced from that. If its weights came from
    elsewhere, such as a folder, they are compared once with the snapshot's, which are quantized a
    tensor at a time up to the first difference. Only a snapshot that the engine lacks is quantized
    into `own`. That takes the engine's spare matrices, and gives them back for the next sync.

    Args:
        own: unloaded weights under the policy's names, with the engine's plan and kernels.
        engine: the engine, if there is one. The policy does not keep it alive.
    """

    def __init__(self, own: ModelWeights, engine: EngineCore | None) -> None:
        self._own = own
        self._own_signature: bytes | None = None
        self._splitter = ShardSplitter(own.plan)
        self._engine_ref = weakref.ref(engine) if engine else None
        self._verdicts: OrderedDict[tuple[int, bytes], bool] = OrderedDict()  # by its epoch too
        self._lock = threading.RLock()
        self._depth = 0
        self._locked_engine: ModelWeights | None = None
        self._selected: bytes | None = None  # a signature
        self._is_shared = False  # whether the selected weights are the engine's
        self._engine_names: dict[str, str] = {}
        if engine:
            rename = name_translator(_names(own))
            self._engine_names = {rename(name): name for name in _names(engine.weights)}

    @property
    def engine(self) -> EngineCore | None:
        return self._engine_ref() if self._engine_ref else None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep other threads from replacing or moving the weights, as all that follows needs.

        An engine that is in an update already is not waited for, and counts as lacking them.
        """
        with self._lock, ExitStack() as stack:
            engine = None if self._depth else self.engine
            if engine and engine.receiver.weights_lock.acquire(blocking=False):
                stack.callback(engine.receiver.weights_lock.release)
                stack.callback(self._let_go_of_engine)
                if engine.weights.location == engine.weights.device:
                    self._locked_engine = engine.weights
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def _let_go_of_engine(self) -> None:
        self._locked_engine = None

    def matrix(self, name: str) -> list[Weight]:
        """Return the parts of a selected matrix; none if the tensor is not held as one."""
        weights, name = self._locate(name)
        return weights.packed.get(name, [])

    def vector(self, name: str) -> Tensor:
        """Return a selected norm or bias, in fp32."""
        weights, name = self._locate(name)
        return weights.vectors[name]

    def _locate(self, name: str) -> tuple[ModelWeights, str]:
        if not self._is_shared:
            return self._own, name
        assert self._locked_engine
        return self._locked_engine, self._engine_names[name]

    def select(self, snapshot: Snapshot) -> None:
        """Select a model's present weights. Every rank's are its engine's, or else no rank's."""
        peers, engine = snapshot.peers, self._locked_engine
        self._selected = None
        verdict = self._verdict(snapshot)
        self._is_shared = peers.all(verdict is True)
        if not self._is_shared and peers.all(verdict is not False):
            assert engine
            self._is_shared = self._compare(snapshot, engine)
            self._remember(engine, snapshot, self._is_shared)
        if self._is_shared:
            assert engine
            self._give_back(engine)
        elif not peers.all(self._own_signature == snapshot.signature):
            self._load(snapshot)
        self._selected = snapshot.signature

    def restore(self, snapshot: Snapshot) -> None:
        """Select the weights of an earlier forward pass again, or refuse if they are gone.

        Every operation of a backward pass calls this, and ranks have different numbers of those. So
        there is a collective only for a reason that all ranks have.
        """
        if self._selected == snapshot.signature:
            if self._verdict(snapshot) if self._is_shared else self._own_signature:
                return
            if self._is_shared and snapshot.peers.meshes:
                raise LowrollError(
                    "The engine's weights, which this sharded policy reads, were replaced or moved "
                    "between this forward pass and its backward pass. Call backward() first."
                )
        snapshot.check_intact()
        self.select(snapshot)

    @contextmanager
    def syncing(self, model: nn.Module, weights: object) -> Iterator[None]:
        """Surround a sync of the policy. Its own engine's is staged in the policy's copy."""
        if not (engine := self.engine) or engine.weights is not weights:
            yield
            return
        snapshot = Snapshot.of(model)
        with self._lock:
            self._give_back(engine.weights)
        yield
        with self._lock:
            self._remember(engine.weights, snapshot, True)

    def _verdict(self, snapshot: Snapshot) -> bool | None:
        """Say whether the engine has a snapshot's weights at hand; None if comparing would tell."""
        if not (engine := self._locked_engine):
            return False
        unknown = None if engine.is_readable else False
        return self._verdicts.get((engine.epoch, snapshot.signature), unknown)

    def _remember(self, engine: ModelWeights, snapshot: Snapshot, verdict: bool) -> None:
        self._verdicts[engine.epoch, snapshot.signature] = verdict
        if len(self._verdicts) > _REMEMBERED:
            self._verdicts.popitem(last=False)

    @isolated()
    def _compare(self, snapshot: Snapshot, engine: ModelWeights) -> bool:
        """Say whether a snapshot quantizes to the very bytes that every rank's engine holds."""
        entries = {entry.name: entry for entry in engine.plan.entries}

        def is_held(shard: WeightShard) -> bool:
            entry, values = entries[self._engine_names[shard.entry.name]], shard.values
            count = values.shape[0] if entry.is_matrix else 1
            slots = (values[i : i + 1] if entry.is_matrix else values for i in range(count))
            held = (engine.read(entry, shard.part, shard.first_expert + i) for i in range(count))
            return all(
                torch.equal(ours, theirs.to(ours.device))
                for pair in zip(slots, held, strict=True)
                for ours, theirs in zip(*(byte_fields(entry, x) for x in pair), strict=True)
            )

        shards = self._splitter.split(snapshot.weights())
        quantized = quantize_weights(self._own.plan, shards, engine.kernels.base, engine.device)
        return all(snapshot.peers.all(is_held(shard)) for shard in quantized)

    @isolated()
    def _load(self, snapshot: Snapshot) -> None:
        """Quantize a snapshot into the policy's own copy, which may have to be made."""
        self._own_signature = None
        engine = self._locked_engine
        if engine and engine.device == HOST and not self._own.packed:
            names = {theirs: ours for ours, theirs in self._engine_names.items()}
            self._own.packed = _renamed(engine.exchange_spare({}), names)
        self._own.overwrite(self._splitter.split(snapshot.weights()))
        self._own_signature = snapshot.signature

    def _give_back(self, engine: ModelWeights) -> None:
        """Give up the policy's own copy. On the host, the engine's next sync can fill it."""
        self._own_signature = None
        if (matrices := self._own.unload()) and engine.device == HOST:
            engine.exchange_spare(_renamed(matrices, self._engine_names))


def _names(weights: ModelWeights) -> Collection[str]:
    return [name for entry in weights.plan.entries for name in (entry.name, *entry.tied)]


def _renamed(table: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names[name]: value for name, value in table.items()}
