"""A policy's parameters as the engine's layers look them up, tied to their packed weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial

from torch import Tensor
from transformers import PreTrainedModel

from lowroll.engine.core import EngineCore
from lowroll.kernels import Weight
from lowroll.model.adapters import Rearrangement
from lowroll.model.weights import ModelWeights
from lowroll.planning import Entry
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.policy.exact.packed import PackedWeights
from lowroll.policy.exact.sharded import is_sharded, stand_in, tensors_of
from lowroll.policy.exact.snapshot import Snapshot
from lowroll.policy.exact.source import DifferentiableWeights
from lowroll.weights.merging import MergedParameter
from lowroll.weights.shards import split_parts

_Parameter = Callable[[], Tensor]


class _Vectors(Mapping[str, Tensor]):
    """Norms and biases in fp32.

    Each is made at its look-up, so that a checkpointed layer builds the same graph a second time.
    """

    def __init__(self, parameters: Mapping[str, _Parameter]) -> None:
        self._parameters = parameters

    def __getitem__(self, name: str) -> Tensor:
        return self._parameters[name]().float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)


class _SelectedMatrix(TrainedMatrix):
    """A matrix that finds its packed weight at each use, so that a graph keeps none alive."""

    def __init__(self, weights: PackedWeights, name: str, part: int, **fields: object) -> None:
        vars(self).update(fields, in_use=weights.in_use)
        self._address = weights, name, part

    @property
    def packed(self) -> Weight:  # type: ignore[override]
        weights, name, part = self._address
        return weights.matrix(name)[part]


class TrainedWeights(DifferentiableWeights):
    """A `WeightSource` that ties packed weights to a policy's parameters, for gradients.

    If a backward pass needs other weights than the latest forward pass did, such as those from
    before PEFT's `disable_adapter()`, they are found or quantized again.
    """

    def __init__(
        self, model: PreTrainedModel, own: ModelWeights, engine: EngineCore | None
    ) -> None:
        super().__init__(own)
        self.packed = PackedWeights(own, engine)
        self._model = model

    def in_use(self) -> AbstractContextManager[None]:
        return self.packed.in_use()

    def refresh(self) -> Callable[[], None]:
        """Take the model's present weights for one pass. Return what restores them later."""
        snapshot = Snapshot.of(self._model)
        self.packed.select(snapshot)

        def restore() -> None:
            self.packed.restore(snapshot)
            self.matrices, self.vectors = matrices, vectors

        sources = snapshot.sources
        padding_idx = getattr(self._model.get_input_embeddings(), "padding_idx", None)
        vectors = _Vectors({name: self._parameter(each, name) for name, each in sources.items()})
        matrices = {
            name: self._parts(entry, self._parameter(sources[name]), padding_idx, restore)
            for entry in self.plan.entries
            if self.packed.matrix(entry.name)
            for name in (entry.name, *entry.tied)
        }
        restore()
        return restore

    def _parameter(self, source: MergedParameter, vector: str | None = None) -> _Parameter:
        """Return what gives a parameter to the graph. Only of a `vector` are the values read.

        A sharded one has one stand-in a pass, however often it is used or its layer is run again.
        """
        if not any(map(is_sharded, tensors_of(source))):
            return source
        return cache(lambda: stand_in(source, self.packed.vector(vector) if vector else None))

    def _parts(
        self,
        entry: Entry,
        parameter: _Parameter,
        padding_idx: int | None,
        restore: Callable[[], None],
    ) -> list[TrainedMatrix]:
        """Tie each part of an entry to a parameter, which is its own or a tied one."""
        into_stacks = self.quantized.rearranged.get(entry.name)
        return [
            _SelectedMatrix(
                self.packed,
                entry.name,
                part,
                parameter=parameter,
                view=partial(_view, entry, into_stacks, part),
                input_quantizer=self._input_quantizer(entry.name),
                padding_idx=padding_idx,
                restore=restore,
            )
            for part in range(len(self.packed.matrix(entry.name)))
        ]


def _view(entry: Entry, into_stacks: Rearrangement | None, index: int, tensor: Tensor) -> Tensor:
    """View one part [E, N, K] of a tensor that has the shape of the entry's parameter."""
    if into_stacks:
        return into_stacks(tensor)[index]
    stack = tensor if tensor.ndim == 3 else tensor[None]
    return split_parts(entry, stack.mT if entry.transposed else stack)[index]
