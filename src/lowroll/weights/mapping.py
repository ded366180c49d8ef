"""The names under which a checkpoint may hold a model's tensors, and where each belongs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lowroll.planning import CheckpointTensor, Entry, Plan, Role
from lowroll.planning.modules import experts_module, module_of, parent_of
from lowroll.planning.multimodal import text_name
from lowroll.planning.publishers import published_name


@dataclass(frozen=True)
class WeightMapping:
    """A checkpoint tensor, and the entry whose values it holds.

    `transposed` says whether its matrices are stored [K, N].
    """

    entry: Entry
    tensor: CheckpointTensor
    transposed: bool = False

    @property
    def is_stack(self) -> bool:
        """Whether the tensor holds a matrix for every expert."""
        return self.entry.is_matrix and len(self.tensor.shape) == 3

    @property
    def experts(self) -> range:
        """The experts that the tensor holds. Whatever belongs to no expert counts as expert 0."""
        first = self.tensor.expert or 0
        return range(first, first + (self.tensor.shape[0] if self.is_stack else 1))

    @property
    def parts(self) -> range:
        """The parts that the tensor holds: 0 is the gate or an unfused matrix, and 1 is up."""
        part = self.tensor.part
        return range(self.entry.parts) if part is None else range(part, part + 1)


def saved_mappings(entry: Entry) -> list[WeightMapping]:
    """Map the tensors in which an entry is published."""

    def is_transposed(tensor: CheckpointTensor) -> bool:
        is_swapped = len(tensor.shape) == 3 and tensor.shape[1:] == entry.shape[:0:-1]
        return entry.transposed != (is_swapped and tensor.shape != entry.shape)

    return [WeightMapping(entry, tensor, is_transposed(tensor)) for tensor in entry.pieces]


def unstacked_mappings(entry: Entry, module: str) -> Iterator[WeightMapping]:
    """Map an [N, K] matrix for each expert and part, under the names that llm-compressor gives."""
    num_experts, rows, columns = entry.part_shape
    projections: dict[int | None, str] = {0: "gate_proj", 1: "up_proj"}
    if entry.parts != 2:
        projections = {None: module_of(entry.name).rpartition(".")[2]}
    for expert in range(num_experts):
        for part, projection in projections.items():
            name = f"{module}.{expert}.{projection}.weight"
            yield WeightMapping(entry, CheckpointTensor(name, (rows, columns), expert, part))


def written_mappings(entry: Entry, unstacked: Collection[str]) -> list[WeightMapping]:
    """Map the tensors that an entry is written as, if these modules of experts are taken apart."""
    if entry.role is Role.EXPERTS and (module := experts_module(entry)) in unstacked:
        return list(unstacked_mappings(entry, module))
    return saved_mappings(entry)


class WeightMap:
    """An index of a plan's mappings, by every name that is accepted for a tensor.

    A tensor may be named as published, as transformers saves it or as in memory, with its experts
    stacked or apart, and as in a multimodal model or in its text part.
    """

    def __init__(self, plan: Plan) -> None:
        mappings: list[WeightMapping] = []
        for entry in plan.entries:
            if entry.role is Role.EXPERTS:
                for module in {experts_module(entry), parent_of(entry.name)}:
                    mappings += unstacked_mappings(entry, module)
            for name in (entry.name, *entry.tied):
                in_memory = CheckpointTensor(name, entry.shape)
                mappings.append(WeightMapping(entry, in_memory, entry.transposed))
            mappings += saved_mappings(entry)  # These come last, and win where names coincide.
        self._model_type = plan.model_type
        self._by_name = {mapping.tensor.name: mapping for mapping in mappings}

    @cached_property
    def _by_text_name(self) -> dict[str, WeightMapping]:
        return {text_name(name): mapping for name, mapping in self._by_name.items()}

    @cached_property
    def _modules(self) -> set[str]:
        modules: set[str] = set()
        for name in self._by_text_name:
            while (name := name.rpartition(".")[0]) and name not in modules:
                modules.add(name)
        return modules

    def has_module(self, name: str) -> bool:
        """Say whether any tensor lies within a module, under any name that the module has."""
        names = name, published_name(self._model_type, f"{name}.").removesuffix(".")
        return not self._modules.isdisjoint(map(text_name, names))

    def get(self, name: str, shape: Sequence[int] = ()) -> WeightMapping | None:
        """Look up a tensor by its exact name, or else by any other that it has.

        Where a stack is published transposed under its name in memory, `shape` tells them apart.
        """
        mapping = (
            self._by_name.get(name)
            or self._by_name.get(published_name(self._model_type, name))
            or self._by_text_name.get(text_name(name))
        )
        if mapping and mapping.is_stack and mapping.transposed != mapping.entry.transposed:
            entry = mapping.entry
            if tuple(shape) == entry.shape:
                as_held = replace(mapping.tensor, shape=entry.shape)
                return WeightMapping(entry, as_held, entry.transposed)
        return mapping

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None
