"""A policy's parameters as the engine's layers look them up, quantized again when they change."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lowroll.errors import LowrollError
from lowroll.model import ModelWeights
from lowroll.planning import Entry
from lowroll.policy.exact.backend import DifferentiableBackend
from lowroll.policy.exact.digest import digest
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.utils.isolation import isolated
from lowroll.weights import ShardSplitter
from lowroll.weights.merging import MergedParameter, merged_parameters
from lowroll.weights.shards import split_parts


class _Vectors(Mapping[str, Tensor]):
    """Made at each look-up, so that a checkpointed layer builds the same graph a second time."""

    def __init__(self, sources: dict[str, MergedParameter]) -> None:
        self._sources = sources

    def __getitem__(self, name: str) -> Tensor:
        return self._sources[name]().float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


@dataclass(frozen=True, eq=False)
class _Version:
    """The weights of one forward pass: what they are made from, and what that held at the time.

    Attributes:
        sources: each weight, with the adapters that were active.
        tensors: all that the model stores, whether or not it is in use.
        padding: the embedding's row that gets no gradient, if there is one.
        signature: is equal for two versions only if the same tensors give them the same weights.
    """

    sources: dict[str, MergedParameter]
    tensors: list[Tensor]
    padding: int | None
    signature: object

    @classmethod
    def of(cls, model: PreTrainedModel) -> "_Version":
        tensors = list(dict.fromkeys(model.state_dict(keep_vars=True).values()))
        if any(hasattr(tensor, "full_tensor") for tensor in tensors):
            raise LowrollError("Exact mode needs whole parameters, and this policy's are sharded.")
        sources = merged_parameters(model)
        padding = getattr(model.get_input_embeddings(), "padding_idx", None)
        return cls(sources, tensors, padding, _signature(sources, tensors))

    @property
    def is_intact(self) -> bool:
        return self.signature == _signature(self.sources, self.tensors)


def _signature(sources: dict[str, MergedParameter], tensors: list[Tensor]) -> object:
    """Hash the contents, as version counters miss `.data` and inference tensors have none."""
    chosen = [(id(source.base), source.scales) for source in sources.values()]
    return chosen, list(map(id, tensors)), digest(tensors)


class TrainedWeights:
    """Stands where the engine's `ModelWeights` do, around a set of its own.

    Only one version is held. If a backward pass needs an earlier one, such as that from before
    PEFT's `disable_adapter()`, it is quantized again.
    """

    def __init__(self, held: ModelWeights) -> None:
        self._held, self._assembler = held, ShardSplitter(held.plan)
        base: Any = DifferentiableBackend(held.kernels)
        moe: Any = DifferentiableBackend(held.kernels, routed=True)
        self.plan = held.plan
        self.kernels = replace(held.kernels, base=base, moe=moe, router=base, fused=None)
        self.rearrange = held.rearrange
        self.cache_scales = held.cache_scales
        self.matrices: dict[str, list[TrainedMatrix]] = {}
        self.vectors: Mapping[str, Tensor] = {}
        self._version: _Version | None = None

    def round_input(self, name: str, x: Tensor) -> Tensor:
        rounding = self._held.input_quantizers.get(name)
        return replace(rounding, round_inputs=self.kernels.base.round_inputs)(x) if rounding else x

    def follow(self, model: PreTrainedModel) -> Callable[[], None]:
        """Take up the model's present weights. Returns the function that brings them back later."""
        if not self._holds(version := _Version.of(model)):
            self._load(version)
        return partial(self._restore, version)

    def _holds(self, version: _Version) -> bool:
        return self._version is not None and self._version.signature == version.signature

    def _restore(self, version: _Version) -> None:
        if self._holds(version):
            return
        if not version.is_intact:
            raise LowrollError(
                "The policy's weights were changed, and quantized again, between this forward pass "
                "and its backward pass. Call backward() first."
            )
        self._load(version)

    @isolated()
    def _load(self, version: _Version) -> None:
        """Matrices keep their memory, so a graph from this version finds its own weights again."""
        self._version = None
        with torch.no_grad():
            tensors = ((name, source()) for name, source in version.sources.items())
            self._held.overwrite(self._assembler.parts(tensors))
        self.vectors, self.matrices = _Vectors(version.sources), {}
        for entry in self._held.plan.entries:
            for name in (entry.name, *entry.tied) if entry.name in self._held.matrices else ():
                self.matrices[name] = self._trained(entry, name, version)
        self._version = version

    def _trained(self, entry: Entry, name: str, version: _Version) -> list[TrainedMatrix]:
        into_stacks = self._held.rearranged.get(entry.name)
        return [
            TrainedMatrix(
                packed=packed,
                parameter=version.sources[name],
                view=partial(_view, entry, into_stacks, index),
                rounding=None if into_stacks else self._held.input_quantizers.get(entry.name),
                padding=version.padding,
                restore=partial(self._restore, version),
            )
            for index, packed in enumerate(self._held.matrices[entry.name])
        ]


def _view(
    entry: Entry, into_stacks: Callable[[Tensor], list[Tensor]] | None, index: int, whole: Tensor
) -> Tensor:
    if into_stacks:
        return into_stacks(whole)[index]
    stack = whole if whole.ndim == 3 else whole[None]
    return split_parts(entry, stack.mT if entry.transposed else stack)[index]
