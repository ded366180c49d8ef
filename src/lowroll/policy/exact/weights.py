"""A policy's parameters as the engine's layers look them up, quantized again when they change."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lowroll.checkpoint import Assembler
from lowroll.checkpoint.parts import halves
from lowroll.errors import LowrollError
from lowroll.model import Weights
from lowroll.planning import Entry
from lowroll.policy.exact.backend import Differentiable
from lowroll.policy.exact.products import Trained
from lowroll.sync.policy import Effective, effective_tensors


class _Vectors(Mapping[str, Tensor]):
    """Made at each look-up, so that a checkpointed layer builds the same graph a second time."""

    def __init__(self, sources: dict[str, Effective]) -> None:
        self._sources = sources

    def __getitem__(self, name: str) -> Tensor:
        return self._sources[name]().float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


class TrainedWeights:
    """Stands where the engine's `Weights` do, around a set of its own."""

    def __init__(self, held: Weights) -> None:
        self._held, self._assembler = held, Assembler(held.plan)
        base: Any = Differentiable(held.kernels)
        moe: Any = Differentiable(held.kernels, routed=True)
        self.backend, self.kernels = base, replace(held.kernels, base=base, moe=moe, router=base)
        self.rearrange, self.cache_scales = held.rearrange, held.cache_scales
        self.matrices: dict[str, list[Trained]] = {}
        self.vectors: Mapping[str, Tensor] = {}
        self._signature: object = None

    def round_input(self, name: str, x: Tensor) -> Tensor:
        rounding = self._held.roundings.get(name)
        return replace(rounding, round_inputs=self.backend.round_inputs)(x) if rounding else x

    def follow(self, model: PreTrainedModel) -> None:
        """Take up the model's present weights, unless they are those that are held."""
        sources = effective_tensors(model)
        if (signature := _signature(model, sources)) == self._signature:
            return
        for weight in (weight for matrix in self.matrices.values() for weight in matrix):
            weight.is_current = False
        self._signature = None
        with torch.no_grad():
            tensors = ((name, source()) for name, source in sources.items())
            self._held.overwrite(self._assembler.parts(tensors))
        padding = getattr(model.get_input_embeddings(), "padding_idx", None)
        self.vectors, self.matrices = _Vectors(sources), {}
        for entry in self._held.plan.entries:
            for name in (entry.name, *entry.tied) if entry.name in self._held.matrices else ():
                self.matrices[name] = self._trained(entry, sources[name], padding)
        self._signature = signature

    def _trained(self, entry: Entry, source: Effective, padding: int | None) -> list[Trained]:
        into_stacks = self._held.rearranged.get(entry.name)
        rounding = None if into_stacks else self._held.roundings.get(entry.name)
        return [
            Trained(packed, source, partial(_view, entry, into_stacks, index), rounding, padding)
            for index, packed in enumerate(self._held.matrices[entry.name])
        ]


def _view(
    entry: Entry, into_stacks: Callable[[Tensor], list[Tensor]] | None, index: int, whole: Tensor
) -> Tensor:
    if into_stacks:
        return into_stacks(whole)[index]
    stack = whole if whole.ndim == 3 else whole[None]
    return halves(entry, stack.mT if entry.transposed else stack)[index]


def _signature(model: nn.Module, sources: dict[str, Effective]) -> object:
    """Changes with the weights. Version counters alone miss whatever is written through `.data`."""
    tensors = list(dict.fromkeys(model.state_dict(keep_vars=True).values()))
    if any(hasattr(tensor, "full_tensor") for tensor in tensors):
        raise LowrollError("Exact mode needs whole parameters, and this policy's are sharded.")
    sums = torch.stack([_words(tensor).sum() for tensor in tensors]).tolist()
    adapters = [source.scales for source in sources.values()]
    return [(id(tensor), tensor._version) for tensor in tensors], sums, adapters


def _words(tensor: Tensor) -> Tensor:
    data = tensor.detach().reshape(-1).view(torch.uint8)
    return data if len(data) % 8 or data.storage_offset() % 8 else data.view(torch.int64)
