"""The weights of one forward pass: what they are made from, and what that held at the time."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import xxhash
from torch import Tensor, nn

from lowroll.errors import LowrollError
from lowroll.policy.exact.digest import digest
from lowroll.policy.exact.sharded import Peers
from lowroll.weights.merging import MergedParameter, full_tensor, local_tensor, merged_parameters


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A model's tensors and active adapters at one moment. No tensor is copied.

    Attributes:
        model: the model that it was taken of.
        sources: each weight, with the adapters that were active.
        tensors: all that the model stores, whether or not it is in use.
        peers: the ranks among which those are sharded. All of them take and read a snapshot.
        signature: is equal for two snapshots, of any models, only if they have the same weights.
            Every rank has the same.
    """

    model: nn.Module
    sources: dict[str, MergedParameter]
    tensors: list[Tensor]
    peers: Peers
    signature: bytes

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Take the snapshot of a model as it is now."""
        tensors = _stored_tensors(model)
        sources = merged_parameters(model)
        peers = Peers.of(tensors)
        return cls(model, sources, tensors, peers, _signature(sources, tensors, peers))

    def check_intact(self) -> None:
        """Refuse a snapshot whose tensors no longer hold what they held."""
        if self.signature != _signature(self.sources, self.tensors, self.peers):
            raise LowrollError(
                "The policy's weights were changed, and quantized again, between this forward pass "
                "and its backward pass. Call backward() first."
            )

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights one at a time, whole and with their adapters merged."""
        _stored_tensors(self.model)
        for name, source in self.sources.items():
            with torch.no_grad():
                tensor = full_tensor(source())
            yield name, tensor


def _stored_tensors(model: nn.Module) -> list[Tensor]:
    """List a model's tensors. FSDP then reshards any that it has gathered, and perhaps cast."""
    return list(dict.fromkeys(model.state_dict(keep_vars=True).values()))


def _signature(sources: dict[str, MergedParameter], tensors: list[Tensor], peers: Peers) -> bytes:
    """Hash the contents, as version counters miss `.data` and inference tensors have none."""
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    recipe = [(name, places[id(source.base)], source.scales) for name, source in sources.items()]
    own = xxhash.xxh3_128_digest(repr(recipe).encode() + digest(list(map(local_tensor, tensors))))
    return xxhash.xxh3_128_digest(array("q", peers.gather(array("q", own).tolist())).tobytes())
