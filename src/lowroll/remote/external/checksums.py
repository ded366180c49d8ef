"""The check of every replica's weights by the checksums that its server reports.

A server shards and repacks its tensors, so their checksums cannot be predicted. But they must
change in each layer that was sent other bytes, and they must agree between replicas.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lowroll.remote.external.buckets import Bucket
from lowroll.remote.external.sync_check import WrongWeights

Checksums = dict[int, dict[tuple[str, str], str]]
"""For each replica, a checksum by the rank within the replica and the server's name of a tensor."""

_LAYER = re.compile(r"\blayers\.\d+\.")
_OF_NO_BYTES = hashlib.sha256().hexdigest()


@dataclass
class ChecksumCheck:
    """A comparison of a server's checksums with those after the last accepted sync."""

    url: str
    _sent: dict[str, Tensor] = field(default_factory=dict)
    _last_sent: dict[str, int] = field(default_factory=dict)
    _last_served: Checksums = field(default_factory=dict)

    def watch(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        """Pass buckets on, and sum the bytes of the first matrix of each layer in each of them.

        Tensors in fp32 are left out, as a server may round their changes away.
        """
        self._sent = {}
        for bucket in buckets:
            seen = set()
            for header, offset in zip(bucket.headers, bucket.offsets, strict=True):
                layer = _layer_of(header.name)
                if layer and layer not in seen and header.dtype != torch.float32:
                    seen.add(layer)
                    values = bucket.buffer[offset : offset + min(header.nbytes, 2**20)]
                    self._sent[header.name] = values.sum()
            yield bucket

    def verify(self, served: Checksums) -> None:
        """Raise `WrongWeights` if replicas differ, or if a layer that was to change has not."""
        sent = {name: int(total) for name, total in self._sent.items()}
        changed = {_layer_of(n) for n in sent if self._last_sent.get(n, sent[n]) != sent[n]}
        prefix = f"{self.url} reported success, but by its checksums"
        for replica, checksums in served.items():
            if stale := changed & _unchanged_layers(self._last_served.get(replica, {}), checksums):
                layer = min(stale).rstrip(".")
                raise WrongWeights(f"{prefix} replica {replica} holds the old weights in {layer}.")
        first, *others = served.values()
        for (rank, name), checksum in first.items():
            # Data-parallel replicas may divide the experts among themselves.
            is_replicated = name.endswith("weight") and "expert" not in name
            if is_replicated and any(other.get((rank, name)) != checksum for other in others):
                raise WrongWeights(f"{prefix} its replicas differ in {name}.")
        self._last_sent = sent
        self._last_served = served

    def forget(self) -> None:
        """Drop the last sync, as the server's weights may have been replaced since."""
        self._sent = {}
        self._last_sent = {}


def _layer_of(name: str) -> str:
    return found[0] if (found := _LAYER.search(name)) else ""


def _unchanged_layers(
    before: dict[tuple[str, str], str], after: dict[tuple[str, str], str]
) -> set[str]:
    """Find the layers in which no checksum has changed, on any rank.

    A layer with an empty weight does not count, as its kernels hold that weight out of sight.
    """
    is_unchanged: dict[str, bool] = defaultdict(lambda: True)
    for (rank, name), checksum in after.items():
        is_hidden = name.endswith("weight") and checksum == _OF_NO_BYTES
        is_unchanged[_layer_of(name)] &= before.get((rank, name)) == checksum and not is_hidden
    return {layer for layer, unchanged in is_unchanged.items() if unchanged}
