"""A source of a conversion that has an adapter merged in."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from lowroll.checkpoint import Checkpoint, StoredWeight
from lowroll.weights import WeightShard
from lowroll.weights.lora import Lora
from lowroll.weights.shards import split_parts


@dataclass(frozen=True)
class Unmerged:
    """A source without its adapter, from which the cost of rounding the merged one is measured.

    Attributes:
        checkpoint: the weights, which stream in the same shards as the merged ones.
        adapted: the names of the entries that the adapter changes.
    """

    checkpoint: Checkpoint
    adapted: Collection[str]


class MergedCheckpoint(Checkpoint):
    """A checkpoint that adds LoRA's update to each shard as it is read, in fp32."""

    def __init__(self, base: Checkpoint, lora: Lora) -> None:
        vars(self).update(vars(base))
        self._lora = lora

    def read(self, weights: list[StoredWeight]) -> Iterator[WeightShard]:
        for shard in super().read(weights):
            entry = shard.entry
            if factors := self._lora.factors.get(entry.name):
                base = shard.floats
                experts = slice(shard.first_expert, shard.first_expert + len(base))
                b = split_parts(entry, factors.b[experts].mT)[shard.part]
                update = (b @ factors.a[experts]).mul_(factors.scale)
                yield replace(shard, values=update.add_(base), origin=None)
            else:
                yield shard
