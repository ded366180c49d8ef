"""A policy's parameters as the engine's layers look them up, quantized again when they change."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lowroll.errors import LowrollError
from lowroll.model.adapters import Rearrangement
from lowroll.model.weights import ModelWeights
from lowroll.planning import Entry
from lowroll.policy.exact.digest import digest
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.policy.exact.source import DifferentiableWeights
from lowroll.utils.isolation import isolated
from lowroll.weights import ShardSplitter
from lowroll.weights.merging import MergedParameter, merged_parameters
from lowroll.weights.shards import split_parts


class _Vectors(Mapping[str, Tensor]):
    """Norms and biases in fp32.

    Each is made at its look-up, so that a checkpointed layer builds the same graph a second time.
    """

    def __init__(self, sources: dict[str, MergedParameter]) -> None:
        self._sources = sources

    def __getitem__(self, name: str) -> Tensor:
        return self._sources[name]().float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


@dataclass(frozen=True, eq=False)
class _Snapshot:
    """The weights of one forward pass: what they are made from, and what that held at the time.

    Attributes:
        sources: each weight, with the adapters that were active.
        tensors: all that the model stores, whether or not it is in use.
        padding_idx: the embedding's row that gets no gradient, if there is one.
        signature: is equal for two snapshots only if the same tensors give them the same weights.
    """

    sources: dict[str, MergedParameter]
    tensors: list[Tensor]
    padding_idx: int | None
    signature: object

    @classmethod
    def of(cls, model: PreTrainedModel) -> "_Snapshot":
        """Take the snapshot of a model as it is now. No tensor is copied."""
        tensors = list(dict.fromkeys(model.state_dict(keep_vars=True).values()))
        if any(hasattr(tensor, "full_tensor") for tensor in tensors):
            raise LowrollError("Exact mode needs whole parameters, and this policy's are sharded.")
        sources = merged_parameters(model)
        padding_idx = getattr(model.get_input_embeddings(), "padding_idx", None)
        return cls(sources, tensors, padding_idx, _signature(sources, tensors))

    @property
    def is_intact(self) -> bool:
        """Whether the tensors still hold what they held, so that it can be quantized again."""
        return self.signature == _signature(self.sources, self.tensors)


def _signature(sources: dict[str, MergedParameter], tensors: list[Tensor]) -> object:
    """Hash the contents, as version counters miss `.data` and inference tensors have none."""
    adapters = [(id(source.base), source.scales) for source in sources.values()]
    return adapters, list(map(id, tensors)), digest(tensors)


class TrainedWeights(DifferentiableWeights):
    """A `WeightSource` that ties quantized weights to a policy's parameters, for gradients.

    Only one snapshot is held. If a backward pass needs an earlier one, such as that from before
    PEFT's `disable_adapter()`, it is quantized again.
    """

    def __init__(self, quantized: ModelWeights) -> None:
        super().__init__(quantized)
        self._splitter = ShardSplitter(quantized.plan)
        self._snapshot: _Snapshot | None = None

    def refresh(self, model: PreTrainedModel) -> Callable[[], None]:
        """Quantize the model's weights if they have changed. Return what restores them later."""
        if not self._holds(snapshot := _Snapshot.of(model)):
            self._load(snapshot)
        return partial(self._restore, snapshot)

    def _holds(self, snapshot: _Snapshot) -> bool:
        return self._snapshot is not None and self._snapshot.signature == snapshot.signature

    def _restore(self, snapshot: _Snapshot) -> None:
        """Bring back the weights of an earlier forward pass, or refuse if they have changed."""
        if self._holds(snapshot):
            return
        if not snapshot.is_intact:
            raise LowrollError(
                "The policy's weights were changed, and quantized again, between this forward pass "
                "and its backward pass. Call backward() first."
            )
        self._load(snapshot)

    @isolated()
    def _load(self, snapshot: _Snapshot) -> None:
        """Quantize a snapshot in place, so that a graph recorded on it finds its weights again."""
        self._snapshot = None
        with torch.no_grad():
            tensors = ((name, source()) for name, source in snapshot.sources.items())
            self.quantized.overwrite(self._splitter.split(tensors))
        self.vectors = _Vectors(snapshot.sources)
        self.matrices = {
            name: self._trained(entry, name, snapshot)
            for entry in self.plan.entries
            if entry.name in self.quantized.packed
            for name in (entry.name, *entry.tied)
        }
        self._snapshot = snapshot

    def _trained(self, entry: Entry, name: str, snapshot: _Snapshot) -> list[TrainedMatrix]:
        """Tie each part of an entry to the parameter `name`, which is its own or a tied one."""
        into_stacks = self.quantized.rearranged.get(entry.name)
        return [
            TrainedMatrix(
                packed=packed,
                parameter=snapshot.sources[name],
                view=partial(_view, entry, into_stacks, index),
                input_quantizer=self._input_quantizer(entry.name),
                padding_idx=snapshot.padding_idx,
                restore=partial(self._restore, snapshot),
            )
            for index, packed in enumerate(self.quantized.packed[entry.name])
        ]


def _view(entry: Entry, into_stacks: Rearrangement | None, index: int, tensor: Tensor) -> Tensor:
    """View one part [E, N, K] of a tensor that has the shape of the entry's parameter."""
    if into_stacks:
        return into_stacks(tensor)[index]
    stack = tensor if tensor.ndim == 3 else tensor[None]
    return split_parts(entry, stack.mT if entry.transposed else stack)[index]
